"""The one place that chooses between the native kernels and the reference ops."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass

from nanotrain.errors import UserError
from nanotrain.ops.native import library
from nanotrain.ops.native.build import INSTRUCTION_SETS


@dataclass(frozen=True)
class Backend:
    """What runs ops on the CPU. Other devices always run the reference ops."""

    library: library.Library | None
    warning: str | None = None  # why a faster choice is missing

    @property
    def name(self) -> str:
        return self.library.name if self.library else "reference"


def _named(name: str) -> Backend:
    if name == "reference":
        return Backend(None)
    if name not in INSTRUCTION_SETS:
        raise UserError(f"NANOTRAIN_KERNELS is '{name}'; use {', '.join(INSTRUCTION_SETS)} or reference, or unset it.")
    try:
        return Backend(library.load(name))
    except library.Unavailable as error:
        raise UserError(f"NANOTRAIN_KERNELS asks for {name}, but {error}. Unset it, or name other kernels.") from None


@functools.cache
def _default() -> Backend:
    if name := os.environ.get("NANOTRAIN_KERNELS"):
        return _named(name)
    warning = None
    try:
        for name in library.runnable():
            try:
                return Backend(library.load(name), warning)
            except library.Unavailable as error:
                warning = warning or f"the faster {name} kernels are unavailable: {error}"
    except library.Unavailable as error:
        warning = f"the native kernels are unavailable: {error}"
    return Backend(None, f"{warning}. This is the slow path; install a C++ compiler and run `pip install .` again")


_forced: Backend | None = None


def current() -> Backend:
    return _forced or _default()


@contextlib.contextmanager
def use(name: str) -> Iterator[Backend]:
    """Forces an instruction set or "reference", for tests and benchmarks."""
    global _forced
    before, _forced = _forced, _named(name)
    try:
        yield _forced
    finally:
        _forced = before
