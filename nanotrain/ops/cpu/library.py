"""Loads the best kernel library that this processor runs, and calls it.

The C side trusts its arguments, so each op checks them before its call.
"""

import contextlib
import contextvars
import ctypes
import enum
import functools
import math
import os
import runpy
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from nanotrain.common import UserError, console

_BUILD_SCRIPT = Path(__file__).resolve().parents[3] / "kernels" / "build.py"  # an installed copy has none
CALL_WIDTH = 23  # an op's number and its arguments, as in kernels/calls.h
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "d": ctypes.c_double}
_PLAIN = {int, float, bool, type(None)}  # quicker to test for than a tensor
FP32, _CPU = torch.float32, torch.device("cpu")
_TYPE_CODES = {FP32: 0, torch.bfloat16: 1, torch.float16: 2}
_trace = contextvars.ContextVar[Any]("trace", default=None)

Gradients = tuple[Tensor | None, ...]


class Feature(enum.IntFlag):
    AVX2 = 1
    AVX512 = 2
    AVX512_BF16 = 4
    AMX = 8
    AVX_VNNI = 16
    AVX512_VNNI = 32
    DOT_PRODUCT = 64
    I8MM = 128


_NEEDS = {"avx512bf16": Feature.AVX512_BF16, "avx512": Feature.AVX512, "avx2": Feature.AVX2, "portable": Feature(0)}


class Unavailable(Exception):
    """A library was not built, or cannot run here."""


class Library:
    def __init__(self, name: str, handle: ctypes.CDLL) -> None:
        self.name = name
        self.ops: dict[str, tuple[int, str]] = {}  # each one's number and signature
        for function in (handle.nt_op_name, handle.nt_op_signature):
            function.argtypes, function.restype = [ctypes.c_int64], ctypes.c_char_p
        while op := handle.nt_op_name(number := len(self.ops)):
            self.ops[op.decode()] = number, handle.nt_op_signature(number).decode()
        self._functions = {op: getattr(handle, f"nt_{op}") for op in self.ops}
        for op, function in self._functions.items():
            function.argtypes = [_C_TYPES[code] for code in self.ops[op][1]]
        self._runners = handle.nt_run, handle.nt_run_apart
        for function in self._runners:
            function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_int64], ctypes.c_int64
        self.has_matrix_unit = bool(handle.nt_has_matrix_unit())
        # Large products reach the matrix units of Arm processors through torch's matmul; and AMX, if we cannot.
        lacks_amx = name == "avx512bf16" and Feature.AMX in cpu_features() and not self.has_matrix_unit
        self.own_matmul = name != "portable" and not lacks_amx
        self.has_integer_products = name != "portable" or Feature.DOT_PRODUCT in cpu_features()

    def call(self, op: str, *arguments: Any) -> None:
        if self._functions[op](*[a if type(a) in _PLAIN else a.data_ptr() for a in arguments]):
            raise MemoryError(f"the {op} kernel ran out of memory")

    def run(self, calls: np.ndarray, apart: bool = False) -> None:
        """(calls, CALL_WIDTH) int64: in order or, if `apart`, each by one thread."""
        while len(calls):
            if (done := self._runners[apart](calls.ctypes.data, len(calls))) < 0:
                raise MemoryError("a kernel ran out of memory")
            calls = calls[done:]

    def call_each(self, op: str, count: int, apart: bool, *arguments: Any) -> None:
        """A list has a value for each call, and a tensor a row."""
        calls = np.zeros((CALL_WIDTH, count), np.int64)
        calls[0], signature = self.ops[op]
        for column, code, a in zip(calls[1:], signature, arguments, strict=False):
            if isinstance(a, Tensor):
                column[:] = a.data_ptr() + a.stride(0) * a.itemsize * np.arange(count)
            elif isinstance(a, list):
                column[:] = list(map(Tensor.data_ptr, a)) if code == "p" else a
            else:
                column[:] = packed(code, a)
        self.run(calls.T.copy(), apart)


def packed(code: str, value: Any) -> int:
    """The 64 bits of an argument that is no tensor."""
    return int(struct.unpack("q", struct.pack("d", value))[0] if code == "d" else value or 0)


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


@contextlib.contextmanager
def traced_by(trace: Any) -> Iterator[None]:
    """Meanwhile, it gets the calls of `empty` and `call`."""
    token = _trace.set(trace)
    try:
        yield
    finally:
        _trace.reset(token)


def empty(*shape: int, dtype: torch.dtype = FP32) -> Tensor:
    """Everything that a kernel writes is allocated here, so tests can put guard bytes around it.

    Large buffers come from plain malloc, through numpy. torch's aligned allocation leaves slivers between blocks
    that keep glibc from joining them again, so memory would grow on rows of varied length.
    """
    if trace := _trace.get():
        return trace.empty(*shape, dtype=dtype)
    count = math.prod(shape)
    if (size := count * dtype.itemsize) < 65536 or torch.is_inference_mode_enabled():  # which keeps nothing for long
        return torch.empty(*shape, dtype=dtype, device=_CPU)
    # The room for aligning grows a little faster than the size, so that a freed block can hold two of half its size.
    memory = np.empty(int(size**1.0003), np.uint8)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=-memory.ctypes.data % 64).resize_(shape)


def call(op: str, *arguments: Any) -> None:
    (_trace.get() or selected()).call(op, *arguments)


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
