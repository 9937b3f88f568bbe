"""The C functions on tensors. The C side trusts its arguments, so every shape, dtype and index is checked here."""

import itertools
import math
import typing

import numpy as np
import torch
from torch import Tensor

from nanotrain.ops.native.library import Library
from nanotrain.ops.shapes import Activation, AdamWStep, Heads, LowRank, Noise

FP32, _CPU = torch.float32, torch.device("cpu")
_ACTIVATION_TYPES = {FP32: 0, torch.bfloat16: 1}
_WEIGHT_TYPES = {**_ACTIVATION_TYPES, torch.float16: 2}


def empty(*shape: int, dtype: torch.dtype = FP32) -> Tensor:
    """Everything that a kernel writes is allocated here, so tests can put guard bytes around it.

    Large buffers come from plain malloc, through numpy. torch's aligned allocation leaves slivers between blocks
    that keep glibc from joining them again, which cost a LoRA run on rows of varied length an extra gigabyte.
    """
    count = math.prod(shape)
    if (size := count * dtype.itemsize) < 65536:
        return torch.empty(*shape, dtype=dtype, device=_CPU)
    # The room for aligning grows a little faster than the size, so that a freed block can hold two of half its size.
    memory = np.empty(int(size**1.0003), np.uint8)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=-memory.ctypes.data % 64).resize_(shape)


def _code(dtype: torch.dtype, codes: dict[torch.dtype, int] = _ACTIVATION_TYPES) -> int:
    if dtype not in codes:
        raise TypeError(f"the native kernels do not take {dtype} here")
    return codes[dtype]


def _check(dtype: torch.dtype, shape: tuple[int, ...], *tensors: Tensor | None) -> None:
    for x in tensors:
        if x is not None and not (x.dtype == dtype and x.shape == shape and x.is_cpu and x.is_contiguous()):
            raise ValueError(f"a kernel needs contiguous {dtype} {tuple(shape)}, not {x.dtype} {tuple(x.shape)}")


def _operand(x: Tensor) -> tuple[Tensor, int, int, int]:
    if not x.is_cpu:
        raise ValueError(f"a kernel got a tensor on {x.device}")
    row, column = x.stride()
    return (
        (x, _code(x.dtype, _WEIGHT_TYPES), row, column)
        if 1 in (row, column)
        else _operand(x.clone(memory_format=torch.contiguous_format))
    )


def matmul(
    library: Library,
    operands: torch.dtype,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """out = a @ b + bias, added to what is there if `accumulate`. a and b are multiplied as `operands`."""
    (rows, depth), columns = a.shape, b.shape[1]
    if b.shape[0] != depth or out.shape != (rows, columns) or (out.stride(1) != 1 and columns > 1) or not out.is_cpu:
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)} into {tuple(out.shape)}")
    _check(FP32, (columns,), bias)
    if library.own_matmul and rows and columns and depth:
        target = out, _code(out.dtype), out.stride(0)
        library.call(
            "matmul", _code(operands), *_operand(a), *_operand(b), *target, bias, accumulate, *out.shape, depth
        )
        return out
    a, b = a.to(operands), b.to(operands)
    if out.dtype == operands:
        torch.addmm(out, a, b, out=out) if accumulate else torch.mm(a, b, out=out)
    else:
        out.add_(a @ b) if accumulate else out.copy_(a @ b)
    return out if bias is None else out.add_(bias)


def matmul_int8(
    library: Library,
    a: Tensor,
    before: Tensor,
    values: Tensor,
    transposed: bool,
    after: Tensor,
    out: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """out = (a * before) @ values * after + bias, or with `values` transposed. a is rounded to int8 too."""
    (rows, depth), columns = a.shape, len(after)
    _check(a.dtype, (rows, depth), a)
    _check(torch.int8, (columns, depth) if transposed else (depth, columns), values)
    _check(FP32, (depth,), before)
    _check(FP32, (columns,), after, bias)
    _check(out.dtype, (rows, columns), out)
    if rows:
        sizes = transposed, rows, columns, depth
        library.call("matmul_int8", _code(a.dtype), _code(out.dtype), a, before, values, after, out, bias, *sizes)
    return out


def expand_int4(library: Library, values: Tensor, ranges: Tensor, dtype: torch.dtype) -> Tensor:
    """Takes some rows and groups of an Int4's buffers."""
    (rows, groups, _), stride = values.shape, values.stride(0) // 16
    _check(torch.uint8, (groups, 16), values[0])
    _check(torch.float16, (groups, 2), ranges[0])
    if len(ranges) != rows or ranges.stride(0) != 2 * stride:
        raise ValueError("int4 values and ranges do not belong together")
    out = empty(rows, 32 * groups, dtype=dtype)
    library.call("expand_int4", _code(dtype), values, ranges, out, rows, groups, stride)
    return out


def _attention_shape(qkv: Tensor, boundaries: Tensor, heads: Heads) -> tuple[Tensor, int, int, int, int]:
    _check(qkv.dtype, (len(qkv), sum(heads.widths)), qkv)
    _check(torch.int32, (len(boundaries),), boundaries)
    edges = boundaries.tolist()
    if len(edges) < 2 or edges[0] != 0 or edges[-1] != len(qkv) or any(a >= b for a, b in itertools.pairwise(edges)):
        raise ValueError(f"document boundaries must rise from 0 to {len(qkv)}")
    if min(heads) < 1 or heads.query % heads.kv:
        raise ValueError(f"query heads must be a multiple of key heads: {heads}")
    return boundaries, len(edges) - 1, *heads


def attention_forward(library: Library, qkv: Tensor, boundaries: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
    shape = _attention_shape(qkv, boundaries, heads)
    out, log_sums = empty(len(qkv), heads.widths[0], dtype=qkv.dtype), empty(heads.query, len(qkv))
    library.call("attention_forward", _code(qkv.dtype), qkv, out, log_sums, *shape)
    return out, log_sums


def attention_backward(
    library: Library, qkv: Tensor, out: Tensor, log_sums: Tensor, d_out: Tensor, boundaries: Tensor, heads: Heads
) -> Tensor:
    shape = _attention_shape(qkv, boundaries, heads)
    _check(qkv.dtype, (len(qkv), heads.widths[0]), out, d_out)
    _check(FP32, (heads.query, len(qkv)), log_sums)
    d_qkv = empty(*qkv.shape, dtype=qkv.dtype)
    library.call("attention_backward", _code(qkv.dtype), qkv, out, log_sums, d_out, d_qkv, *shape)
    return d_qkv


def norm_forward(
    library: Library,
    stream: Tensor,
    branch: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the sum, its norm, and the statistics that the backward pass needs."""
    rows, width = stream.shape
    _check(FP32, (rows, width), stream)
    _check(dtype, (rows, width), branch)
    _check(FP32, (width,), weight, bias)
    total = stream if branch is None else empty(rows, width)
    out, stats = empty(rows, width, dtype=dtype), empty(rows, 2)
    library.call(
        "norm_forward", _code(dtype), stream, branch, None, weight, bias, total, out, stats, rows, width, eps, centered
    )
    return total, out, stats


def norm_backward(
    library: Library,
    total: Tensor,
    weight: Tensor,
    stats: Tensor,
    d_total: Tensor | None,
    d_out: Tensor,
    centered: bool,
    want_branch: bool,
    want_affine: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the gradients of the stream, of the branch, and of weight and bias as (2, width)."""
    rows, width = total.shape
    _check(FP32, (rows, width), total, d_total)
    _check(d_out.dtype, (rows, width), d_out)
    _check(FP32, (width,), weight)
    _check(FP32, (rows, 2), stats)
    results = (
        empty(rows, width),
        empty(rows, width, dtype=d_out.dtype) if want_branch else None,
        empty(2, width) if want_affine else None,
    )
    inputs = total, weight, stats, d_total, d_out
    library.call("norm_backward", _code(d_out.dtype), *inputs, *results, rows, width, centered)
    return results


def rope(
    library: Library,
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    heads: Heads,
    dtype: torch.dtype,
    direction: int,
) -> Tensor:
    tokens, pairs = cos.shape
    _check(qkv.dtype, (tokens, sum(heads.widths)), qkv)
    _check(FP32, (tokens, min(pairs, heads.size // 2)), cos, sin)
    _check(torch.int64, (tokens,), positions)
    out = empty(*qkv.shape, dtype=dtype)
    library.call(
        "rope", _code(qkv.dtype), _code(dtype), qkv, cos, sin, positions, out, tokens, *heads, pairs, direction
    )
    return out


def activate(library: Library, x: Tensor, kind: Activation, d_out: Tensor | None = None) -> Tensor:
    """The activation of x, or, given `d_out`, the gradient of x."""
    parts = 2 if kind == "swiglu" else 1
    rows, width = len(x), x.shape[1] // parts
    _check(x.dtype, (rows, width * parts), x)
    _check(x.dtype, (rows, width), d_out)
    result = empty(rows, width if d_out is None else width * parts, dtype=x.dtype)
    library.call("activate", _code(x.dtype), typing.get_args(Activation).index(kind), x, d_out, result, rows, width)
    return result


def dropout(library: Library, x: Tensor, rate: float, noise: Noise) -> Tensor:
    _check(x.dtype, x.shape[:2], x)
    out = empty(*x.shape, dtype=x.dtype)
    library.call("dropout", _code(x.dtype), x, out, *x.shape, rate, *noise)
    return out


def _lora(library: Library, adapter: LowRank, x: Tensor, low: Tensor, y: Tensor, *gradients: Tensor | None) -> None:
    a, b, first, scale, rate, noise = adapter
    (tokens, inputs), (outputs, rank) = x.shape, b.shape
    _check(x.dtype, (tokens, inputs), x, gradients[0])
    _check(y.dtype, (tokens, max(y.shape[1], first + outputs)), y)
    _check(FP32, (rank, inputs), a)
    _check(FP32, (outputs, rank), b)
    _check(FP32, (tokens, rank), low)
    mask = (rate, *noise) if noise else (0.0, 0, 0)
    sizes = y.shape[1], tokens, inputs, outputs, rank
    library.call("lora", _code(x.dtype), _code(y.dtype), x, a, b, low, y[:, first:], *gradients, *sizes, scale, *mask)


def lora_forward(library: Library, adapter: LowRank, x: Tensor, y: Tensor) -> Tensor:
    """Adds the adapter's output to y, and returns its (tokens, rank) middle for the backward pass."""
    low = empty(len(x), len(adapter.a))
    _lora(library, adapter, x, low, y, None, None, None)
    return low


def lora_backward(
    library: Library, adapter: LowRank, x: Tensor, low: Tensor, d_y: Tensor, d_x: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Adds the adapter's share to d_x, and returns the gradients of a and b."""
    d_a, d_b = empty(*adapter.a.shape), empty(*adapter.b.shape)
    _lora(library, adapter, x, low, d_y, d_x, d_a, d_b)
    return d_a, d_b


def center_rows(library: Library, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The weight less its mean row, as bf16, and that mean."""
    _check(weight.dtype, weight.shape[:2], weight)
    out, mean = empty(*weight.shape, dtype=torch.bfloat16), empty(weight.shape[1])
    library.call("center_rows", _code(weight.dtype, _WEIGHT_TYPES), weight, out, mean, *weight.shape)
    return out, mean


def cross_entropy(
    library: Library, logits: Tensor, targets: Tensor, dtype: torch.dtype, want_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the gradient of their sum as `dtype`, which takes the logits' memory."""
    rows, vocabulary = logits.shape
    _check(FP32, (rows, vocabulary), logits)
    _check(torch.int64, (rows,), targets)
    if rows and not 0 <= targets.min() <= targets.max() < vocabulary:
        raise IndexError(f"a target is outside the vocabulary of {vocabulary}")
    losses = empty(rows)
    library.call("cross_entropy", _code(dtype), logits, targets, losses, rows, vocabulary, want_gradient)
    return losses, logits.view(dtype)[:, :vocabulary]


def sum_of_squares(library: Library, x: Tensor) -> float:
    _check(FP32, x.shape, x)
    result = empty(1, dtype=torch.float64)
    library.call("sum_of_squares", x, x.numel(), result)
    return result.item()


def adamw(library: Library, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamWStep) -> None:
    _check(FP32, weight.shape, weight, grad, mean, square)
    library.call(
        "adamw", weight, grad, mean, square, weight.numel(), *step[:5], float(step.grad_scale), int(step.number)
    )
