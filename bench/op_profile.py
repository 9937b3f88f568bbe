"""Where a step's time goes, kernel by kernel, with the work that each one did."""

import contextlib
import inspect
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor

from nanotrain import ops
from nanotrain.ops.native import kernels

Totals = dict[str, Counter[str]]  # op -> calls, nanoseconds, flops, bytes, and our own bookkeeping in nanoseconds

_KERNELS = (
    *(
        "matmul",
        "matmul_int8",
        "expand_int4",
        "adamw",
        "attention_forward",
        "attention_backward",
        "lora_forward",
        "lora_backward",
        "norm_forward",
    ),
    *("norm_backward", "rope", "activate", "dropout", "center_rows", "cross_entropy", "sum_of_squares"),
)


def _flops(op: str, given: dict[str, Any]) -> int:
    passes = 2 if op.endswith("backward") else 1
    if op.startswith("matmul"):
        return 2 * given["a"].numel() * given["out"].shape[1]
    if op.startswith("attention"):
        pairs = sum((end - start) ** 2 for start, end in itertools.pairwise(given["boundaries"].tolist())) // 2
        return passes * 4 * pairs * given["heads"].widths[0]
    if op.startswith("lora"):
        return passes * 2 * len(given["x"]) * (given["adapter"].a.numel() + given["adapter"].b.numel())
    return 0


def _timed(op: str, kernel: Callable[..., Any], totals: Totals) -> Callable[..., Any]:
    signature = inspect.signature(kernel)

    def timed(*arguments: Any, **named: Any) -> Any:
        started = time.perf_counter_ns()
        result = kernel(*arguments, **named)
        elapsed = time.perf_counter_ns() - started
        given = signature.bind(*arguments, **named).arguments
        touched = [*given.values(), *(result if isinstance(result, tuple) else [result])]
        size = sum({x.data_ptr(): x.nbytes for x in touched if isinstance(x, Tensor)}.values())
        totals[op].update(calls=1, nanoseconds=elapsed, flops=_flops(op, given), bytes=size)
        totals[op].update(bookkeeping=time.perf_counter_ns() - started - elapsed)
        return result

    return timed


@contextlib.contextmanager
def recording() -> Iterator[Totals]:
    totals: Totals = defaultdict(Counter)
    timed: dict[str, Any] = {op: _timed(op, getattr(kernels, op), totals) for op in _KERNELS}
    muon = _timed("orthogonalize", ops.orthogonalize, totals)
    with mock.patch.multiple(kernels, **timed), mock.patch.object(ops, "orthogonalize", muon):
        yield totals


def rows(totals: Totals, steps: int, seconds: float, matmul_rate: float, memory_rate: float) -> list[dict[str, Any]]:
    """For one step. An op's limit is the longer of its FLOPs at the matmul rate and its bytes at the memory rate."""
    found: list[dict[str, Any]] = [
        {
            "op": op,
            "calls": total["calls"] // steps,
            "ms": total["nanoseconds"] / 1e6 / steps,
            "limit_ms": 1e3 * max(total["flops"] / matmul_rate, total["bytes"] / memory_rate) / steps,
        }
        for op, total in sorted(totals.items(), key=lambda item: -item[1]["nanoseconds"])
    ]
    measured = sum(total["nanoseconds"] + total["bookkeeping"] for total in totals.values())
    rest = (1e3 * seconds - measured / 1e6) / steps
    return [*found, {"op": "torch and Python", "calls": 0, "ms": rest, "limit_ms": 0.0}]
