"""Under --shard no rank holds the whole model as it loads or saves. Every rank imports this file: keep it light."""

import functools
import os
import re
import shutil
import sys
import types
from pathlib import Path

import pytest
from commands import summary, write_examples, write_shape
from gloo_ranks import FP32, together

from nanotrain.run.session import Session


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def record_peak_without_steps(folder):
    """A run only loads, saves, reads that step back and finishes. Its peak is counted from before it has a model."""
    train = Session.train

    def measured(*arguments):
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
        baseline = resident("VmRSS")
        train(*arguments)
        (folder / f"peak{os.environ['RANK']}").write_text(str(resident("VmHWM") - baseline))

    def save(self, task, plan, saved, used):
        if not saved.trainer.state.step:
            saved.trainer.state.step = plan.steps
            saved.save()
        saved.load_weights(plan.steps)
        return types.SimpleNamespace(verdict=list)

    Session.train, Session._loop = measured, save


def peaks_of_four(tmp_path, *arguments):
    record = functools.partial(record_peak_without_steps, tmp_path)
    printed = together(tmp_path, *arguments, *FP32, "--shard", "--steps", 1, size=4, on_each=record)
    return [int((tmp_path / f"peak{rank}").read_text()) for rank in range(4)], printed


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in /proc")
@pytest.mark.slow
def test_four_ranks_load_and_save_in_under_half_the_memory_of_weights_and_moments(tmp_path, pretraining):
    write_shape(pretraining[3], hidden_size=512, intermediate_size=1024, num_hidden_layers=20, num_attention_heads=8)
    out, rows = tmp_path / "out", write_examples(tmp_path / "rows.jsonl")
    fresh, _ = peaks_of_four(tmp_path, "pretrain", *pretraining, "--out", out)
    shutil.rmtree(out / "final")
    resumed, printed = peaks_of_four(tmp_path, "pretrain", *pretraining, "--out", out)
    flags = ["--model", out / "checkpoints/step-1", "--data", rows, "--lora", "--lora-targets", "q_proj"]
    lora, _ = peaks_of_four(tmp_path, "finetune", *flags, "--out", tmp_path / "lora")
    weight_bytes = 4 * summary(out)["parameters"]
    shutil.rmtree(out)  # nearly a gigabyte
    assert "Resuming" in printed
    assert all(1 / 5 < peak / (3 * weight_bytes) < 1 / 2 for peak in fresh + resumed), (fresh, resumed)
    assert all(1 / 5 < peak / weight_bytes < 1 / 2 for peak in lora), lora  # a frozen base has no moments
