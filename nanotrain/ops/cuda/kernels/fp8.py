"""A matrix and its transpose in FP8, a tile at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanotrain.ops import reference

_ROWS, _COLUMNS = 128, 64
_guesses: dict[int, Tensor] = {}  # each weight's last unit, by its address. No result depends on them.


@triton.jit
def _cast_tile(x, out, transposed, unit, rows, columns, LIMIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Returns the tile's largest magnitude."""
    column, row = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row, column = row[:, None].to(tl.int64), column[None, :].to(tl.int64)
    inside = (row < rows) & (column < columns)
    values = tl.load(x + row * columns + column, inside, other=0.0).to(tl.float32)
    narrow = tl.clamp(values * (1 / unit), -LIMIT, LIMIT, tl.PropagateNan.ALL).to(out.dtype.element_ty)
    tl.store(out + row * columns + column, narrow, inside)
    tl.store(transposed + column * rows + row, narrow, inside)
    return tl.max(tl.abs(values))


@triton.jit
def _cast(
    x, out, transposed, unit, largest, rows, columns, LIMIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    found = _cast_tile(x, out, transposed, tl.load(unit), rows, columns, LIMIT, ROWS, COLUMNS)
    if largest is not None:
        tl.atomic_max(largest, found.to(tl.int32, bitcast=True), sem="relaxed")  # magnitudes order as their bits do


@triton.jit
def _cast_again(
    x, out, transposed, guess, largest, units, rows, columns,
    LIMIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """reference.weight_to_fp8's unit, and nothing more if the guess was right."""
    magnitude = tl.maximum(tl.load(largest).to(tl.float32, bitcast=True), 1e-12)
    unit = (magnitude.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) / 128
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(units, unit)
    if unit != tl.load(guess):
        _cast_tile(x, out, transposed, unit, rows, columns, LIMIT, ROWS, COLUMNS)


def _launch(kernel: triton.JITFunction, x: Tensor, out: Tensor, *tensors: Tensor | None) -> None:
    grid = triton.cdiv(x.shape[1], _COLUMNS), triton.cdiv(len(x), _ROWS)
    kernel[grid](x.contiguous(), out, *tensors, *x.shape, torch.finfo(out.dtype).max, _ROWS, _COLUMNS, num_warps=8)


def cast_both_ways(x: Tensor, unit: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    out, transposed = x.new_empty(x.shape, dtype=dtype), x.new_empty(x.T.shape, dtype=dtype)
    _launch(_cast, x, out, transposed, unit, None)
    return out, transposed


def weight_to_fp8(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Reads the weight once, unless its unit has changed since the last call, which is rare."""
    out, transposed = (weight.new_empty(shape, dtype=reference.FP8_VALUES) for shape in (weight.shape, weight.T.shape))
    largest, unit = weight.new_zeros((), dtype=torch.int32), weight.new_empty((), dtype=torch.float32)
    if (guess := _guesses.get(weight.data_ptr())) is None:
        guess = _guesses[weight.data_ptr()] = torch.ones_like(unit)
    _launch(_cast, weight, out, transposed, guess, largest)
    _launch(_cast_again, weight, out, transposed, guess, largest, unit)
    guess.copy_(unit)
    return out, transposed, unit
