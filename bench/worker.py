"""Times one contestant in a process of its own, so that its memory and its allocator are its own."""

import dataclasses
import math
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench import limits, op_profile, own_step, peers, timing
from bench.shapes import LR, SHAPES, Shape
from nanotrain.config.settings import Finetune
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.ops import hardware

_WARM_UP_STEPS = {"cpu": 2, "cuda": 5}


def _peak_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 1e6
    return timing.peak_mb(resource.getrusage(resource.RUSAGE_SELF))


def _timed(step: own_step.Step, device: torch.device) -> float:
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        loss = step()
        end.record()
        end.synchronize()
        seconds = start.elapsed_time(end) / 1e3
    else:
        started = time.perf_counter()
        loss, seconds = step(), time.perf_counter() - started
    if not math.isfinite(loss):
        raise ArithmeticError("the loss is not finite, so this step's time says nothing")
    return seconds


def _profile(step: own_step.Step, device: torch.device, seconds: float, matmul_rate: float) -> list[dict[str, Any]]:
    if device.type == "cuda":
        return op_profile.gpu_rows(step)
    times: list[float] = []
    with op_profile.recording() as totals:
        while len(times) < 3 or sum(times) < seconds:
            times.append(_timed(step, device))
    outside = statistics.median(op_profile.outside_kernels(step)[0] for _ in range(3))
    return op_profile.rows(totals, len(times), outside, matmul_rate, limits.memory_rate())


def _shape(task: dict[str, Any]) -> Shape:
    shape = SHAPES[task["shape"]]
    spec = Pretrained(task["weights"]).spec if task["weights"] else shape.spec
    length, layers = task["seq_len"] or shape.length, task["layers"] or len(spec.config.layers)
    spec = spec.changed(max_position_embeddings=max(length, spec.config.max_positions), num_hidden_layers=layers)
    return dataclasses.replace(shape, spec=spec, windows=task["batch_size"] or shape.windows, length=length)


def _settings(task: dict[str, Any], shape: Shape) -> Finetune:
    names = ("device", "threads", "precision", "fp8_backend", "base_precision", "optimizer", "compile", "pass_tokens")
    given: dict[str, Any] = {name: task[name] for name in names} | {
        "state_precision": task["state_precision"] or shape.state_precision
    }
    settings = Finetune(**given, lora=bool(shape.lora_targets), batch_size=shape.windows, steps=10**6, lr=LR, warmup=0)
    dataclasses.replace(settings, fp8_backend=None).check()  # here, Transformer Engine also runs in bf16
    return settings


def answers(task: dict[str, Any]) -> Iterator[Any]:
    """What is known after the warm-up, the seconds of each step that standard input asks for, and the rest."""
    shape = _shape(task)
    settings = _settings(task, shape)
    device = hardware.choose_device(settings.device, settings.threads)
    precision = hardware.choose_precision(settings.precision, device)
    with tempfile.TemporaryDirectory() as scratch:
        if task["peer"]:
            step = peers.step_of(shape, precision, device, **task["peer"])
        else:
            step, estimate, pass_tokens = own_step.ours(shape, settings, task["weights"], Path(scratch))
        step()
        facts = {"first_step_s": time.time() - task["started"], "step_tokens": shape.tokens, "precision": precision}
        for _ in range(_WARM_UP_STEPS.get(device.type, 2) - 1):
            _timed(step, device)
        yield facts | {"on_cpu": device.type == "cpu"}
        while (request := sys.stdin.readline()) == "step\n":
            yield _timed(step, device)
        if not request:  # the benchmark is gone
            return
        result: dict[str, Any] = {"peak_mb": _peak_mb(device)}
        if not task["peer"]:
            result |= {
                "estimated_mb": estimate.peak(pass_tokens) / 1e6,
                "matmul_rate": limits.matmul_rate(hardware.DTYPES[precision], device),
                "flops_per_token": shape.flops_per_token(),
                "batch": [shape.windows, shape.length],
                "backend": hardware.kernels_name(device),
                "hardware": hardware.describe(device),
            }
            if task["profile"]:
                result["profile"] = _profile(step, device, task["seconds"] / 2, result["matmul_rate"])
        yield result


if __name__ == "__main__":
    timing.serve(answers)
