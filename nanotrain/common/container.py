"""What a container's control groups allow this process. Neither psutil nor torch knows of that."""

import contextlib
import math
import os
import re
from pathlib import Path

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_MEMORY_FILES = (  # of version 2 and of version 1
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)
_CPU_FILES = ("cpu.max", "cpu.max"), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def _number(pattern: str, path: Path) -> int:
    number, *_ = re.findall(pattern, path.read_text("ascii"), re.MULTILINE)  # a ValueError where there is none
    return int(number)


def _folders(proc: Path, cgroups: Path) -> list[Path]:
    """A limit may be set on our own control group or on any above it."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^0::/(.+)", os.fsdecode((proc / "self/cgroup").read_bytes()), re.MULTILINE):
            return [cgroups / match[1], *(cgroups / parent for parent in Path(match[1]).parents)]
    return [cgroups]


def free_bytes(proc: Path = PROC, cgroups: Path = CGROUPS) -> list[int]:
    """Under each limit."""
    free = []
    for folder in _folders(proc, cgroups):
        for limit, used, details in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                cache = sum(_number(rf"^{kind}_file (\d+)", folder / details) for kind in ("active", "inactive"))
                free.append(_number(r"^(\d+)", folder / limit) - _number(r"^(\d+)", folder / used) + cache)
    return free


def cores(proc: Path = PROC, cgroups: Path = CGROUPS) -> list[int]:
    """That each quota of processor time keeps busy. With more threads, all would wait for those that are paused."""
    found = []
    for folder in _folders(proc, cgroups):
        for quota, period in _CPU_FILES:
            with contextlib.suppress(OSError, ValueError):
                found.append(math.ceil(_number(r"^(\d+)", folder / quota) / _number(r"(\d+)$", folder / period)))
    return found
