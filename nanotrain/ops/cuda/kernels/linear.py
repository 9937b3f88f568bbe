"""The products of LoRA's A with an input under dropout, and quantised weights written out in the dtype of a matmul.

Masks are drawn where they are used, and never stored. A program takes RANKS of one adapter's ranks, and adapters are
the fastest axis of the grid, so they share x in the cache.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanotrain.ops.cuda.kernels import scramble
from nanotrain.ops.quantized import GROUP

_COLUMNS = 2048  # of one row of a weight, which a program expands


@triton.jit
def _row_keys(token_keys, key, row, tokens):
    return scramble(scramble(tl.load(token_keys + row, row < tokens)) ^ tl.load(key).to(tl.uint32))


@triton.jit
def _dropped(x, row_keys, column, threshold: tl.constexpr):
    draws = scramble(row_keys[:, None] + column[None, :].to(tl.uint32))
    return tl.where(draws >= threshold, x, tl.zeros_like(x))


@triton.jit
def _tile(start, row, column, rows, columns):
    """The addresses in a row-major matrix, and which of them lie inside it."""
    inside = (row[:, None] < rows) & (column[None, :] < columns)
    return start + row[:, None].to(tl.int64) * columns + column[None, :], inside


@triton.jit
def _load(start, row, column, rows, columns):
    addresses, inside = _tile(start, row, column, rows, columns)
    return tl.load(addresses, inside, other=0.0)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x, a, out, token_keys, keys, tokens, inputs, ranks, own_ranks, part_size,
    THRESHOLD: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rank, row = tl.program_id(0) * RANKS + tl.arange(0, RANKS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    row_keys = _row_keys(token_keys, keys + tl.program_id(0) * RANKS // own_ranks, row, tokens)
    part, total = tl.program_id(2), tl.zeros((ROWS, RANKS), tl.float32)
    for offset in range(0, part_size, COLUMNS):
        column = part * part_size + offset + tl.arange(0, COLUMNS)
        dropped = _dropped(_load(x, row, column, tokens, inputs), row_keys, column, THRESHOLD)
        total = tl.dot(dropped, tl.trans(_load(a, rank, column, ranks, inputs)), total)
    addresses, inside = _tile(out + part * tokens * ranks, row, rank, tokens, ranks)
    tl.store(addresses, total, inside)


@triton.jit(do_not_specialize=["tokens"])
def _a_gradient(
    x, d_low, out, token_keys, keys, tokens, inputs, ranks, own_ranks, part_size,
    THRESHOLD: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rank, column = tl.program_id(0) * RANKS + tl.arange(0, RANKS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    part, total = tl.program_id(2), tl.zeros((COLUMNS, RANKS), tl.float32)
    for offset in range(0, part_size, ROWS):
        row = part * part_size + offset + tl.arange(0, ROWS)
        row_keys = _row_keys(token_keys, keys + tl.program_id(0) * RANKS // own_ranks, row, tokens)
        dropped = _dropped(_load(x, row, column, tokens, inputs), row_keys, column, THRESHOLD)
        total = tl.dot(tl.trans(dropped), _load(d_low, row, rank, tokens, ranks), total)
    addresses, inside = _tile(out + part * ranks * inputs, rank, column, ranks, inputs)
    tl.store(addresses, tl.trans(total), inside)


@triton.jit(do_not_specialize=["tokens"])
def _x_gradient(
    d_low, a, out, token_keys, keys, tokens, inputs, ranks, own_ranks,
    THRESHOLD: tl.constexpr, RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column, row = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, ranks, RANKS):
        rank = first + tl.arange(0, RANKS)
        d_dropped = tl.dot(_load(d_low, row, rank, tokens, ranks), _load(a, rank, column, ranks, inputs))
        total += _dropped(d_dropped, _row_keys(token_keys, keys + first // own_ranks, row, tokens), column, THRESHOLD)
    addresses, inside = _tile(out, row, column, tokens, inputs)
    tl.store(addresses, total, inside)


def _parts(length: int, other_side: int) -> tuple[int, int]:
    """Their count and size. A thin product has too few tiles to fill a card, so its sum is split."""
    wanted = max(1, 512 // triton.cdiv(other_side, 64))
    size = max(256, triton.cdiv(length, 64 * wanted) * 64)
    return triton.cdiv(length, size), size


def _constants(x: Tensor, own_ranks: int, rate: float) -> dict[str, int]:
    """Before compute capability 8, Triton multiplies without tensor cores, and large tiles would spill."""
    is_old = x.is_cuda and torch.cuda.get_device_capability(x.device)[0] < 8
    side, most_ranks = (32, 16) if is_old or x.element_size() > 2 else (64, 64)
    return {"THRESHOLD": int(rate * 2**32), "RANKS": math.gcd(own_ranks, most_ranks), "ROWS": side, "COLUMNS": side}


def dropped_product(x: Tensor, a: Tensor, rate: float, token_keys: Tensor, keys: Tensor) -> Tensor:
    (tokens, inputs), ranks = x.shape, len(a)
    (parts, size), constants = _parts(inputs, tokens), _constants(x, ranks // len(keys), rate)
    out = x.new_empty(parts, tokens, ranks, dtype=torch.float32)
    grid = ranks // constants["RANKS"], triton.cdiv(tokens, constants["ROWS"]), parts
    tensors = x.contiguous(), a.contiguous(), out, token_keys, keys
    _product[grid](*tensors, tokens, inputs, ranks, ranks // len(keys), size, **constants)
    return out.sum(0)


def dropped_a_gradient(x: Tensor, d_low: Tensor, rate: float, token_keys: Tensor, keys: Tensor) -> Tensor:
    (tokens, inputs), ranks = x.shape, d_low.shape[1]
    (parts, size), constants = _parts(tokens, inputs), _constants(x, ranks // len(keys), rate)
    out = x.new_empty(parts, ranks, inputs, dtype=torch.float32)
    grid = ranks // constants["RANKS"], triton.cdiv(inputs, constants["COLUMNS"]), parts
    tensors = x.contiguous(), d_low.contiguous(), out, token_keys, keys
    _a_gradient[grid](*tensors, tokens, inputs, ranks, ranks // len(keys), size, **constants)
    return out.sum(0)


def dropped_x_gradient(d_low: Tensor, a: Tensor, rate: float, token_keys: Tensor, keys: Tensor) -> Tensor:
    tokens, (ranks, inputs) = len(d_low), a.shape
    out, constants = a.new_empty(tokens, inputs), _constants(a, ranks // len(keys), rate)
    grid = triton.cdiv(inputs, constants["COLUMNS"]), triton.cdiv(tokens, constants["ROWS"])
    tensors = d_low.contiguous(), a.contiguous(), out, token_keys, keys
    _x_gradient[grid](*tensors, tokens, inputs, ranks, ranks // len(keys), **constants)
    return out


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
