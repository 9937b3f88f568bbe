"""Compiles this folder into one shared library for each instruction set.

setup.py runs this file by its path, so it imports only the standard library. In a clone, `python kernels/build.py`
rebuilds in place.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
LIBRARIES = Path("nanotrain", "ops", "cpu", "lib")
FAILURES = "failures.txt"

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
INSTRUCTION_SETS = {
    "avx512bf16": [*_AVX512, "-mavx512bf16", "-mavx512vnni"],
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": [],
}
# No fast-math: sums keep their order and NaN stays NaN. Contraction only fuses multiply and add.
_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fvisibility=hidden"]


def source_hash() -> int:
    """The libraries carry it, so that stale ones are refused."""
    files = [path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cpp")]
    files.sort(key=lambda path: path.parts)  # the same order on every system
    return int.from_bytes(hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()[:8])


def compile_command(instruction_set: str, compiler: Sequence[str] = ()) -> list[str]:
    """The compiler and its flags, without inputs or output."""
    compiler = compiler or shlex.split(os.environ.get("CXX") or "c++")
    extra = shlex.split(os.environ.get("CXXFLAGS", ""))
    return [*compiler, *_FLAGS, *INSTRUCTION_SETS[instruction_set], f"-DNT_SOURCE_HASH={source_hash()}ull", *extra]


def _build(instruction_set: str, folder: Path) -> str:
    """Returns what went wrong, if anything."""
    command = compile_command(instruction_set)
    library = folder / f"libnanotrain_{instruction_set}.so"
    command += ["-fPIC", "-shared", str(SOURCES / "library.cpp"), "-o", str(library)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"{instruction_set}: cannot run the C++ compiler '{command[0]}': {error.strerror}\n"
    return f"{instruction_set}: {shlex.join(command)}\n{result.stderr}\n" if result.returncode else ""


def build_all(folder: Path) -> bool:
    """Builds what it can. A failure is kept beside the libraries, for runs to report, and fails no install."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    names = INSTRUCTION_SETS if platform.machine().lower() in ("x86_64", "amd64") else ["portable"]
    with ThreadPoolExecutor() as pool:
        failures = "".join(pool.map(lambda name: _build(name, folder), names))
    if failures:
        (folder / FAILURES).write_text(failures, encoding="utf-8")
        print(failures, file=sys.stderr)
    return not failures


if __name__ == "__main__":
    sys.exit(0 if build_all(SOURCES.parent / LIBRARIES) else 1)
