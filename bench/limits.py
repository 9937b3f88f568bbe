"""What the hardware can do at best, measured in the same run as the step."""

import time
from collections.abc import Callable

import torch

from nanotrain.ops.cpu import library, products


def _best_seconds(work: Callable[[], object], device: torch.device, budget: float = 0.7) -> float:
    best, end = float("inf"), time.perf_counter() + budget
    while (started := time.perf_counter()) < end:
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        best = min(best, time.perf_counter() - started)
    return best


def matmul_rate(dtype: torch.dtype, device: torch.device) -> float:
    """FLOP/s on large square operands, by torch's matmul or ours, whichever is faster."""
    size = 1536 if device.type == "cpu" else 8192
    a, b, out = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(3))
    seconds = [_best_seconds(lambda: torch.mm(a, b.T, out=out), device)]
    if device.type == "cpu" and library.selected():
        seconds.append(_best_seconds(lambda: products.matmul(dtype, a, b.T, out), device))
    return 2 * size**3 / min(seconds)


def memory_rate() -> float:
    """Bytes read and written in a second, by an addition that is too large for the caches."""
    a, b = torch.ones(32 << 20), torch.ones(32 << 20)
    return 3 * a.nbytes / _best_seconds(lambda: a.add_(b), torch.device("cpu"))
