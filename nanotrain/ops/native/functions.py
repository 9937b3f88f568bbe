"""The ops of reference.py on the kernels, with their gradients. Each takes the library first."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nanotrain.ops import reference
from nanotrain.ops.native import kernels, loss, quantized
from nanotrain.ops.native.kernels import FP32
from nanotrain.ops.native.library import Library
from nanotrain.ops.quantized import Quantized
from nanotrain.ops.shapes import Activation, AdamWStep, Heads, LowRank, Noise

Gradients = tuple[Tensor | None, ...]


_in_place = contextvars.ContextVar("in_place", default=False)


@contextlib.contextmanager
def gradients_in_place() -> Iterator[None]:
    """Lets ops add to a weight's `.grad` themselves, which saves a copy and a sum for every pass after the first.
    Autograd never sees those gradients, so neither do hooks such as DDP's."""
    token = _in_place.set(True)
    try:
        yield
    finally:
        _in_place.reset(token)


def _gradient_so_far(weight: Tensor) -> Tensor | None:
    return weight.grad if _in_place.get() and weight.is_leaf and weight.dtype == FP32 else None


class _NoContext:
    needs_input_grad = (False,) * 8

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def _op(function: type[Function]) -> Callable[..., Any]:
    """Without gradients, it goes around autograd, whose bookkeeping outweighs the kernel for a single token."""
    return lambda *given: function.apply(*given) if torch.is_grad_enabled() else function.forward(_NoContext(), *given)


def _product(
    library: Library, operands: torch.dtype, a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    return kernels.matmul(library, operands, a, b, kernels.empty(a.shape[0], b.shape[1], dtype=dtype), bias)


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any,
        library: Library,
        x: Tensor,
        weight: Tensor | Quantized,
        bias: Tensor | None,
        adapters: Sequence[LowRank],
        dtype: torch.dtype,
        *factors: Tensor,  # each adapter's a and b again, where autograd can see them
    ) -> Tensor:
        ctx.quantized, ctx.so_far, dense = None, None, None
        if isinstance(weight, Quantized):
            y, ctx.quantized = quantized.product(library, x, weight, True, dtype, bias), weight
        else:
            y, ctx.so_far, dense = (
                _product(library, x.dtype, x, weight.T, dtype, bias),
                _gradient_so_far(weight),
                weight,
            )
        lows = [kernels.lora_forward(library, adapter, x, y) for adapter in adapters]
        ctx.library, ctx.operands, ctx.adapters = library, x.dtype, adapters
        ctx.save_for_backward(x if adapters or ctx.needs_input_grad[2] else None, dense, *lows)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Gradients:
        x, weight, *lows = ctx.saved_tensors
        want_x, want_weight, want_bias = ctx.needs_input_grad[1:4]
        d_x = None
        if want_x and ctx.quantized:
            d_x = quantized.product(ctx.library, d_y, ctx.quantized, False, ctx.operands)
        elif want_x:
            d_x = _product(ctx.library, ctx.operands, d_y, weight, ctx.operands)
        if want_weight and ctx.so_far is not None:
            kernels.matmul(ctx.library, ctx.operands, d_y.T, x, ctx.so_far, accumulate=True)
            want_weight = False
        d_weight = _product(ctx.library, ctx.operands, d_y.T, x, weight.dtype) if want_weight else None
        d_factors: list[Tensor] = []
        for adapter, low in zip(ctx.adapters, lows, strict=True):
            d_factors += kernels.lora_backward(ctx.library, adapter, x, low, d_y.contiguous(), d_x)
        return None, d_x, d_weight, d_y.sum(dim=0, dtype=FP32) if want_bias else None, None, None, *d_factors


_linear = _op(_Linear)


def linear(
    library: Library,
    x: Tensor,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    adapters: Sequence[LowRank],
    dtype: torch.dtype,
) -> Tensor:
    factors = [factor for adapter in adapters for factor in (adapter.a, adapter.b)]
    return _linear(library, x, weight, bias if bias is None else bias.float(), adapters, dtype, *factors)


class _Embed(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, so_far: Tensor) -> Tensor:
        ctx.tokens, ctx.so_far = tokens, so_far
        return reference.embed(weight, tokens)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        ctx.so_far.index_add_(0, ctx.tokens, d_out)
        return None, None, None


def embed(library: Library, weight: Tensor, tokens: Tensor) -> Tensor:
    so_far = _gradient_so_far(weight)
    return reference.embed(weight, tokens) if so_far is None else _Embed.apply(weight, tokens, so_far)


class _Dropout(Function):
    @staticmethod
    def forward(ctx: Any, library: Library, x: Tensor, rate: float, noise: Noise) -> Tensor:
        ctx.library, ctx.mask = library, (rate, noise)
        return kernels.dropout(library, x, rate, noise)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        return None, kernels.dropout(ctx.library, d_out.contiguous(), *ctx.mask), None, None


class _Add(Function):
    """The sum is kept until the backward pass, so it should not come from torch's allocator: see kernels.empty."""

    @staticmethod
    def forward(ctx: Any, library: Library, stream: Tensor, branch: Tensor) -> Tensor:
        return kernels.empty(*stream.shape).copy_(branch).add_(stream)

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> Gradients:
        return None, d_total, d_total


class _AddNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        library: Library,
        stream: Tensor,
        branch: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        centered: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        total, out, stats = kernels.norm_forward(library, stream, branch, weight, bias, eps, centered, dtype)
        ctx.library, ctx.centered = library, centered
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(total, weight, stats)
        return total, out

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, d_out: Tensor | None) -> Gradients:
        want_branch, want_weight, want_bias = ctx.needs_input_grad[2:5]
        if d_out is None:
            return None, d_total, d_total if want_branch else None, *[None] * 5
        total, weight, stats = ctx.saved_tensors
        gradients = None if d_total is None else d_total.contiguous(), d_out.contiguous()
        d_stream, d_branch, d_affine = kernels.norm_backward(
            ctx.library, total, weight, stats, *gradients, ctx.centered, want_branch, want_weight or want_bias
        )
        d_weight, d_bias = (None, None) if d_affine is None else d_affine
        return None, d_stream, d_branch, d_weight, d_bias if want_bias else None, None, None, None


class _Rope(Function):
    @staticmethod
    def forward(
        ctx: Any,
        library: Library,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None,
        heads: Heads,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.library, ctx.heads, ctx.dtype = library, heads, qkv.dtype
        ctx.save_for_backward(cos, sin)
        return kernels.rope(library, qkv, cos, sin, positions, heads, dtype, 1)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        cos, sin = ctx.saved_tensors
        return (
            None,
            kernels.rope(ctx.library, d_out.contiguous(), cos, sin, None, ctx.heads, ctx.dtype, -1),
            *[None] * 5,
        )


class _Attention(Function):
    @staticmethod
    def forward(ctx: Any, library: Library, qkv: Tensor, boundaries: Tensor, heads: Heads) -> Tensor:
        out, log_sums = kernels.attention_forward(library, qkv, boundaries, heads)
        ctx.library, ctx.heads = library, heads
        ctx.save_for_backward(qkv, out, log_sums, boundaries)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        qkv, out, log_sums, boundaries = ctx.saved_tensors
        d_qkv = kernels.attention_backward(ctx.library, qkv, out, log_sums, d_out.contiguous(), boundaries, ctx.heads)
        return None, d_qkv, None, None


class _Activate(Function):
    @staticmethod
    def forward(ctx: Any, library: Library, x: Tensor, kind: Activation) -> Tensor:
        ctx.library, ctx.kind = library, kind
        ctx.save_for_backward(x)
        return kernels.activate(library, x, kind)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        return None, kernels.activate(ctx.library, ctx.saved_tensors[0], ctx.kind, d_out.contiguous()), None


def global_norm(library: Library, tensors: Sequence[Tensor]) -> Tensor:
    return torch.tensor(math.sqrt(sum(kernels.sum_of_squares(library, x.float()) for x in tensors)))


def adamw(library: Library, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamWStep) -> None:
    if step.applies:
        kernels.adamw(library, weight, grad, mean, square, step)


add = _op(_Add)
add_norm = _op(_AddNorm)
rope = _op(_Rope)
attention = _op(_Attention)
activate = _op(_Activate)
dropout = _op(_Dropout)
head_loss = loss.head_loss
