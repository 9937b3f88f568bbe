"""Quantised weights, written out in the dtype of a matmul. A program takes a stretch of one row."""

import triton
import triton.language as tl
from torch import Tensor

from nanotrain.ops.quantized import GROUP

_COLUMNS = 2048


@triton.jit
def _int8(out, values, row_scales, column_scales, columns, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    place, inside = row * columns + column, column < columns
    levels = tl.load(values + place, inside).to(tl.float32)
    tl.store(out + place, levels * tl.load(column_scales + column, inside) * tl.load(row_scales + row), inside)


@triton.jit
def _int4(out, values, ranges, columns, groups, GROUPS: tl.constexpr, HALF: tl.constexpr):
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    place, inside, byte = row * groups + group, group < groups, tl.arange(0, HALF)[None, :]
    pairs = tl.load(values + place * HALF + byte, inside)
    step, minimum = tl.load(ranges + 2 * place, inside), tl.load(ranges + 2 * place + 1, inside)
    for half in tl.static_range(2):
        column, levels = (2 * group + half) * HALF + byte, (pairs >> 4 * half & 15).to(tl.float32)
        tl.store(out + row * columns + column, levels * step.to(tl.float32) + minimum.to(tl.float32), column < columns)


def expand_int8(operand: Tensor, values: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    out, (rows, columns) = operand.new_empty(values.shape), values.shape
    _int8[rows, triton.cdiv(columns, _COLUMNS)](out, values.contiguous(), row_scales, column_scales, columns, _COLUMNS)
    return out


def expand_int4(operand: Tensor, values: Tensor, ranges: Tensor, columns: int) -> Tensor:
    out, (rows, groups, half) = operand.new_empty(len(values), columns), values.shape
    grid = rows, triton.cdiv(columns, _COLUMNS)
    _int4[grid](out, values, ranges, columns, groups, _COLUMNS // GROUP, half)
    return out
