"""Linear layers: quantised and FP8 operands, and adapters that share their matmuls."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.ops import quantized, reference
from nanotrain.ops.arguments import DropoutSeed, LoraFactors
from nanotrain.ops.cuda.checked import Sample, kernel_op, opaque
from nanotrain.ops.quantized import Weight

_RANK_MULTIPLE = 16  # the least side of a Triton matmul


def _add_product(out: Tensor, a: Tensor, b: Tensor, beta: float) -> None:
    if out.is_cuda and out.dtype != a.dtype:
        torch.addmm(out, a, b, out.dtype, beta=beta, out=out)
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=beta)


@opaque(_add_product, mutates=["out"])
def add_product_(out: Tensor, a: Tensor, b: Tensor, beta: float) -> None:
    """out = beta * out + a @ b, where `out` may be fp32. Inductor would add in a pass of its own."""


def _int8_sample(normal: Callable[..., Tensor]) -> tuple[Any, ...]:
    weight = quantized.Int8(normal(37, 1100).float())
    return normal(1, 1100), weight.unpacked(), weight.row_scales, weight.column_scales


@kernel_op("linear", _int8_sample)
def expand_int8(operand: Tensor, values: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    return quantized.from_int8(values, row_scales, column_scales).to(operand.dtype)


def _int4_sample(normal: Callable[..., Tensor]) -> tuple[Any, ...]:
    weight = quantized.Int4(normal(37, 1100).float())
    return normal(1, 1100), weight.values, weight.ranges, 1100


@kernel_op("linear", _int4_sample)
def expand_int4(operand: Tensor, values: Tensor, ranges: Tensor, columns: int) -> Tensor:
    return quantized.from_int4(values, ranges, columns).to(operand.dtype).contiguous()


def matrix_for(operand: Tensor, weight: Weight) -> Tensor:
    """The weight in the operand's dtype.

    An expansion takes the operand, so that the compiler cannot mistake the backward pass's for the forward pass's,
    and keep every layer's.
    """
    if isinstance(weight, quantized.Int8):
        return expand_int8(operand, weight.unpacked(), weight.row_scales, weight.column_scales)
    if isinstance(weight, quantized.Int4):
        return expand_int4(operand, weight.values, weight.ranges, weight.shape[1])
    assert isinstance(weight, Tensor)
    return weight.to(operand.dtype)


def _fp8_sample(normal: Callable[..., Tensor]) -> tuple[Any, ...]:
    """Values that FP8 holds exactly, of which the largest are cut off."""
    x = normal(144, 208).to(torch.float8_e4m3fn).to(normal(1).dtype)
    return x, torch.tensor(2.0**-8, device=x.device), torch.float8_e4m3fn


@kernel_op("fp8", _fp8_sample)
def cast_both_ways(x: Tensor, unit: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A matrix and its transpose in one pass, because cuBLAS wants each operand along its sum."""
    return reference.cast_both_ways(x, unit, dtype)


def to_fp8(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    largest = x.abs().amax(1).amax()  # by rows first, which the kernel that writes x can do as it goes
    unit = reference.fp8_unit(largest, dtype)
    return *cast_both_ways(x, unit, dtype), unit


@kernel_op("fp8", lambda normal: _fp8_sample(normal)[:1])
def weight_to_fp8(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return reference.weight_to_fp8(weight)


def _masks(like: Tensor, rate: float, token_keys: Tensor, keys: Tensor) -> Tensor:
    """(adapters, tokens, inputs), of ones and zeros."""
    seeds = (DropoutSeed(key, token_keys) for key in keys)
    return torch.stack([reference.is_kept(like.shape[1], rate, seed) for seed in seeds]).to(like.dtype)


def _lora_sample(*shapes: tuple[int, int]) -> Sample:
    """Two matrices, and the keys for 270 tokens and two adapters."""

    def arguments(normal: Callable[..., Tensor]) -> tuple[Any, ...]:
        first, second = (normal(*shape) for shape in shapes)
        token_keys, keys = (torch.arange(1, 1 + n, device=first.device) * 0x9E3779B9 % 2**32 for n in (270, 2))
        return first, second, 0.3, token_keys, keys

    return arguments


@kernel_op("linear", _lora_sample((270, 300), (32, 300)))
def dropped_product(x: Tensor, a: Tensor, rate: float, token_keys: Tensor, keys: Tensor) -> Tensor:
    """(tokens, ranks) in fp32: x under each adapter's mask, times its rows of `a`, transposed."""
    low = x * _masks(x, rate, token_keys, keys) @ a.unflatten(0, (len(keys), -1)).mT
    return low.transpose(0, 1).flatten(1).float().contiguous()


@kernel_op("linear", _lora_sample((270, 300), (270, 32)))
def dropped_a_gradient(x: Tensor, d_low: Tensor, rate: float, token_keys: Tensor, keys: Tensor) -> Tensor:
    return (d_low.T.unflatten(0, (len(keys), -1)) @ (x * _masks(x, rate, token_keys, keys))).flatten(0, 1).float()


@kernel_op("linear", _lora_sample((270, 32), (32, 300)))
def dropped_x_gradient(d_low: Tensor, a: Tensor, rate: float, token_keys: Tensor, keys: Tensor) -> Tensor:
    d_dropped = d_low.T.unflatten(0, (len(keys), -1)).mT @ a.unflatten(0, (len(keys), -1))
    return (d_dropped * _masks(a, rate, token_keys, keys)).sum(0)


class _Adapted(torch.autograd.Function):
    """x @ weight.T + masked x @ a.T @ b.T, with a frozen weight or none. The large product adds to the small one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, weight: Any, rate: float, *keys: Tensor) -> Tensor:
        low = dropped_product(x, a, rate, *keys).to(x.dtype) if rate else x @ a.T
        y = low @ b.T
        if weight is not None:
            add_product_(y, x, matrix_for(x, weight).T, 1)
        ctx.save_for_backward(x, a, b, low, *keys)
        ctx.weight, ctx.rate = weight, rate
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, low, *keys = ctx.saved_tensors
        d_low, d_b, d_x, rate = d_y @ b, d_y.T @ low, None, ctx.rate
        d_a = dropped_a_gradient(x, d_low, rate, *keys) if rate else d_low.T @ x
        if ctx.needs_input_grad[0]:
            d_x = dropped_x_gradient(d_low, a, rate, *keys) if rate else d_low @ a
            if ctx.weight is not None:
                add_product_(d_x, d_y, matrix_for(d_y, ctx.weight), 1)
        return d_x, d_a, d_b, None, None, *(None for _ in keys)


def _adapted(x: Tensor, weight: Any, adapters: Sequence[LoraFactors], outputs: int) -> Tensor:
    """The adapters have one dropout rate. Their A's are stacked, and their B's lie side by side. Zeros fill up their
    ranks, and each B's rows outside its projection."""
    seeds = [adapter.seed for adapter in adapters if adapter.seed]
    rate, keys = adapters[0].dropout if seeds else 0.0, []
    if rate:
        on_device = [s.key if isinstance(s.key, Tensor) else torch.full((1,), s.key, device=x.device) for s in seeds]
        keys = [seeds[0].token_keys, torch.cat(on_device)]
    rank = math.ceil(max([len(adapter.a) for adapter in adapters]) / _RANK_MULTIPLE) * _RANK_MULTIPLE
    all_a, all_b = [], []
    for a, b, first, scale, _, _ in adapters:
        all_a.append(F.pad(a, (0, 0, 0, rank - len(a))))
        all_b.append(F.pad(b * (scale / (1 - rate)), (0, rank - len(a), first, outputs - first - len(b))))
    return _Adapted.apply(x, torch.cat(all_a).to(x.dtype), torch.cat(all_b, dim=1).to(x.dtype), weight, rate, *keys)


def _by_rate(adapters: Sequence[LoraFactors]) -> list[list[LoraFactors]]:
    groups: dict[float, list[LoraFactors]] = {}
    for adapter in adapters:
        groups.setdefault(adapter.dropout if adapter.seed else 0.0, []).append(adapter)
    return list(groups.values())


def finish_linear(
    y: Tensor, x: Tensor, bias: Tensor | None, adapters: Sequence[LoraFactors], dtype: torch.dtype
) -> Tensor:
    for alike in _by_rate(adapters):
        y = y + _adapted(x, None, alike, y.shape[1])
    return (y if bias is None else y + bias).to(dtype)


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None, adapters: Sequence[LoraFactors], dtype: torch.dtype
) -> Tensor:
    is_trained = isinstance(weight, Tensor) and weight.requires_grad
    if len(_by_rate(adapters)) == 1 and not is_trained:
        return finish_linear(_adapted(x, weight, adapters, weight.shape[0]), x, bias, (), dtype)
    return finish_linear(quantized.product(x, weight, matrix_for), x, bias, adapters, dtype)
