"""Runs torch's real CUDA host code, Inductor and Triton without a card. It needs Linux, gcc and a CUDA 13 torch.

No value means anything there, and nothing can be timed. Errors, launches, waits and memory are the real ones.
"""

import hashlib
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

CARDS = {"t4": (75, 15.6), "a100": (80, 85), "rtx4090": (89, 25.2), "h100": (90, 85)}  # compute capability, and GB
_SOURCE = Path(__file__).with_name("driver.c")
_BUILD = Path(__file__).resolve().parents[2] / "build"
_HEADERS = ("cuda.h", "cuda_runtime_api.h", "cublas_api.h", "cublasLt.h")
_UNDECLARED = ("__cudaLaunchKernel", "__cudaGetKernel", "__cudaPushCallConfiguration", "__cudaPopCallConfiguration")


def _in_package(package: str, path: str) -> Path:
    try:
        return Path(str(importlib.metadata.distribution(package).locate_file(path)))
    except importlib.metadata.PackageNotFoundError:
        sys.exit(f"error: {package} is not installed. The stand-in needs a CUDA 13 build of torch, on Linux.")


def _stubs(headers: Path) -> str:
    """A weak definition of every function, for driver.c to override."""
    text = "".join((headers / name).read_text() for name in _HEADERS)
    names = {*re.findall(r"\b(?:cu|cuda|cublas|cublasLt)[A-Z]\w+(?=\s*\()|\bcu[A-Z]\w+_v\d\b", text), *_UNDECLARED}
    lines = ["int stand_in_launch(void), stand_in_wait(void);"]
    for name in sorted(names - {"cudaGetErrorString", "cudaGetErrorName"}):
        launches = re.search(r"LaunchKernel|MemsetAsync|[gG]em[mv]|LtMatmul$", name)
        result = "stand_in_launch()" if launches else "stand_in_wait()" if name.endswith("Synchronize") else "0"
        lines.append(f"__attribute__((weak)) int {name}() {{ return {result}; }}")
    return "\n".join(lines)


def environment(card: str) -> dict[str, str]:
    """For a new process. What is compiled is kept in a folder of its own, because none of it was tuned on a card."""
    headers = _in_package("nvidia-cuda-runtime", "nvidia/cu13/include")
    compiler_headers = _in_package("triton", "triton/backends/nvidia/include")
    name = hashlib.sha256(_SOURCE.read_bytes() + Path(__file__).read_bytes() + bytes(headers)).hexdigest()[:12]
    folder, (capability, gigabytes) = _BUILD / f"stand-in-{name}", CARDS[card]
    library = folder / "libcuda.so.1"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (stubs := folder / "stubs.c").write_text(_stubs(headers))
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{headers}", f"-I{compiler_headers}"]
        subprocess.run(["gcc", *flags, str(_SOURCE), str(stubs), "-o", str(library)], check=True)
        (folder / "libcuda.so").symlink_to(library)
    return {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_DIR": str(folder / card / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / card / "inductor"),
        "STAND_IN_CAPABILITY": str(capability),
        "STAND_IN_GB": str(gigabytes),
    }
