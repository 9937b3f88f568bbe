"""Counts one of gpu_budget.py's cases, in a process that has the stand-in for a card."""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from bench import own_step
from bench.gpu_budget import CASES
from bench.shapes import LR, SHAPES
from bench.stand_in import counting
from nanotrain.config import defaults
from nanotrain.config.settings import Finetune
from nanotrain.data import Example, Group, Loader
from nanotrain.data.datasets.example import Examples
from nanotrain.train.compiling import warn_uncompiled
from nanotrain.train.graphs import Graphs

_STEPS = 20


def _rows_like_dollys(max_length: int) -> Loader:
    """Random tokens after one common start. Half are under 150 tokens long, and a few reach the limit."""
    lengths = np.random.default_rng(0).lognormal(np.log(150), 0.8, 1000).clip(32, max_length).astype(int)

    def row(index: int) -> Group:
        place = np.arange(lengths[index] + 1)
        tokens = np.random.default_rng(index).integers(256, size=len(place)) * (place >= 24)
        return Group.of(Example(tokens, place > place.mean()))

    return Loader([Examples("rows", len(lengths), int(lengths.sum()), row)], [1], [], seed=0)


def count(name: str, scratch: Path) -> dict[str, Any]:
    case, shape = CASES[name], SHAPES[CASES[name].shape]
    if case.rows:
        shape = dataclasses.replace(shape, windows=2 * defaults.BATCH_SIZE, length=defaults.SEQ_LEN)
        loader = _rows_like_dollys(shape.length)
    else:
        loader = own_step.random_windows(shape, scratch)
    flags = {"lora": bool(shape.lora_targets), "state_precision": shape.state_precision, **(case.flags or {})}
    settings = Finetune(device="cuda", batch_size=shape.windows, steps=10**6, **flags)
    trainer, estimate = own_step.trainer_for(shape, settings, loader)
    steps = own_step.launches(trainer, loader, settings, LR)
    peaks, forget = [0], Graphs.forget_peak

    def noting_the_peak(graphs: Graphs) -> None:
        peaks.append(torch.cuda.max_memory_reserved())
        forget(graphs)

    with mock.patch.object(Graphs, "forget_peak", noting_the_peak):
        next(steps)  # it checks itself, and compiles
    assert trainer.path == "CUDA graphs" and len(peaks) == 2, "the self-check did not pass"
    trainer.release_graphs()
    with counting.bytes_moved() as moved:
        next(steps)  # the last whose Python runs, where graphs are recorded
    for _ in range(_STEPS if case.rows else 1):
        before = counting.driver_counts()
        next(steps)
    counts = counting.driver_counts()
    counts.subtract(before)
    assert not warn_uncompiled.cache_info().currsize, "compiling failed"
    norm_bytes = moved.pop("_foreach_norm")
    return {
        "peak_gb": torch.cuda.max_memory_reserved() / 1e9,
        "check_gb": peaks[1] / 1e9,
        "allocated_gb": torch.cuda.max_memory_allocated() / 1e9,
        "estimate_gb": estimate.peak(trainer.pass_tokens) / 1e9,
        **counts,
        "pointwise_gb": moved.total() / 1e9,
        "norm_gb": norm_bytes / 1e9,
        "gb_by_kernel": {kernel: size / 1e9 for kernel, size in moved.most_common() if size > 1e7},
    }


if __name__ == "__main__":
    counting.switch_on()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(count(sys.argv[1], Path(folder))))
