"""Loads the best kernel library that this processor runs, and calls it.

The C side trusts its arguments, so each op checks them before its call.
"""

import ctypes
import enum
import functools
import math
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from nanotrain.common import UserError, console

_BUILD_SCRIPT = Path(__file__).resolve().parents[3] / "kernels" / "build.py"  # an installed copy has none
# The C ABI of kernels/library.cpp: p is a pointer, i an int64, d a double.
_SIGNATURES = {
    "matmul": "i piii piii pii p i iii",
    "matmul_int8": "ii pppppp iiii",
    "matmul_expanding_int8": "iii pppppp iiii",
    "expand_int4": "i ppp iii",
    "matmul_int4": "ii ppppp iii",
    "attention_cached": "ppppp iiiii dd",
    "attention_forward": "i ppppppp iiiiii dd",
    "attention_backward": "i pppppppppp iiiiii dd",
    "norm_forward": "i pppppppp ii d i",
    "norm_backward": "i pppppppp iii",
    "group_norm": "ii ppppppp iiii d",
    "convolve": "ii pppppppp iii",
    "delta_rule_forward": "i ppppppppp iiiii",
    "delta_rule_backward": "i ppppppppp iiiii",
    "rope": "ii ppppp iiiii d",
    "activate": "ii ppp ii",
    "dropout": "i pp ii d ip",
    "lora": "ii pppppppp iiiii dd ip",
    "shift_rows": "i ppp ii",
    "odds_against_targets": "i pppp iii d",
    "cross_entropy": "i pppp ii d i",
    "sum_of_squares": "p i p",
    "muon": "i ppp ii dddd",
    "muon_each": "i p i dddd",
    "adamw": "pppp i dddddd i",
}
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
_PLAIN = {int, float, bool, type(None)}  # quicker to test for than a tensor
FP32, _CPU = torch.float32, torch.device("cpu")
_TYPE_CODES = {FP32: 0, torch.bfloat16: 1, torch.float16: 2}

Gradients = tuple[Tensor | None, ...]


class Feature(enum.IntFlag):
    AVX2 = 1
    AVX512 = 2
    AVX512_BF16 = 4
    AMX = 8


_NEEDS = {"avx512bf16": Feature.AVX512_BF16, "avx512": Feature.AVX512, "avx2": Feature.AVX2, "portable": Feature(0)}


class Unavailable(Exception):
    """A library was not built, or cannot run here."""


class Library:
    def __init__(self, name: str, handle: ctypes.CDLL) -> None:
        self.name = name
        self._functions = {op: getattr(handle, f"nt_{op}") for op in _SIGNATURES}
        for op, function in self._functions.items():
            function.argtypes = [_C_TYPES[code] for code in _SIGNATURES[op].replace(" ", "")]
        self.has_matrix_unit = bool(handle.nt_has_matrix_unit())
        # Large products reach the matrix units of Arm processors through torch's matmul; and AMX, if we cannot.
        lacks_amx = name == "avx512bf16" and Feature.AMX in cpu_features() and not self.has_matrix_unit
        self.own_matmul = name != "portable" and not lacks_amx

    def call(self, op: str, *arguments: Any) -> None:
        if self._functions[op](*[a if type(a) in _PLAIN else a.data_ptr() for a in arguments]):
            raise MemoryError(f"the {op} kernel ran out of memory")


def file_name(instruction_set: str) -> str:
    return f"libnanotrain_{instruction_set}" + {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        failures = path.with_name("failures.txt")
        raise Unavailable(f"the build failed; see {failures}" if failures.is_file() else str(error)) from error


@functools.cache
def _folder() -> Path:
    """Our own lib/, or an installed copy's: after `pip install .`, Python in the clone imports the source tree."""
    folders = [Path(__file__).with_name("lib"), *(Path(entry, "nanotrain", "ops", "cpu", "lib") for entry in sys.path)]
    built = [folder for folder in folders if folder.is_dir()]
    if not built:
        raise Unavailable("they were never built")
    built = [folder for folder in built if (folder / file_name("portable")).is_file()] or built
    is_clone = _BUILD_SCRIPT.with_name("cpp").is_file()
    sources = runpy.run_path(str(_BUILD_SCRIPT))["source_hash"]() if is_clone else None
    for folder in built:
        built_from = _open(folder / file_name("portable")).nt_source_hash
        built_from.restype = ctypes.c_uint64
        if sources in (None, built_from()):
            return folder
    raise UserError(
        f"the kernels in {built[0]} were built from other sources than {_BUILD_SCRIPT.parent}. "
        "Run `pip install .` again to rebuild them."
    )


@functools.cache
def cpu_features() -> Feature:
    return Feature(_open(_folder() / file_name("portable")).nt_cpu_features())


def runnable() -> list[str]:
    """The instruction sets that this processor has, best first."""
    return [name for name in _NEEDS if _NEEDS[name] in cpu_features()]


@functools.cache
def load(name: str) -> Library:
    if name not in runnable():
        raise Unavailable(f"this processor cannot run {name}")
    return on_torch_threads(name, _open(_folder() / file_name(name)))


def on_torch_threads(name: str, handle: ctypes.CDLL) -> Library:
    # Windows finds a library that is loaded by its bare name. Elsewhere, symbols resolve through dependencies.
    torch_cpu = _open(Path("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__))
    try:
        handle.nt_init(torch_cpu.torch_parallel_for, torch_cpu.torch_get_num_threads)
    except AttributeError as error:
        raise Unavailable(f"torch {torch.__version__} does not export its thread pool") from error
    return Library(name, handle)


@functools.cache
def selected() -> Any:
    """The Library in use, or None for the reference ops."""
    if name := os.environ.get("NANOTRAIN_KERNELS"):
        try:
            return None if name == "reference" else load(name)
        except Unavailable as error:
            cure = f"Unset it, or use {', '.join(_NEEDS)} or reference"
            raise UserError(f"NANOTRAIN_KERNELS asks for {name}, but {error}. {cure}.") from None
    try:
        *faster, portable = runnable()
        for name in faster:
            try:
                return load(name)
            except Unavailable as error:
                console.say(f"warning: the faster {name} kernels are unavailable: {error}.")
        return load(portable)
    except Unavailable as error:
        cure = "This is the slow path; run `pip install .` again to build them"
        console.say(f"warning: the native kernels are unavailable: {error}. {cure}.")
        return None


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
    selected().call(op, *arguments)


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
