"""Compiles this folder into one shared library for each instruction set.

setup.py runs this file by its path, so it imports only the standard library. In a clone, `python kernels/build.py`
rebuilds in place.
"""

import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).resolve().parent
LIBRARIES = Path("nanotrain", "ops", "cpu", "lib")
FAILURES = "failures.txt"
ZIG = "ziglang>=0.17,<0.18"  # Clang, with the C and C++ libraries of every system

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
INSTRUCTION_SETS = {
    "avx512bf16": [*_AVX512, "-mavx512bf16"],
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": [],
}
# No fast-math: sums keep their order and NaN stays NaN. Contraction only fuses multiply and add.
_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fvisibility=hidden"]
# GCC 12 takes a loop's address without a base for a null pointer, finds the function pure, and drops its calls.
_GCC_FLAGS = ["-fno-ipa-pure-const", "-fno-ipa-modref"]
_PROBE = """#include <vector>
typedef float Vec __attribute__((vector_size(16)));
inline thread_local std::vector<Vec> probe(1);
Vec first() { return probe.at(0) > 0 ? probe[0] : -probe[0]; }
"""


class Target(NamedTuple):
    system: str  # as sys.platform
    is_x86: bool
    triple: str = "native"  # zig's name for it

    @property
    def instruction_sets(self) -> list[str]:
        return list(INSTRUCTION_SETS) if self.is_x86 else ["portable"]

    def library_name(self, instruction_set: str) -> str:
        return f"libnanotrain_{instruction_set}" + {"win32": ".dll", "darwin": ".dylib"}.get(self.system, ".so")


HERE = Target(sys.platform, platform.machine().lower() in ("x86_64", "amd64"))
WHEELS = {  # by their platform tags
    "manylinux_2_28_x86_64": Target("linux", True, "x86_64-linux-gnu.2.28"),
    "manylinux_2_28_aarch64": Target("linux", False, "aarch64-linux-gnu.2.28"),
    "macosx_13_0_arm64": Target("darwin", False, "aarch64-macos.13.0"),
    "win_amd64": Target("win32", True, "x86_64-windows-gnu"),
}


def source_hash() -> int:
    """The libraries carry it, so that stale ones are refused."""
    files = [path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cpp")]
    files.sort(key=lambda path: path.parts)  # the same order on every system
    return int.from_bytes(hashlib.sha256(b"".join(path.read_bytes() for path in files)).digest()[:8])


def _words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""), posix=sys.platform != "win32")  # which keeps backslashes


def _run(command: list[str]) -> str:
    """Returns what went wrong, if anything."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"cannot run the C++ compiler '{command[0]}': {error.strerror}\n"
    return f"{shlex.join(command)}\n{result.stderr}\n" if result.returncode else ""


@functools.cache
def system_compiler() -> list[str] | None:
    """CXX or c++, if it can build such a library. On Windows, MSVC lacks vector types and GCC misaligns them."""
    if not (command := _words("CXX") or (None if sys.platform == "win32" else ["c++"])):
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cpp").write_text(_PROBE, encoding="ascii")
        probe = [*_FLAGS, "-fPIC", "-shared", f"{folder}/probe.cpp", "-o", f"{folder}/probe"]
        problem = _run([*command, *probe])
        command = command + [flag for flag in _GCC_FLAGS if not _run([*command, flag, *probe])]
    if problem:
        print(f"The system's compiler is not usable, so zig's is taken: {problem}", file=sys.stderr)
    return None if problem else command


def needs_zig(target: Target) -> bool:
    return target != HERE or not system_compiler()


def compiler(target: Target) -> list[str]:
    if target == HERE and (found := system_compiler()):
        return found
    package = importlib.util.find_spec("ziglang")
    zig = str(Path(package.origin).with_name("zig")) if package and package.origin else "zig"
    return [zig, "c++", "-target", target.triple, "-mcpu=baseline", "-s"]  # else it assumes this very processor


def build(instruction_set: str, library: Path, target: Target = HERE, more_flags: Sequence[str] = ()) -> str:
    """Returns what went wrong, if anything. It links apart, or zig would build its C++ library for each set again."""
    command = [*compiler(target), *_FLAGS, "-fPIC", *_words("CXXFLAGS"), *more_flags]
    source = [*INSTRUCTION_SETS[instruction_set], f"-DNT_SOURCE_HASH={source_hash()}ull", str(SOURCES / "library.cpp")]
    with tempfile.TemporaryDirectory() as folder:
        compiled = str(Path(folder, "library.o"))
        problem = _run([*command, *source, "-c", "-o", compiled])
        return problem or _run([*command, compiled, "-shared", "-o", str(library)])


def build_all(folder: Path, target: Target = HERE) -> bool:
    """Builds what it can. A failure is kept beside the libraries, for runs to report."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    names = [name for name in target.instruction_sets if name not in _words("NANOTRAIN_SKIP_KERNELS")]
    with ThreadPoolExecutor() as pool:
        builds = [pool.submit(build, name, folder / target.library_name(name), target) for name in names]
    failures = "".join(each.result() for each in builds)
    for import_library in folder.glob("*.lib"):
        import_library.unlink()
    if failures:
        (folder / FAILURES).write_text(failures, encoding="utf-8")
        print(failures, file=sys.stderr)
    return not failures


if __name__ == "__main__":
    sys.exit(0 if build_all(SOURCES.parent / LIBRARIES) else 1)
