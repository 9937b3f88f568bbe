"""Where and how a run computes, and how much memory there is, on the machine or in its container."""

import contextlib
import gc
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from nanotrain.common import container, ranks
from nanotrain.model import Decoder
from nanotrain.model.fp8 import TransformerEngine
from nanotrain.ops import hardware
from nanotrain.train import distributed


@dataclass(frozen=True, kw_only=True)
class StepShape:
    """What one process can be given in a step."""

    examples: int  # groups
    max_length: int  # of a row
    uniform: bool  # whether every row has that length


@dataclass(frozen=True, kw_only=True)
class Machine:
    device: torch.device
    processes: distributed.ProcessGroup = field(default_factory=distributed.ProcessGroup)
    precision: str = "fp32"  # "fp8" is by torch._scaled_mm, unless `te` is given
    te: TransformerEngine | None = None
    shards: bool = False
    compiles: bool = False
    uses_graphs: bool = True  # where it compiles
    checks_itself: bool = True  # on a GPU
    keeps_fp8_casts: bool = False  # of the weights, from pass to pass

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.precision]


def why_no_sharing(model: Decoder, machine: Machine, max_length: int) -> str | None:
    """Why each row must be computed whole."""
    for mixer in (block.mixer for block in model.blocks):
        if mixer.restart_length and mixer.restart_length < max_length:
            return f"this model gives all tokens other positions in rows longer than {mixer.restart_length:,}"
        if not mixer.branches_on_gpu and (machine.device.type != "cpu" or machine.compiles):
            return "on a GPU, this model's recurrent layers take whole rows only"
    return None


def _free_on_the_machine() -> int:
    memory = psutil.virtual_memory()
    if sys.platform == "darwin":  # it compresses and swaps other programs as needed, and counts little as available
        return int(memory.total - memory.wired - psutil.Process().memory_info().rss)
    # Swap is unknown in some containers, and on a Windows whose performance counters are off.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(OSError, RuntimeError):
        return int(memory.available + psutil.swap_memory().free)
    return int(memory.available)


def free_memory(device: torch.device, proc: Path = container.PROC, cgroups: Path = container.CGROUPS) -> int:
    """The most that this process can come to hold."""
    if device.type == "cuda":
        gc.collect()  # an earlier run in this process may still hold memory
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    ours, free = int(psutil.Process().memory_info().rss), [_free_on_the_machine(), *container.free_bytes(proc, cgroups)]
    return (ours + min(free)) // (ranks.local_size() if device.type == "cpu" else 1)
