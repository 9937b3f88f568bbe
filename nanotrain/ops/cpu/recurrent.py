"""The ops of ops/recurrent.py on the kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nanotrain.ops.arguments import MOST_TAPS, DeltaHeads
from nanotrain.ops.batch import Lines, Segments
from nanotrain.ops.cpu import kernels
from nanotrain.ops.cpu.kernels import FP32, Gradients, call, check, code


class Convolve(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, bias: Tensor | None, previous: Tensor, gated: bool) -> Tensor:
        tokens, (count, width) = len(x), taps.shape
        check(x.dtype, (tokens, 3 * width if gated else width), x)
        check(FP32, (min(count, MOST_TAPS), width), taps)
        check(FP32, (width,), bias)
        check(torch.int64, (tokens,), previous)
        if (previous >= torch.arange(tokens)).any():
            raise ValueError("a token's predecessor must come before it")
        out = kernels.empty(tokens, width, dtype=x.dtype)
        ctx.kinds, ctx.sizes = (code(x.dtype), gated), (tokens, width, count)
        call("convolve", *ctx.kinds, x, taps, bias, previous, out, None, None, None, *ctx.sizes)
        ctx.save_for_backward(x, taps, bias, previous)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        x, taps, bias, previous = ctx.saved_tensors
        d_x = kernels.empty(*x.shape, dtype=x.dtype)
        d_taps = kernels.empty(*taps.shape) if ctx.needs_input_grad[1] else None
        d_bias = kernels.empty(*bias.shape) if ctx.needs_input_grad[2] else None
        call("convolve", *ctx.kinds, x, taps, bias, previous, d_out.contiguous(), d_x, d_taps, d_bias, *ctx.sizes)
        return d_x, d_taps, d_bias, None, None


def _delta_rule(
    inputs: tuple[Tensor, Tensor, Tensor], boundaries: Tensor, parents: Tensor | None, heads: DeltaHeads, *stored: Any
) -> Tensor:
    qkv, count = inputs[0], len(boundaries) - 1
    check(qkv.dtype, (int(boundaries[-1]), sum(heads.widths)), qkv)
    check(FP32, (len(qkv), heads.value), *inputs[1:])
    check(torch.int32, (count + 1,), boundaries)
    check(torch.int64, (count,), parents, *stored[1:])
    if min(heads) < 1 or heads.value % heads.key:
        raise ValueError(f"value heads must be a multiple of key heads: {heads}")
    out = kernels.empty(len(qkv), heads.widths[2], dtype=qkv.dtype)
    call("delta_rule_forward", code(qkv.dtype), *inputs, out, *stored, boundaries, parents, count, *heads)
    return out


class DeltaRule(Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, log_decays: Tensor, rates: Tensor, segments: Segments, heads: DeltaHeads
    ) -> Tensor:
        ctx.layout = segments.boundaries, segments.parents, len(segments.boundaries) - 1, *heads
        ctx.save_for_backward(qkv, log_decays, rates)
        return _delta_rule((qkv, log_decays, rates), segments.boundaries, segments.parents, heads, None, None, None)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        inputs = ctx.saved_tensors
        gradients = [kernels.empty(*x.shape, dtype=x.dtype) for x in inputs]
        call("delta_rule_backward", code(d_out.dtype), *inputs, d_out.contiguous(), *gradients, *ctx.layout)
        return *gradients, None, None


def cached_delta_rule(
    qkv: Tensor, log_decays: Tensor, rates: Tensor, lines: Lines, heads: DeltaHeads, states: Tensor
) -> Tensor:
    check(FP32, (max(len(states), lines.max_row + 1), *heads.state_shape), states)
    return _delta_rule((qkv, log_decays, rates), lines.boundaries, None, heads, states, lines.reads, lines.writes)
