"""Joins a Triton kernel to its reference, as one op that torch.compile leaves whole.

The kernels have not run on a card, and cards and releases differ. So each is compared with its reference at first use,
and gives way to it with a warning if they disagree.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from nanotrain.common import console

_Function = TypeVar("_Function", bound=Callable[..., Any])
Sample = Callable[[Callable[..., Tensor]], Sequence[Any]]  # makes arguments, given a source of normal values by shape
_TOLERANCE = 1e-2  # relative; both round to bf16, in different places


def opaque(run: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[_Function], _Function]:
    """Makes an op without gradients that calls `run`. The decorated function gives its arguments and shapes."""

    def decorate(function: _Function) -> _Function:
        name = f"nanotrain::{function.__name__}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=mutates))
        torch.library.impl(name, "default", run)
        torch.library.register_fake(name, function)
        return cast(_Function, getattr(torch.ops.nanotrain, function.__name__).default)

    return decorate


@dataclass(frozen=True)
class Kernel:
    reference: Callable[..., Any]
    module: str  # in kernels/, with a function of the reference's name
    sample: Sample

    def load(self) -> Callable[..., Any]:
        return getattr(importlib.import_module(f"{__package__}.kernels.{self.module}"), self.reference.__name__)

    def _results(self, function: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """For the sample: what it returns, and its arguments, which it may have changed."""
        generator = torch.Generator().manual_seed(0)
        arguments = self.sample(lambda *shape: torch.randn(shape, generator=generator).to(device, dtype))
        returned = function(*arguments)
        return [x.double() for x in pytree.tree_leaves([arguments, returned]) if isinstance(x, Tensor)]

    def check(self, device: torch.device, dtype: torch.dtype) -> None:
        found, expected = (self._results(function, device, dtype) for function in (self.load(), self.reference))
        agree = [(x - wanted).norm() <= _TOLERANCE * wanted.norm() for x, wanted in zip(found, expected, strict=True)]
        if torch.stack(agree).logical_not().any():
            raise ArithmeticError("its result differs from the reference's")


KERNELS: dict[str, Kernel] = {}


@functools.cache
def chosen(name: str, device: torch.device, dtype: torch.dtype) -> Callable[..., Any]:
    kernel = KERNELS[name]
    if device.type != "cuda":
        return kernel.reference
    try:
        kernel.check(device, dtype)
    except Exception as error:  # Triton raises many kinds, by what is missing
        console.say(f"warning: the kernel {name} failed ({console.summary_of(error)}), so slower torch ops stand in.")
        return kernel.reference
    return kernel.load()


def kernel_op(module: str, sample: Sample, mutates: Sequence[str] = ()) -> Callable[[_Function], _Function]:
    """Decorates a kernel's reference. Its first argument has the dtype for which the kernel is checked."""

    def decorate(reference: _Function) -> _Function:
        name = reference.__name__
        KERNELS[name] = Kernel(reference, module, sample)
        return opaque(lambda first, *rest: chosen(name, first.device, first.dtype)(first, *rest), mutates)(reference)

    return decorate
