"""Frozen weights in 8 or 4 bits, which `linear` takes in place of a tensor."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GROUP = 32  # int4 values that share a range, and int8 values that share a norm
PANEL, PADDING = 16, 64  # of a packed int8 weight: see kernels/gemm/int8_weight.h


def from_int8(values: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    return values * column_scales * row_scales[:, None]


def from_int4(values: Tensor, ranges: Tensor, columns: int) -> Tensor:
    step, minimum = ranges.float().split(1, dim=2)
    levels = torch.cat([values & 15, values >> 4], dim=2)
    return (levels * step + minimum).flatten(1)[:, :columns]


class Quantized(nn.Module):
    bits: float

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.shape = weight.shape

    def expanded(self) -> Tensor:
        """The weight that it stands for, in fp32."""
        raise NotImplementedError


def _largest(x: Tensor, dim: int) -> Tensor:
    return x.abs().amax(dim).float().clamp(min=1e-20)


def _padded(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % PADDING, 0, -len(x) % PADDING))


class Int8(Quantized):
    """weight = row_scales[:, None] * values * column_scales, which a product can take in either direction.

    On a CPU the values are packed for the kernels.
    """

    bits = 8
    needs_exact_inputs = False  # else a back end may round them to int8

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        self.is_packed = weight.is_cpu
        count = max(1, (1 << 17 if weight.is_cpu else 1 << 26) // weight.shape[1] // PADDING) * PADDING
        # By parts that stay in a CPU's cache. What outlives them is made first, or it would fragment the heap.
        self.row_scales = nn.Buffer(weight.new_empty(len(weight), dtype=torch.float32))
        parts = list(zip(weight.split(count), self.row_scales.split(count), strict=True))
        largest = self.row_scales.new_zeros(weight.shape[1])
        for part, scales in parts:
            scales.copy_(_largest(part, 1))
            largest.clamp_(min=_largest(part / scales[:, None], 0))
        self.column_scales = nn.Buffer(largest / 127)
        rounded = ((part / scales[:, None]).div_(self.column_scales).round_() for part, scales in parts)
        if self.is_packed:
            self._pack(map(_padded, rounded), count)
        else:
            self.values = nn.Buffer(torch.cat([part.to(torch.int8) for part in rounded]))

    def _pack(self, parts: Iterable[Tensor], count: int) -> None:
        """The norms bound the sums of a kernel that adds in 16 bits, half of each group apart."""
        outputs, inputs = (size + -size % PADDING for size in self.shape)
        self.values = nn.Buffer(torch.empty(outputs // PANEL, inputs // 4, PANEL, 4, dtype=torch.uint8))
        of_rows, of_columns = torch.zeros(inputs // GROUP, 2), torch.zeros(outputs // GROUP, 2)
        halves = F.one_hot(torch.arange(GROUP) // 2 % 2).float()  # (GROUP, 2)
        targets = self.values.split(count // PANEL), of_columns.split(count // GROUP)
        for part, panels, own in zip(parts, *targets, strict=True):
            words = (part + 128).to(torch.int32).to(torch.uint8).view(torch.int32)
            panels.view(torch.int32)[..., 0].copy_(words.unflatten(0, (-1, PANEL)).mT)
            squares = part.square_()
            of_rows.clamp_(min=(squares.unflatten(1, (-1, GROUP)) @ halves).amax(0))
            own.copy_((halves.T @ squares.unflatten(0, (-1, GROUP))).amax(2))
        self.row_norms, self.column_norms = nn.Buffer(of_rows.sqrt_()), nn.Buffer(of_columns.sqrt_())

    def unpacked(self) -> Tensor:
        """The values as (outputs, inputs)."""
        if not self.is_packed:
            return self.values
        rows = (self.values ^ 128).view(torch.int8).transpose(1, 2).flatten(2).flatten(0, 1)
        return rows[: self.shape[0], : self.shape[1]].contiguous()

    def expanded(self) -> Tensor:
        return from_int8(self.unpacked(), self.row_scales, self.column_scales)


def _levels(x: Tensor, step: Tensor, minimum: Tensor) -> Tensor:
    return (x - minimum).div_(step.clamp(min=1e-20)).round_().clamp_(0, 15)


def _plain_ranges(x: Tensor) -> Tensor:
    """For groups (rows, groups, GROUP): each one's step and minimum, from its least value to its greatest."""
    least = x.amin(2)
    return torch.stack([(x.amax(2) - least) / 15, least], dim=2)


def _fitted_ranges(x: Tensor, shares: Tensor) -> Tensor:
    """The same with the least squared error, in which each value has its share. From each of three first guesses,
    rounding to levels and fitting a line through them take turns."""
    plain, mean = _plain_ranges(x), (x * shares).sum(2, keepdim=True)
    centered = x - mean
    best, least_error = plain, torch.tensor(torch.inf, device=x.device)
    for more_steps in (0.0, -0.7, 0.7):
        step = plain[..., :1] * (15 / (15 + more_steps))
        minimum = plain[..., 1:] + step * more_steps / 2
        for _ in range(2):
            levels = _levels(x, step, minimum)  # (rows, groups, GROUP); sums over a group are (rows, groups, 1)
            weighted = levels * shares
            mean_level = weighted.sum(2, keepdim=True)
            variance = (weighted * levels).sum(2, keepdim=True) - mean_level.square()
            covariance = (weighted * centered).sum(2, keepdim=True)
            step = torch.where(variance > 1e-4, covariance / variance, step)
            minimum = mean - step * mean_level
        ranges = torch.cat([step, minimum], dim=2).half().float()  # as they would be stored
        step, minimum = ranges.split(1, dim=2)
        error = ((_levels(x, step, minimum) * step + minimum - x).square() * shares).sum(2, keepdim=True)
        best, least_error = torch.where(error < least_error, ranges, best), least_error.fmin(error)
    return best


class Int4(Quantized):
    """Each GROUP inputs of a row have 16 even levels (kernels/ops/int4.h), as in GGUF's Q4_1.

    Given the mean square of each input, they are fitted so that the outputs change least. Stored runs rest on both
    ways of rounding, so neither may change.
    """

    bits = 4 + 32 / GROUP

    def __init__(self, weight: Tensor, input_squares: Tensor | None = None) -> None:
        super().__init__(weight)
        groups = math.ceil(weight.shape[1] / GROUP)
        padding = (0, groups * GROUP - weight.shape[1])
        shares = None
        if input_squares is not None:  # the floor is for inputs that the sample happened to leave quiet
            shares = F.pad(input_squares + 0.1 * input_squares.median() + 1e-30, padding).view(groups, GROUP)
            shares = shares / shares.sum(1, keepdim=True)
        self.values = nn.Buffer(weight.new_empty(len(weight), groups, GROUP // 2, dtype=torch.uint8))
        self.ranges = nn.Buffer(weight.new_empty(len(weight), groups, 2, dtype=torch.float16))  # step, minimum
        count = max(16, (1 << 17 if weight.is_cpu else 1 << 24) // weight.shape[1])  # rows that stay in a CPU's cache
        for rows, values, ranges in zip(*(x.split(count) for x in (weight, self.values, self.ranges)), strict=True):
            x = F.pad(rows, padding).unflatten(1, (groups, GROUP))
            ranges.copy_(_plain_ranges(x) if shares is None else _fitted_ranges(x, shares))
            low, high = _levels(x, *ranges.float().split(1, dim=2)).chunk(2, dim=2)
            values.copy_(low.add(high, alpha=16))

    def expanded(self) -> Tensor:
        return from_int4(self.values, self.ranges, self.shape[1])


Weight = Tensor | Quantized
KINDS: dict[str, type[Quantized]] = {"int8": Int8, "int4": Int4}


class _Product(torch.autograd.Function):
    """Expands the weight again for the backward pass, where autograd would keep every layer's expansion."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Quantized, expand: Callable[[Tensor, Quantized], Tensor]) -> Tensor:
        ctx.weight, ctx.expand = weight, expand
        return x @ expand(x, weight).T

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        return d_y @ ctx.expand(d_y, ctx.weight), None, None


def product(x: Tensor, weight: Weight, expand: Callable = lambda x, weight: weight.expanded().to(x.dtype)) -> Tensor:
    """x @ weight.T. A back end may have its own way to `expand` a quantised weight for an operand."""
    return F.linear(x, weight.to(x.dtype)) if isinstance(weight, Tensor) else _Product.apply(x, weight, expand)
