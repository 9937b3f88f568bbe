"""The ops of reference.py on the kernels, with their gradients. Each takes the library first."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nanotrain.ops.native import kernels
from nanotrain.ops.native.kernels import FP32
from nanotrain.ops.native.library import Library
from nanotrain.ops.shapes import Activation, Heads, head_chunk_rows

Gradients = tuple[Tensor | None, ...]


def _product(
    library: Library, operands: torch.dtype, a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    return kernels.matmul(library, operands, a, b, kernels.empty(len(a), b.shape[1], dtype=dtype), bias)


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any, library: Library, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.library, ctx.operands = library, x.dtype
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        return _product(library, x.dtype, x, weight.T, dtype, bias)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        _, want_x, want_weight, want_bias, _ = ctx.needs_input_grad
        d_x = _product(ctx.library, ctx.operands, d_y, weight, ctx.operands) if want_x else None
        d_weight = _product(ctx.library, ctx.operands, d_y.T, x, weight.dtype) if want_weight else None
        return None, d_x, d_weight, d_y.sum(dim=0, dtype=FP32) if want_bias else None, None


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
        gradients = None if d_total is None else d_total.contiguous(), d_out.contiguous()
        d_stream, d_branch, d_affine = kernels.norm_backward(
            ctx.library, *ctx.saved_tensors, *gradients, ctx.centered, want_branch, want_weight or want_bias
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
        return None, kernels.rope(ctx.library, d_out.contiguous(), cos, sin, None, ctx.heads, ctx.dtype, -1), *[None] * 5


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


def _without_mean_row(weight: Tensor, dtype: torch.dtype) -> Tensor:
    out = kernels.empty(*weight.shape, dtype=dtype)
    rows = max(1, (1 << 18) // weight.shape[1])  # torch's fp32 temporaries stay in the cache
    mean = torch.stack([part.sum(dim=0, dtype=FP32) for part in weight.split(rows)]).sum(dim=0) / len(weight)
    for part, into in zip(weight.split(rows), out.split(rows), strict=True):
        torch.sub(part, mean, out=into)
    return out


class _HeadLoss(Function):
    """Finds the gradients in the forward pass, while each chunk of logits exists; backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any, library: Library, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, train: bool
    ) -> Tensor:
        want_hidden, want_weight, want_bias = (train and want for want in ctx.needs_input_grad[1:4])
        dtype, (tokens, width), vocabulary = hidden.dtype, hidden.shape, len(weight)
        operand = weight if dtype == FP32 else _without_mean_row(weight, dtype)
        d_hidden = kernels.empty(tokens, width, dtype=dtype) if want_hidden else None
        d_weight = kernels.empty(vocabulary, width) if want_weight else None
        d_bias = torch.zeros(vocabulary) if want_bias else None
        rows, loss = head_chunk_rows(tokens, vocabulary), 0.0
        buffer = kernels.empty(rows, vocabulary)
        for first in range(0, tokens, rows):
            chunk = slice(first, first + rows)
            x = hidden[chunk]
            logits = kernels.matmul(library, dtype, x, operand.T, buffer[: len(x)], bias)
            losses, d_logits = kernels.cross_entropy(library, logits, targets[chunk], dtype, train)
            loss += losses.sum(dtype=torch.float64).item()
            if d_hidden is not None:
                kernels.matmul(library, dtype, d_logits, operand, d_hidden[chunk])
            if d_weight is not None:
                kernels.matmul(library, dtype, d_logits.T, x, d_weight, accumulate=first > 0)
            if d_bias is not None:
                d_bias += d_logits.sum(dim=0, dtype=FP32)
        if d_weight is not None and not tokens:
            d_weight.zero_()
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return torch.tensor(loss, dtype=FP32)

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> Gradients:
        scale = d_loss.item()
        return None, *[None if d is None else d.mul_(scale) for d in ctx.saved_tensors], None, None


def head_loss(library: Library, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    return _HeadLoss.apply(library, hidden, weight, bias, targets, torch.is_grad_enabled())


def global_norm(library: Library, tensors: Sequence[Tensor]) -> Tensor:
    return torch.tensor(math.sqrt(sum(kernels.sum_of_squares(library, x) for x in tensors)))


linear = _Linear.apply
add_norm = _AddNorm.apply
rope = _Rope.apply
attention = _Attention.apply
activate = _Activate.apply
adamw = kernels.adamw
