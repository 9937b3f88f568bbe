"""How much memory there is, on the machine or in its container."""

import contextlib
import gc
import re
from pathlib import Path

import torch

from nanotrain.common import ranks

_CONTAINER_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def _number(pattern: str, path: Path) -> int:
    number, *_ = re.findall(pattern, path.read_text(), re.MULTILINE)  # a ValueError where there is none
    return int(number)


def _container_folders(proc: Path, cgroups: Path) -> list[Path]:
    """A limit may be set on our own control group or on any above it."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^0::/(.+)", (proc / "self/cgroup").read_text(), re.MULTILINE):
            return [cgroups / match[1], *(cgroups / parent for parent in Path(match[1]).parents)]
    return [cgroups]


def available(device: torch.device, proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The most that this process can come to hold, or None where that cannot be told."""
    if device.type == "cuda":
        gc.collect()  # an earlier run in this process may still hold memory
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    try:
        ours = 1024 * _number(r"^VmRSS:\s*(\d+)", proc / "self/status")
        free = [1024 * sum(_number(rf"^{name}:\s*(\d+)", proc / "meminfo") for name in ("MemAvailable", "SwapFree"))]
    except (OSError, ValueError):
        return None
    for folder in _container_folders(proc, cgroups):
        for limit, used, details in _CONTAINER_FILES:
            with contextlib.suppress(OSError, ValueError):
                cache = sum(_number(rf"^{kind}_file (\d+)", folder / details) for kind in ("active", "inactive"))
                free.append(_number(r"^(\d+)", folder / limit) - _number(r"^(\d+)", folder / used) + cache)
    return (ours + min(free)) // (ranks.local_size() if device.type == "cpu" else 1)
