"""What every native op is written with. The C side trusts its arguments, so each op checks them before its call."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from nanotrain.ops.cpu import library

FP32, _CPU = torch.float32, torch.device("cpu")
_TYPE_CODES = {FP32: 0, torch.bfloat16: 1, torch.float16: 2}

Gradients = tuple[Tensor | None, ...]


def empty(*shape: int, dtype: torch.dtype = FP32) -> Tensor:
    """Everything that a kernel writes is allocated here, so tests can put guard bytes around it.

    Large buffers come from plain malloc, through numpy. torch's aligned allocation leaves slivers between blocks
    that keep glibc from joining them again, so memory would grow on rows of varied length.
    """
    count = math.prod(shape)
    if (size := count * dtype.itemsize) < 65536 or torch.is_inference_mode_enabled():  # which keeps nothing for long
        return torch.empty(*shape, dtype=dtype, device=_CPU)
    # The room for aligning grows a little faster than the size, so that a freed block can hold two of half its size.
    memory = np.empty(int(size**1.0003), np.uint8)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=-memory.ctypes.data % 64).resize_(shape)


def call(op: str, *arguments: Any) -> None:
    library.selected().call(op, *arguments)


def code(dtype: torch.dtype, is_weight: bool = False) -> int:
    """Only stored weights may be fp16."""
    if dtype not in _TYPE_CODES or (dtype == torch.float16 and not is_weight):
        raise TypeError(f"the native kernels do not take {dtype} here")
    return _TYPE_CODES[dtype]


def check(dtype: torch.dtype, shape: tuple[int, ...], *tensors: Tensor | None) -> None:
    for x in tensors:
        if x is not None and not (x.dtype == dtype and x.shape == shape and x.is_cpu and x.is_contiguous()):
            raise ValueError(f"a kernel needs contiguous {dtype} {tuple(shape)}, not {x.dtype} {tuple(x.shape)}")


class _NoContext:
    needs_input_grad = (False,) * 8

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def apply(function: type[Function], *arguments: Any) -> Any:
    """Without gradients, it goes around autograd, whose bookkeeping outweighs the kernel for a single token."""
    return function.apply(*arguments) if torch.is_grad_enabled() else function.forward(_NoContext(), *arguments)
