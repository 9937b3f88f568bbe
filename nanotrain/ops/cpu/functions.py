"""The other ops on the kernels, each with its checks and its gradient."""

import math
import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nanotrain.ops import orthogonal
from nanotrain.ops.arguments import (
    GATED_ACTIVATIONS,
    MOST_TAPS,
    PLAIN_SCORING,
    Activation,
    AdamWState,
    AdamWStep,
    DeltaHeads,
    DropoutSeed,
    Heads,
    MuonStep,
    Scoring,
)
from nanotrain.ops.batch import Lines, Paths, Segments
from nanotrain.ops.cpu import library
from nanotrain.ops.cpu.library import FP32, Gradients, apply, call, check, code

_SMALL_MATRIX = 1 << 21  # values, for which each thread may take scratch memory


class Dropout(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, seed: DropoutSeed) -> Tensor:
        check(x.dtype, x.shape[:2], x)
        check(torch.int64, (len(x),), seed.token_keys)
        ctx.rate, ctx.seed = rate, seed
        out = library.empty(*x.shape, dtype=x.dtype)
        call("dropout", code(x.dtype), x, out, *x.shape, rate, *seed)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        return Dropout.forward(ctx, d_out.contiguous(), ctx.rate, ctx.seed), None, None


class _AddNorm(Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, weight: Tensor, bias: Tensor | None, options: Any, *branches: Tensor) -> Any:
        eps, ctx.centered, dtype = options
        rows, width = stream.shape
        check(FP32, (rows, width), stream)
        check(dtype, (rows, width), *branches)
        check(FP32, (width,), weight, bias)
        inputs = stream, *branches, *[None] * (2 - len(branches)), weight, bias
        total = library.empty(rows, width) if branches else stream
        out, stats = library.empty(rows, width, dtype=dtype), library.empty(rows, 2)
        call("norm_forward", code(dtype), *inputs, total, out, stats, rows, width, eps, ctx.centered)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(total, weight, stats)
        return total, out

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, d_out: Tensor | None) -> Gradients:
        _, want_weight, want_bias, _, *want_branches = ctx.needs_input_grad
        if d_out is None:
            return d_total, None, None, None, *[d_total] * len(want_branches)
        rows, width = d_out.shape
        inputs = *ctx.saved_tensors, None if d_total is None else d_total.contiguous(), d_out.contiguous()
        d_stream = library.empty(rows, width)
        is_narrow = any(want_branches) and d_out.dtype != FP32
        d_branch = library.empty(rows, width, dtype=d_out.dtype) if is_narrow else None
        d_affine = library.empty(2, width) if want_weight or want_bias else None
        call("norm_backward", code(d_out.dtype), *inputs, d_stream, d_branch, d_affine, rows, width, ctx.centered)
        d_branch = d_stream if d_branch is None else d_branch
        d_weight, d_bias = (None, None) if d_affine is None else d_affine
        return d_stream, d_weight, d_bias if want_bias else None, None, *[d_branch] * len(want_branches)


def add_norm(stream: Tensor, branches: Sequence[Tensor], weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    return apply(_AddNorm, stream, weight, bias, options, *branches)


class GroupNorm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, size: int, eps: float, gate: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        rows, width = x.shape
        check(x.dtype, (rows, width), x, gate)
        check(FP32, (min(len(weight), width) // size * size if gate is None else width,), weight)
        out = library.empty(rows, width, dtype=dtype)
        ctx.types, ctx.sizes = (code(x.dtype), code(dtype)), (rows, width, len(weight), size, eps)
        call("group_norm", *ctx.types, x, weight, gate, out, None, None, None, *ctx.sizes)
        ctx.save_for_backward(x, weight, gate)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        x, weight, gate = ctx.saved_tensors
        d_x = library.empty(*x.shape, dtype=x.dtype)
        d_weight = library.empty(len(weight)) if ctx.needs_input_grad[1] else None
        d_gate = None if gate is None else library.empty(*x.shape, dtype=x.dtype)
        call("group_norm", *ctx.types, x, weight, gate, d_out.contiguous(), d_x, d_weight, d_gate, *ctx.sizes)
        return d_x, d_weight, None, None, d_gate, None


class Rope(Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, roots: Tensor | None, heads: Heads, dtype: torch.dtype
    ) -> Tensor:
        tokens, pairs = cos.shape
        check(qkv.dtype, (tokens, sum(heads.widths)), qkv)
        check(FP32, (tokens, min(pairs, heads.size // 2)), cos, sin)
        check(torch.int64, (tokens,), roots)
        out = library.empty(*qkv.shape, dtype=dtype)
        ctx.sizes, ctx.dtype = (tokens, *heads, pairs), qkv.dtype
        call("rope", code(qkv.dtype), code(dtype), qkv, cos, sin, roots, out, *ctx.sizes, 1)
        ctx.save_for_backward(cos, sin)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        cos, sin = ctx.saved_tensors
        d_qkv = library.empty(*d_out.shape, dtype=ctx.dtype)
        call("rope", code(d_out.dtype), code(ctx.dtype), d_out.contiguous(), cos, sin, None, d_qkv, *ctx.sizes, -1)
        return d_qkv, None, None, None, None, None


class _Attention(Function):
    """Where only some tokens are wanted, the kernels take a copy of their queries, and give its gradient."""

    @staticmethod
    def _queries(qkv: Tensor, heads: Heads, wanted: Tensor | None) -> Tensor:
        return qkv if wanted is None else qkv[:, : heads.widths[0]].index_select(0, wanted)

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, segments: Segments, heads: Heads, wanted: Tensor | None, scoring: Scoring
    ) -> Tensor:
        q = _Attention._queries(qkv, heads, wanted)
        check(qkv.dtype, (len(qkv), sum(heads.widths)), qkv)
        check(torch.int32, (len(qkv),), segments.ends)
        check(torch.int64, (len(qkv),), segments.positions)
        check(torch.int64, (len(q),), wanted)
        if wanted is not None and (wanted.diff() < 0).any():
            raise ValueError("the wanted tokens must be in order")
        if min(heads) < 1 or heads.query % heads.kv:
            raise ValueError(f"query heads must be a multiple of key heads: {heads}")
        out, log_sums = library.empty(len(q), heads.widths[0], dtype=qkv.dtype), library.empty(heads.query, len(q))
        scores = scoring.window or 0, scoring.scale_for(heads), scoring.cap or 0.0
        ctx.heads, ctx.wanted = heads, wanted
        ctx.layout = segments.ends, segments.positions, wanted, len(qkv), len(q), *heads, *scores
        call("attention_forward", code(qkv.dtype), q, qkv, out, log_sums, *ctx.layout)
        ctx.save_for_backward(qkv, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        (qkv, out, log_sums), wanted = ctx.saved_tensors, ctx.wanted
        q, d_qkv = _Attention._queries(qkv, ctx.heads, wanted), library.empty(*qkv.shape, dtype=qkv.dtype)
        d_q = d_qkv if wanted is None else library.empty(*q.shape, dtype=q.dtype)
        call("attention_backward", code(qkv.dtype), q, qkv, out, log_sums, d_out.contiguous(), d_q, d_qkv, *ctx.layout)
        if wanted is not None:
            d_qkv[:, : q.shape[1]].zero_().index_add_(0, wanted, d_q)
        return d_qkv, None, None, None, None


def attention(
    qkv: Tensor, segments: Segments, heads: Heads, wanted: Tensor | None = None, scoring: Scoring = PLAIN_SCORING
) -> Tensor:
    return apply(_Attention, qkv, segments, heads, wanted, scoring)


def cached_attention(
    queries: Tensor, cache: Tensor, paths: Paths, heads: Heads, scoring: Scoring = PLAIN_SCORING
) -> Tensor:
    tokens, (width, *kv_widths) = len(queries), heads.widths
    check(FP32, (width,), queries[0])
    check(FP32, (max(len(cache), paths.max_slot + 1), sum(kv_widths)), cache)
    check(torch.int64, (tokens + 1,), paths.boundaries)
    out = library.empty(tokens, width)
    sizes = queries.stride(0), tokens, *heads, scoring.scale_for(heads), scoring.cap or 0.0
    call("attention_cached", queries, cache, paths.slots, paths.boundaries, out, *sizes)
    return out


def put_rows(table: Tensor, slots: Tensor, rows: Tensor, max_slot: int) -> None:
    check(FP32, (max(len(table), max_slot + 1), rows.shape[1]), table)
    check(FP32, table.shape[1:], rows[0])
    check(torch.int64, (len(rows),), slots)
    call("put_rows", table, slots, rows, rows.stride(0), *rows.shape)


class Activate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: Activation) -> Tensor:
        parts = 2 if kind in GATED_ACTIVATIONS else 1
        rows, width = len(x), x.shape[1] // parts
        check(x.dtype, (rows, width * parts), x)
        out = library.empty(rows, width, dtype=x.dtype)
        ctx.kind = typing.get_args(Activation).index(kind)
        call("activate", code(x.dtype), ctx.kind, x, None, out, rows, width)
        ctx.save_for_backward(x)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        (x,) = ctx.saved_tensors
        d_x = library.empty(*x.shape, dtype=x.dtype)
        call("activate", code(x.dtype), ctx.kind, x, d_out.contiguous(), d_x, *d_out.shape)
        return d_x, None


def _call_each(op: str, sizes: Sequence[int], *arguments: Any) -> None:
    """For tensors of these sizes. Where they are many and small, each thread takes whole ones."""
    apart = len(sizes) >= 4 * torch.get_num_threads() and max(sizes) <= min(_SMALL_MATRIX, sum(sizes) // 4)
    library.selected().call_each(op, len(sizes), apart, *arguments)


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    return all(x.dtype is FP32 and x.is_cpu and x.is_contiguous() for x in tensors)


def _sizes(*lists: Sequence[Tensor]) -> list[int]:
    """Of tensors that are alike from list to list."""
    sizes, *others = (list(map(Tensor.numel, tensors)) for tensors in lists)
    if not all(map(_are_plain, lists)) or any(other != sizes for other in others):
        raise ValueError("the optimizer's kernels need contiguous fp32 tensors of equal sizes")
    return sizes


def global_norm(tensors: Sequence[Tensor]) -> Tensor:
    if not _are_plain(tensors):  # one copy at a time
        return torch.tensor(math.hypot(*(global_norm([x.to("cpu", FP32).contiguous()]) for x in tensors)))
    squares, sizes = library.empty(len(tensors), dtype=torch.float64), list(map(Tensor.numel, tensors))
    _call_each("sum_of_squares", sizes, list(tensors), sizes, squares)
    return torch.tensor(math.sqrt(sum(squares.tolist())))


def adamw(weights: Sequence[Tensor], states: Sequence[AdamWState], step: AdamWStep) -> None:
    if not step.applies:
        return
    numbers = step.lr, step.beta1, step.beta2, step.eps, step.weight_decay, float(step.grad_scale), int(step.number)
    lists = list(weights), *map(list, zip(*states, strict=True))
    _call_each("adamw", sizes := _sizes(*lists), *lists, sizes, *numbers)


def muon(weights: Sequence[Tensor], grads: Sequence[Tensor], means: Sequence[Tensor], step: MuonStep) -> None:
    if not library.selected().own_matmul:
        orthogonal.muon(weights, grads, means, step)
    elif step.applies:
        numbers = float(step.grad_scale), float(step.momentum), float(step.lr), step.weight_decay
        lists = list(weights), list(grads), list(means)
        shapes = map(list, zip(*(weight.shape for weight in weights), strict=True))
        _call_each("muon", _sizes(*lists), code(step.dtype), *lists, *shapes, *numbers)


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
        out = library.empty(tokens, width, dtype=x.dtype)
        ctx.kinds, ctx.sizes = (code(x.dtype), gated), (tokens, width, count)
        call("convolve", *ctx.kinds, x, taps, bias, previous, out, None, None, None, *ctx.sizes)
        ctx.save_for_backward(x, taps, bias, previous)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        x, taps, bias, previous = ctx.saved_tensors
        d_x = library.empty(*x.shape, dtype=x.dtype)
        d_taps = library.empty(*taps.shape) if ctx.needs_input_grad[1] else None
        d_bias = library.empty(*bias.shape) if ctx.needs_input_grad[2] else None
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
    out = library.empty(len(qkv), heads.widths[2], dtype=qkv.dtype)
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
        gradients = [library.empty(*x.shape, dtype=x.dtype) for x in inputs]
        call("delta_rule_backward", code(d_out.dtype), *inputs, d_out.contiguous(), *gradients, *ctx.layout)
        return *gradients, None, None


def cached_delta_rule(
    qkv: Tensor, log_decays: Tensor, rates: Tensor, lines: Lines, heads: DeltaHeads, states: Tensor
) -> Tensor:
    check(FP32, (max(len(states), lines.max_row + 1), *heads.state_shape), states)
    return _delta_rule((qkv, log_decays, rates), lines.boundaries, None, heads, states, lines.reads, lines.writes)
