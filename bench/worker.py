"""Times one contestant in a process of its own, so that its memory and its allocator are its own."""

import dataclasses
import json
import math
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench import contestants, limits, op_profile
from bench.shapes import SHAPES
from nanotrain.errors import UserError
from nanotrain.settings import Computing
from nanotrain.train import hardware, memory

_WARM_UP_STEPS = 2
_LEAST_STEPS = 3


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def _step_seconds(step: contestants.Step, steps: int | None, seconds: float) -> list[float]:
    times: list[float] = []
    while len(times) < (steps or _LEAST_STEPS) or (not steps and sum(times) < seconds):
        started = time.perf_counter()
        loss = step()
        times.append(time.perf_counter() - started)
        if not math.isfinite(loss):
            raise ArithmeticError("the loss is not finite, so this step's time says nothing")
    return times


def measure(task: dict[str, Any]) -> dict[str, Any]:
    settings = Computing(device=task["device"], threads=task["threads"], precision=task["precision"])
    device = hardware.choose_device(settings)
    precision, shape = hardware.choose_precision(settings, device), SHAPES[task["shape"]]
    length = task["seq_len"] or shape.length
    spec = shape.spec.changed(max_position_embeddings=max(length, shape.spec.config.max_positions))
    shape = dataclasses.replace(shape, spec=spec, windows=task["batch_size"] or shape.windows, length=length)
    with tempfile.TemporaryDirectory() as scratch:
        if task["peer"]:
            step = contestants.with_transformers(shape, precision, device, **task["peer"])
        else:
            step = contestants.ours(shape, precision, device, task["pass_tokens"], Path(scratch))
        step()
        result: dict[str, Any] = {"first_step_s": time.time() - task["started"], "step_tokens": shape.tokens}
        _step_seconds(step, _WARM_UP_STEPS - 1, 0)
        result |= {"seconds": _step_seconds(step, task["steps"], task["seconds"]), "peak_mb": _peak_mb()}
        if task["peer"]:
            return result
        dtype = hardware.DTYPES[precision]
        footprint = memory.footprint_of(shape.on_meta(), dtype, recompute=False)
        result |= {
            "estimated_mb": footprint.peak(task["pass_tokens"] or footprint.usual_pass(length, shape.tokens)) / 1e6,
            "matmul_rate": limits.matmul_rate(dtype, device),
            "flops_per_token": shape.flops_per_token(),
            "batch": [shape.windows, length],
            "precision": precision,
            "backend": hardware.kernels_name(device),
            "hardware": hardware.describe(device),
        }
        if task["profile"]:
            with op_profile.recording() as totals:
                times = _step_seconds(step, None, task["seconds"] / 2)
            result["profile"] = op_profile.rows(
                totals, len(times), sum(times), result["matmul_rate"], limits.memory_rate()
            )
    return result


if __name__ == "__main__":
    try:
        print(json.dumps(measure(json.loads(sys.argv[1]))))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
