"""Trackers, read back by their own libraries, and the plot that is drawn during a run."""

import json
import os
import subprocess
import sys

import pytest
from commands import metrics, refused, run, summary
from shared_data import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nanotrain
from nanotrain.run import report, trackers


def test_tensorboard_reads_every_step_once_after_steps_were_taken_again(tmp_path, pretraining):
    out = tmp_path / "out"
    arguments = [*pretraining, "--track", "tensorboard", "--out", out]
    for _ in range(3):
        run("pretrain", *arguments, "--stop-after-minutes", 1e-9)
    (out / "checkpoints/step-3/state.json").unlink()
    run("pretrain", *arguments)
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    for key in ("loss", "lr", "eval_loss"):
        expected = [(line["step"], pytest.approx(line[key])) for line in metrics(out) if line[key] is not None]
        assert [(event.step, event.value) for event in events.Scalars(key)] == expected


def test_wandb_records_the_run_offline(tmp_path, pretraining):
    folders = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")}
    environment = os.environ | folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    command = [
        sys.executable,
        "-m",
        "nanotrain",
        "pretrain",
        *pretraining,
        "--track",
        "wandb",
        "--out",
        tmp_path / "out",
    ]
    done = subprocess.run(list(map(str, command)), cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "wandb failed" not in done.stderr, done.stderr
    (stored,) = (tmp_path / "out/wandb").glob("offline-run-*/*.wandb")
    assert json.dumps(metrics(tmp_path / "out")[-1]["loss"]).encode() in stored.read_bytes()


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_trackers_failure_never_stops_a_run(tmp_path, pretraining, monkeypatch, capsys, method):
    monkeypatch.setattr(trackers._TensorBoard, method, lambda *arguments: 1 / 0)
    run("pretrain", *pretraining, "--track", "tensorboard", "--out", tmp_path / "out")
    assert capsys.readouterr().err.count("tensorboard failed") == 1 and summary(tmp_path / "out")["steps"] == 6


def test_a_missing_tracker_is_named_at_the_start(pretraining, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refused(capsys, "pretrain", *pretraining, "--track", "wandb")


@pytest.mark.usefixtures("plots")
def test_the_plot_is_drawn_during_the_run_and_a_log_file_gets_plain_lines(tmp_path, pretraining, monkeypatch, capsys):
    monkeypatch.setattr(report, "_SECONDS_BETWEEN_PLOTS", 0)
    seen, flags = [], {"model": pretraining[3], "seq_len": 32, "steps": 2, "out": tmp_path / "out"}
    nanotrain.pretrain(pretraining[1], on_step=lambda step: seen.append((tmp_path / "out/loss.png").exists()), **flags)
    assert seen == [False, True] and not set(capsys.readouterr().err) & {"\r", "\x1b"}
