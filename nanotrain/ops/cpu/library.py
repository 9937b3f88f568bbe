"""Finds the kernel libraries, and loads the best one that this processor runs."""

import ctypes
import enum
import functools
import os
import runpy
import sys
from pathlib import Path
from typing import Any

import torch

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
    is_clone = _BUILD_SCRIPT.with_name("library.cpp").is_file()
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
