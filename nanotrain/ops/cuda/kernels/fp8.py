"""A matrix and its transpose in FP8, a tile at a time.

A weight is cast with the unit that it had last time, while its largest value is found. A second kernel casts it again
only if the unit has changed, which is rare. So it is read once, and no result depends on the guess.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanotrain.ops.cuda.kernels.adamw import update, update_arguments
from nanotrain.ops.reference import FP8_VALUES

_SIDE = 64
_guesses: dict[int, Tensor] = {}  # by the weight's address


@triton.jit
def _places(rows, columns, first_column, SIDE: tl.constexpr):
    """Of a tile in this program's rows, in the matrix and in its transpose."""
    row = (tl.program_id(1) * SIDE + tl.arange(0, SIDE))[:, None].to(tl.int64)
    column = (first_column + tl.arange(0, SIDE))[None, :].to(tl.int64)
    return row * columns + column, column * rows + row, (row < rows) & (column < columns)


@triton.jit
def _store(values, out, transposed, inside, unit, largest, LIMIT: tl.constexpr):
    narrow = tl.clamp(values * (1 / unit), -LIMIT, LIMIT, tl.PropagateNan.ALL).to(out.dtype.element_ty)
    tl.store(out, narrow, inside)
    tl.store(transposed, narrow, inside)
    if largest is not None:  # magnitudes are in the order of their bits
        tl.atomic_max(largest, tl.max(tl.abs(values)).to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def _cast(x, out, transposed, unit, largest, rows, columns, LIMIT: tl.constexpr, SIDE: tl.constexpr):
    place, transposed_place, inside = _places(rows, columns, tl.program_id(0) * SIDE, SIDE)
    values = tl.load(x + place, inside, other=0.0).to(tl.float32)
    _store(values, out + place, transposed + transposed_place, inside, tl.load(unit), largest, LIMIT)


@triton.jit(do_not_specialize=["key"])
def _adamw_and_cast(
    weights, grads, means, squares, lr, grad_scale, number, applies, key: tl.int64,
    rest1, rest2, log_beta1, log_beta2, eps, weight_decay,
    out, transposed, unit, largest, rows, columns, LIMIT: tl.constexpr, SIDE: tl.constexpr,
):  # fmt: skip
    place, transposed_place, inside = _places(rows, columns, tl.program_id(0) * SIDE, SIDE)
    values = update(
        place, inside, weights, grads, means, squares, lr, grad_scale, number, applies, key,
        rest1, rest2, log_beta1, log_beta2, eps, weight_decay,
    )  # fmt: skip
    _store(values, out + place, transposed + transposed_place, inside, tl.load(unit), largest, LIMIT)


@triton.jit
def _cast_again(x, new_unit, out, transposed, guess, largest, rows, columns, LIMIT: tl.constexpr, SIDE: tl.constexpr):
    """A program takes a whole row of tiles, so that few are started in vain."""
    magnitude = tl.maximum(tl.load(largest).to(tl.float32, bitcast=True), 1e-12)
    unit = (magnitude.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) / 128
    if tl.program_id(1) == 0:
        tl.store(new_unit, unit)
    if unit != tl.load(guess):
        for first in range(0, columns, SIDE):
            place, transposed_place, inside = _places(rows, columns, first, SIDE)
            values = tl.load(x + place, inside, other=0.0).to(tl.float32)
            _store(values, out + place, transposed + transposed_place, inside, unit, None, LIMIT)


def _launch(kernel: Any, inputs: list[Any], out: Tensor, *others: Tensor | None) -> None:
    rows, columns = out.shape
    grid = 1 if kernel is _cast_again else triton.cdiv(columns, _SIDE), triton.cdiv(rows, _SIDE)
    kernel[grid](*inputs, out, *others, rows, columns, torch.finfo(out.dtype).max, _SIDE, num_warps=8)


def _cast_weight(
    kernel: Any, inputs: list[Any], weight: Tensor, out: Tensor, transposed: Tensor, guess: Tensor
) -> Tensor:
    """Returns the right unit, and leaves it in `guess` too."""
    largest, unit = torch.zeros_like(guess, dtype=torch.int32), torch.empty_like(guess)
    _launch(kernel, inputs, out, transposed, guess, largest)
    _launch(_cast_again, [weight, unit], out, transposed, guess, largest)
    guess.copy_(unit)
    return unit


def _outputs(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.T.shape, dtype=dtype)


def cast_both_ways(x: Tensor, unit: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    outputs = _outputs(x, dtype)
    _launch(_cast, [x.contiguous()], *outputs, unit, None)
    return outputs


def weight_to_fp8(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if weight.data_ptr() not in _guesses:
        _guesses[weight.data_ptr()] = weight.new_ones((), dtype=torch.float32)
    outputs = _outputs(weight, FP8_VALUES)
    return *outputs, _cast_weight(_cast, [weight], weight, *outputs, _guesses[weight.data_ptr()])


def adamw_and_cast_(
    weight: Tensor, state: list[Tensor], cast: list[Tensor], scalars: list[Tensor], rates: list[float], key: int
) -> None:
    _cast_weight(_adamw_and_cast, update_arguments([weight, *state], scalars, rates, key), weight, *cast)
