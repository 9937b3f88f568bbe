"""A matmul that adds to its output, and quantised weights as its operand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanotrain.ops import quantized
from nanotrain.ops.cuda.checked import kernel_op, opaque


def _add_product(out: Tensor, a: Tensor, b: Tensor, beta: float) -> None:
    if out.is_cuda and out.dtype != a.dtype:
        torch.addmm(out, a, b, out.dtype, beta=beta, out=out)
    else:
        out.addmm_(a.to(out.dtype), b.to(out.dtype), beta=beta)


@opaque(_add_product, mutates=["out"])
def add_product_(out: Tensor, a: Tensor, b: Tensor, beta: float) -> None:
    """out = beta * out + a @ b, where `out` may be fp32. Inductor would add in a pass of its own."""


def _int8_sample(normal: Callable[..., Tensor]) -> tuple[Any, ...]:
    weight = quantized.Int8(normal(37, 1100).float())
    return normal(1, 1100), weight.values, weight.row_scales, weight.column_scales


@kernel_op("expand", _int8_sample)
def expand_int8(operand: Tensor, values: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    return quantized.from_int8(values, row_scales, column_scales).to(operand.dtype)


def _int4_sample(normal: Callable[..., Tensor]) -> tuple[Any, ...]:
    weight = quantized.Int4(normal(37, 1100).float())
    return normal(1, 1100), weight.values, weight.ranges, 1100


@kernel_op("expand", _int4_sample)
def expand_int4(operand: Tensor, values: Tensor, ranges: Tensor, columns: int) -> Tensor:
    return quantized.from_int4(values, ranges, columns).to(operand.dtype).contiguous()


def matrix_for(operand: Tensor, weight: Tensor | quantized.Quantized) -> Tensor:
    """The weight in the operand's dtype.

    An expansion takes the operand, so that the compiler cannot mistake the backward pass's for the forward pass's,
    and keep every layer's.
    """
    if isinstance(weight, quantized.Int8):
        return expand_int8(operand, weight.values, weight.row_scales, weight.column_scales)
    if isinstance(weight, quantized.Int4):
        return expand_int4(operand, weight.values, weight.ranges, weight.shape[1])
    assert isinstance(weight, Tensor)
    return weight.to(operand.dtype)
