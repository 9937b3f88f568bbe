"""Where a step's time goes, kernel by kernel, with the work that each one did."""

import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from bench import timing
from nanotrain.model.replay import Replay
from nanotrain.ops.cpu import library, products

Totals = dict[str, Counter[str]]  # op -> calls, nanoseconds, flops and bytes


def _work(op: str, arguments: tuple[Any, ...]) -> tuple[str, int]:
    """The name in the profile and the FLOPs, from the arguments of kernels/library.cpp."""
    if op == "matmul_int8":
        return op, 2 * math.prod(arguments[-3:])
    if op.startswith("attention"):
        ends, _, wanted, tokens, _, query_heads, _, head_size, window = arguments[-11:-2]
        keys = torch.arange(tokens)
        ends = ends.minimum(keys + window) if window else ends  # as in rows without branches
        queries = keys if wanted is None else wanted
        pairs = int((torch.searchsorted(queries, ends.long()) - torch.searchsorted(queries, keys)).sum())
        return op, (8 if op.endswith("backward") else 4) * pairs * query_heads * head_size
    if op.startswith("delta_rule"):  # three products with the state, and twice as many for their gradients
        return op, (12 if op.endswith("backward") else 6) * len(arguments[1]) * math.prod(arguments[-3:])
    if op == "lora":
        x, a, b, d_a = *arguments[2:5], arguments[8]
        flops = 2 * len(x) * (a.numel() + b.numel())
        return ("lora_forward", flops) if d_a is None else ("lora_backward", 2 * flops)
    return op, 0


@contextlib.contextmanager
def recording() -> Iterator[Totals]:
    """Meanwhile nothing is replayed, so that each call is seen."""
    totals: Totals = defaultdict(Counter)
    real_call, real_each, real_matmul = library.Library.call, library.Library.call_each, products.matmul

    def timed(op: str, flops: int, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        started = time.perf_counter_ns()
        result = function(*arguments, **named)
        elapsed = time.perf_counter_ns() - started
        size = sum({x.data_ptr(): x.nbytes for x in (*arguments, result) if isinstance(x, Tensor)}.values())
        totals[op].update(calls=1, nanoseconds=elapsed, flops=flops, bytes=size)
        return result

    def call(self: library.Library, op: str, *arguments: Any) -> None:
        if op == "matmul":  # it is timed further out, where it may be torch's
            return real_call(self, op, *arguments)
        return timed(*_work(op, arguments), real_call, self, op, *arguments)

    def matmul(operands: Any, a: Tensor, b: Tensor, *rest: Any, **named: Any) -> Tensor:
        return timed("matmul", 2 * a.numel() * b.shape[1], real_matmul, operands, a, b, *rest, **named)

    def call_each(self: library.Library, op: str, *arguments: Any) -> None:
        return timed(op, 0, real_each, self, op, *arguments)

    with (
        mock.patch.multiple(library.Library, call=call, call_each=call_each),
        mock.patch.object(products, "matmul", matmul),
        mock.patch.object(Replay, "__call__", lambda self, model, stream, context: (0, stream, ())),
    ):
        yield totals


def outside_kernels(work: Callable[[], object]) -> tuple[float, float]:
    """The seconds that it spends in Python and in torch's own ops, and all its seconds."""
    inside = [0.0]

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def run(*arguments: Any) -> None:
            started = time.perf_counter()
            function(*arguments)
            inside[0] += time.perf_counter() - started

        return run

    with mock.patch.multiple(library.Library, call=timed(library.Library.call), run=timed(library.Library.run)):
        seconds = timing.seconds_of(work)
    return seconds - inside[0], seconds


def rows(totals: Totals, steps: int, outside: float, matmul_rate: float, memory_rate: float) -> list[dict[str, Any]]:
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
    return [*found, {"op": "torch and Python", "calls": 0, "ms": 1e3 * outside, "limit_ms": 0.0}]


def gpu_rows(step: Callable[[], object], steps: int = 3) -> list[dict[str, Any]]:
    """For one step, by the name of each CUDA kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(steps):
            step()
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    return [
        {"op": k.key[:90], "calls": k.count // steps, "ms": k.self_device_time_total / 1e3 / steps, "limit_ms": 0.0}
        for k in kernels
        if k.self_device_time_total
    ]
