"""The ops that have large weights: linear layers with their adapters, and the embedding."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nanotrain.ops import reference
from nanotrain.ops.arguments import LoraFactors
from nanotrain.ops.cpu import library, products
from nanotrain.ops.cpu.library import FP32, Gradients, apply, call, check, code
from nanotrain.ops.quantized import Weight

_in_place = contextvars.ContextVar("in_place", default=False)


@contextlib.contextmanager
def gradients_in_place() -> Iterator[None]:
    """Lets ops add to a weight's `.grad` themselves, which saves a copy and a sum for every later micro-batch.
    Autograd never sees those gradients, so neither do hooks such as DDP's."""
    token = _in_place.set(True)
    try:
        yield
    finally:
        _in_place.reset(token)


def _gradient_so_far(weight: Weight) -> Tensor | None:
    can_add = _in_place.get() and isinstance(weight, Tensor) and weight.is_leaf and weight.dtype == FP32
    return weight.grad if can_add else None  # type: ignore[return-value]


def _lora(adapter: LoraFactors, x: Tensor, low: Tensor, y: Tensor, *gradients: Tensor | None) -> None:
    """Without gradients, it fills `low` and adds to y. With them, y is d_y: it adds to d_x and fills d_a and d_b."""
    a, b, first, scale, rate, seed = adapter
    (tokens, inputs), (outputs, rank) = x.shape, b.shape
    check(x.dtype, (tokens, inputs), x, gradients[0])
    check(y.dtype, (tokens, max(y.shape[1], first + outputs)), y)
    check(FP32, (rank, inputs), a)
    check(FP32, (outputs, rank), b)
    check(torch.int64, (tokens,), seed.token_keys if seed else None)
    mask = (rate, *seed) if seed else (0.0, 0, None)
    sizes = y.shape[1], tokens, inputs, outputs, rank
    call("lora", code(x.dtype), code(y.dtype), x, a, b, low, y[:, first:], *gradients, *sizes, scale, *mask)


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Tensor | None, options: Any, *factors: Tensor) -> Tensor:
        """`factors` are each adapter's a and b again, where autograd can see them."""
        ctx.adapters, dtype = options
        ctx.operands, ctx.weight, ctx.so_far = x.dtype, weight, _gradient_so_far(weight)
        y = products.product(x.dtype, x, weight, True, dtype, bias)
        lows = [library.empty(len(x), len(adapter.a)) for adapter in ctx.adapters]  # (tokens, rank)
        for adapter, low in zip(ctx.adapters, lows, strict=True):
            _lora(adapter, x, low, y, None, None, None)
        ctx.save_for_backward(x if lows or ctx.needs_input_grad[1] else None, *lows)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Gradients:
        x, *lows = ctx.saved_tensors
        want_x, want_weight, want_bias = ctx.needs_input_grad[:3]
        d_x = products.product(ctx.operands, d_y, ctx.weight, False, ctx.operands, None) if want_x else None
        d_weight, d_factors = None, []
        if want_weight and ctx.so_far is not None:
            products.matmul(ctx.operands, d_y.T, x, ctx.so_far, accumulate=True)
        elif want_weight:
            d_weight = products.product(ctx.operands, d_y.T, x, False, ctx.weight.dtype, None)
        for adapter, low in zip(ctx.adapters, lows, strict=True):
            d_a, d_b = library.empty(*adapter.a.shape), library.empty(*adapter.b.shape)
            _lora(adapter, x, low, d_y.contiguous(), d_x, d_a, d_b)
            d_factors += [d_a, d_b]
        if (d_bias := library.empty(d_y.shape[1]) if want_bias else None) is not None:
            call("sum_rows", code(d_y.dtype), d_y.contiguous(), d_bias, *d_y.shape, False)
        return d_x, d_weight, d_bias, None, *d_factors


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None, adapters: Sequence[LoraFactors], dtype: torch.dtype
) -> Tensor:
    bias = None if bias is None else bias.float()
    factors = [factor for adapter in adapters for factor in (adapter.a, adapter.b)]
    return apply(_Linear, x, weight, bias, (adapters, dtype), *factors)


class _Embed(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, so_far: Tensor) -> Tensor:
        ctx.tokens, ctx.so_far = tokens, so_far
        return reference.embed(weight, tokens)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        ctx.so_far.index_add_(0, ctx.tokens, d_out)
        return None, None, None


def embed(weight: Tensor, tokens: Tensor) -> Tensor:
    so_far = _gradient_so_far(weight)
    return reference.embed(weight, tokens) if so_far is None else _Embed.apply(weight, tokens, so_far)
