"""Chooses the device and the precision, and describes the machine."""

import contextlib
import ctypes
import os
import platform
import re
from typing import Any

import torch

from nanotrain.common import UserError, container, ranks
from nanotrain.ops.cpu import library

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}  # around FP8
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and every step would then pay for fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # the holes that loading left, most of which no step will fill
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def choose_device(name: str, threads: int | None = None) -> torch.device:
    if not threads and "OMP_NUM_THREADS" not in os.environ:
        threads = min((cores for cores in container.cores() if cores < torch.get_num_threads()), default=None)
    if threads:
        torch.set_num_threads(threads)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise UserError(f"--device is {name}. Use auto, cpu, cuda, cuda:N or mps.")
    if name.startswith("cuda:") and ranks.local_size() > 1:
        raise UserError(f"--device {name} would put {ranks.local_size()} processes on one GPU. Use --device cuda.")
    if name == "cuda" and ranks.is_distributed():
        name = f"cuda:{ranks.local_rank()}"
    device = torch.device(name)
    if device.type == "cpu":
        library.selected()  # it warns of the slow path
        return device
    exists = torch.backends.mps.is_available() if name == "mps" else (device.index or 0) < torch.cuda.device_count()
    if not exists:
        raise UserError(f"torch {torch.__version__} finds no device {name}. Use --device cpu, or check the driver.")
    if device.type == "mps":
        return device
    torch.cuda.set_device(device.index or 0)
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cuda.enable_cudnn_sdp(False)  # torch prefers it on an H100, but the tests cover flash attention
    return torch.device("cuda", device.index or 0)


def compiles(device: torch.device) -> bool:
    """On a CPU, the kernels are faster than what torch.compile writes."""
    return device.type == "cuda" and "1" not in map(os.environ.get, ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"))


def is_out_of_memory(error: Exception) -> bool:
    """Of a GPU. Apple's has no class of error for that."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def _has_bf16(device: torch.device) -> bool:
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    with contextlib.suppress(library.Unavailable, UserError):  # the reference ops have whatever the processor has
        return (library.selected().name if library.selected() else library.runnable()[0]) == "avx512bf16"
    return False


def choose_precision(name: str, device: torch.device, overflows_fp16: bool = False) -> str:
    best = "bf16" if _has_bf16(device) else "fp16" if device.type == "cuda" and not overflows_fp16 else "fp32"
    if name == "fp16" and device.type == "cpu":
        raise UserError("--precision fp16 is for GPUs. On a CPU, use auto, bf16 or fp32.")
    if name in ("bf16", "fp8") and device.type == "cuda":
        needed = (8, 9) if name == "fp8" else (8, 0)
        found = torch.cuda.get_device_capability(device)
        if found < needed:
            raise UserError(
                f"--precision {name} needs compute capability {needed[0]}.{needed[1]} or more, and this "
                f"{torch.cuda.get_device_name(device)} has {found[0]}.{found[1]}. Use --precision {best} in a new run."
            )
    if name == "fp8" and device.type == "mps":
        raise UserError("Apple's GPU has no FP8. Use --precision auto.")
    return best if name == "auto" else name


def kernels_name(device: torch.device) -> str:
    if device.type == "cpu" and library.selected():
        return library.selected().name
    return "cuda" if device.type == "cuda" else "reference"


def processor() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def describe(device: torch.device) -> dict[str, Any]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor()
    return {"device": str(device), "name": name, "threads": torch.get_num_threads(), "cores": os.cpu_count()}
