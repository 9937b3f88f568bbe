"""Casts to FP8 that write a matrix and its transpose in one pass, because cuBLAS wants each operand along its sum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanotrain.ops import reference
from nanotrain.ops.cuda.checked import kernel_op


def _sample(normal: Callable[..., Tensor]) -> tuple[Any, ...]:
    """Values that FP8 holds exactly, of which the largest are cut off."""
    x = normal(144, 208).to(torch.float8_e4m3fn).to(normal(1).dtype)
    return x, torch.tensor(2.0**-8, device=x.device), torch.float8_e4m3fn


@kernel_op("fp8", _sample)
def cast_both_ways(x: Tensor, unit: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return reference.cast_both_ways(x, unit, dtype)


def to_fp8(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    largest = x.abs().amax(1).amax()  # by rows first, which the kernel that writes x can do as it goes
    unit = reference.fp8_unit(largest, dtype)
    return *cast_both_ways(x, unit, dtype), unit


@kernel_op("fp8", lambda normal: _sample(normal)[:1])
def weight_to_fp8(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return reference.weight_to_fp8(weight)
