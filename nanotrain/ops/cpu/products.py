"""Matrix products on the kernels, with a weight in floating point, int8 or int4."""

import torch
from torch import Tensor

from nanotrain.ops.cpu import library
from nanotrain.ops.cpu.library import FP32, call, check, code
from nanotrain.ops.quantized import GROUP, PADDING, PANEL, Int4, Int8, Quantized, Weight

_TILE = 1 << 21  # values of an int4 weight that are expanded at once
_AMX_DEPTH = 32
# Up to so many rows, a weight is read as it lies (kernels/gemm/few_rows.h), which beats torch's matmul.
FEW_ROWS, _FEW_ROWS_ON_MATRIX_UNIT = 8, 128


def _few_rows(operands: torch.dtype) -> int:
    return _FEW_ROWS_ON_MATRIX_UNIT if library.selected().has_matrix_unit and operands != FP32 else FEW_ROWS


def _operand(x: Tensor) -> tuple[Tensor, int, int, int]:
    if not x.is_cpu:
        raise ValueError(f"a kernel got a tensor on {x.device}")
    if 1 not in x.stride():
        x = x.clone(memory_format=torch.contiguous_format)
    return x, code(x.dtype, is_weight=True), x.stride(0), x.stride(1)


def _without_gaps(x: Tensor) -> Tensor:
    return x if x.is_contiguous() or x.T.is_contiguous() else x.contiguous()


def matmul(
    operands: torch.dtype, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """out = a @ b + bias, added to what is there if `accumulate`. a and b are multiplied as `operands`."""
    (rows, depth), columns = a.shape, b.shape[1]
    if b.shape[0] != depth or out.shape != (rows, columns) or (out.stride(1) != 1 and columns > 1) or not out.is_cpu:
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)} into {tuple(out.shape)}")
    check(FP32, (columns,), bias)
    chosen = library.selected()
    is_few = rows <= _few_rows(operands) and a.stride(1) == b.stride(0) == 1
    if (is_few or chosen.own_matmul) and rows and columns and depth:
        target = out, code(out.dtype), out.stride(0)
        call("matmul", code(operands), *_operand(a), *_operand(b), *target, bias, accumulate, rows, columns, depth)
        return out
    a, b = a.to(operands), b.to(operands)
    if operands != FP32 and depth % _AMX_DEPTH:
        # On AMX, torch reads past the end of a short row and multiplies by 0, which keeps a NaN that lay there.
        a, b = _without_gaps(a), _without_gaps(b)
    if out.dtype == operands:
        torch.addmm(out, a, b, beta=int(accumulate), out=out)
    elif accumulate:
        out.add_(a @ b)
    else:
        out.copy_(a @ b)
    return out if bias is None else out.add_(bias)


def is_in_integers(operands: torch.dtype, rows: int) -> bool:
    """A matrix unit outruns integer vectors. Its own integer sums need one scale a row, which costs accuracy."""
    chosen = library.selected()
    return bool(chosen.has_integer_products and not (chosen.has_matrix_unit and operands != FP32 and rows > FEW_ROWS))


def int8_matmul(
    a: Tensor,
    weight: Int8,
    transposed: bool,
    out: Tensor,
    bias: Tensor | None = None,
    expanded_to: torch.dtype | None = None,
    first: int = 0,
    accumulate: bool = False,
) -> Tensor:
    """As `matmul`, with the weight's rows from `first` on. Unless the weight is expanded, a is rounded to int8 too."""
    (rows, depth), columns = a.shape, out.shape[1]
    outputs, inputs = (columns, depth) if transposed else (depth, columns)
    is_inside = inputs == weight.shape[1] and first + outputs <= weight.shape[0] and not first % PADDING
    if not (is_inside and weight.is_packed and a.is_cpu and (a.stride(1) == 1 or depth == 1)):
        raise ValueError(f"cannot multiply {tuple(a.shape)} by an int8 weight {tuple(weight.shape)}")
    check(out.dtype, (rows, columns), out)
    check(FP32, (columns,), bias)
    values: Tensor = weight.values
    row_scales: Tensor = weight.row_scales
    norms: Tensor = weight.row_norms if transposed else weight.column_norms
    if first:
        values, row_scales = values[first // PANEL :], row_scales[first:]
        norms = norms if transposed else norms[first // GROUP :]
    scales = (weight.column_scales, row_scales) if transposed else (row_scales, weight.column_scales)
    if rows:
        left, right = (a, code(a.dtype), a.stride(0)), (values, *scales, None if expanded_to else norms)
        rest = out, code(out.dtype), bias, accumulate, transposed, rows, columns, depth
        call("matmul_int8", code(expanded_to or FP32), *left, *right, *rest)
    return out


def _int4_matmul(a: Tensor, weight: Int4, transposed: bool, out: Tensor, bias: Tensor | None) -> Tensor:
    """Expands a tile at a time. A tile spans the depth, so no result is rounded twice."""
    all_rows, all_groups, _ = weight.values.shape
    check(torch.uint8, (all_rows, all_groups, GROUP // 2), weight.values)
    check(torch.float16, (all_rows, all_groups, 2), weight.ranges)
    if transposed and 0 < len(a) <= FEW_ROWS:
        check(FP32, (all_rows,), bias)
        a = a.contiguous()
        check(a.dtype, (len(a), weight.shape[1]), a)
        tensors = a, weight.values, weight.ranges, out, bias
        call("matmul_int4", code(a.dtype), code(out.dtype), *tensors, *out.shape, a.shape[1])
        return out
    step = max(8, _TILE // a.shape[1] // GROUP) * GROUP
    for first in range(0, out.shape[1], step):
        part = slice(first, first + step)
        where = (part,) if transposed else (slice(None), slice(first // GROUP, (first + step) // GROUP))
        rows, groups, _ = weight.values[where].shape
        tile = library.empty(rows, GROUP * groups, dtype=a.dtype)
        call("expand_int4", code(a.dtype), weight.values[where], weight.ranges[where], tile, rows, groups, all_groups)
        b = (tile.T if transposed else tile)[: a.shape[1], : out.shape[1] - first]
        matmul(a.dtype, a, b, out[:, part], None if bias is None else bias[part])
    return out


def product(
    operands: torch.dtype, a: Tensor, b: Weight, transposed: bool, dtype: torch.dtype, bias: Tensor | None
) -> Tensor:
    """a @ b + bias as `dtype`, or with b transposed. A quantised b is multiplied at a's own precision."""
    out, chosen = library.empty(len(a), b.shape[0 if transposed else 1], dtype=dtype), library.selected()
    if isinstance(b, Int4):
        return _int4_matmul(a, b, transposed, out, bias)
    if isinstance(b, Int8) and (chosen.own_matmul or chosen.has_integer_products):
        is_rounded = is_in_integers(operands, len(a)) and not (transposed and b.needs_exact_inputs)
        return int8_matmul(a.contiguous(), b, transposed, out, bias, None if is_rounded else operands)
    if isinstance(b, Quantized):
        b, operands = b.expanded(), a.dtype
    return matmul(operands, a, b.T if transposed else b, out, bias)
