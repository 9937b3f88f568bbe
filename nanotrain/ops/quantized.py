"""Frozen weights in 8 or 4 bits, which `linear` takes in place of a tensor."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GROUP = 32  # int4 values that share a range


def from_int8(values: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    return values * column_scales * row_scales[:, None]


def from_int4(values: Tensor, ranges: Tensor, columns: int) -> Tensor:
    step, minimum = ranges.float().split(1, dim=2)
    levels = torch.cat([values & 15, values >> 4], dim=2)
    return (levels * step + minimum).flatten(1)[:, :columns]


class Quantized(nn.Module):
    """Made from an fp32 weight, which it may overwrite."""

    bits: float

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.shape = weight.shape

    def expanded(self) -> Tensor:
        """The weight that it stands for, in fp32."""
        raise NotImplementedError


class Int8(Quantized):
    """weight = row_scales[:, None] * values * column_scales, which a product can take in either direction."""

    bits = 8

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)

        def largest(dim: int) -> Tensor:
            return torch.maximum(weight.amax(dim), -weight.amin(dim)).clamp(min=1e-20)

        self.row_scales = nn.Buffer(largest(1))
        weight /= self.row_scales[:, None]
        self.column_scales = nn.Buffer(largest(0) / 127)
        self.values = nn.Buffer(weight.div_(self.column_scales).round_().to(torch.int8))

    def expanded(self) -> Tensor:
        return from_int8(self.values, self.row_scales, self.column_scales)


class Int4(Quantized):
    """Each GROUP inputs of a row have 16 even levels from their least value to their greatest (kernels/ops/int4.h)."""

    bits = 4 + 32 / GROUP

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        groups = -(-weight.shape[1] // GROUP)
        self.values = nn.Buffer(weight.new_empty(len(weight), groups, GROUP // 2, dtype=torch.uint8))
        self.ranges = nn.Buffer(weight.new_empty(len(weight), groups, 2, dtype=torch.float16))  # step, minimum
        for rows, values, ranges in zip(*(x.split(128) for x in (weight, self.values, self.ranges)), strict=True):
            x = F.pad(rows, (0, groups * GROUP - rows.shape[1])).unflatten(1, (groups, GROUP))
            least = x.amin(2)
            ranges.copy_(torch.stack([(x.amax(2) - least) / 15, least], dim=2))
            step, minimum = ranges.float().split(1, dim=2)
            levels = x.sub_(minimum).div_(step.clamp(min=1e-20)).round_().clamp_(0, 15)
            low, high = levels.chunk(2, dim=2)
            values.copy_(low.add(high, alpha=16))

    def expanded(self) -> Tensor:
        return from_int4(self.values, self.ranges, self.shape[1])


KINDS: dict[str, type[Quantized]] = {"int8": Int8, "int4": Int4}


def matrix_for(operand: Tensor, weight: Quantized) -> Tensor:
    return weight.expanded().to(operand.dtype)


class Product(torch.autograd.Function):
    """Expands the weight again for the backward pass, where autograd would keep every layer's expansion."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Quantized, expand: Callable[[Tensor, Quantized], Tensor]) -> Tensor:
        """`expand` is `matrix_for`, or a back end's own."""
        ctx.weight, ctx.expand = weight, expand
        return x @ expand(x, weight).T

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, None, None]:
        return d_y @ ctx.expand(d_y, ctx.weight), None, None
