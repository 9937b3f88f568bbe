"""A full disk, numbers that are not finite, and too little memory."""

import functools
import re
import types

import psutil
import pytest
import torch
from commands import assert_same_run, metrics, refused, run, summary, weights, write_rows, write_shape
from processes import Process
from safetensors.torch import save_file

from nanotrain.run import checkpoints
from nanotrain.train import machine


def test_a_full_disk_leaves_earlier_checkpoints_whole(tmp_path, pretraining):
    out, resource = tmp_path / "out", pytest.importorskip("resource")
    run("pretrain", *pretraining, "--out", tmp_path / "whole")
    run("pretrain", *pretraining, "--stop-after-minutes", 1e-9, "--keep", 1, "--out", out)
    room = (out / "checkpoints/step-1/model.safetensors").stat().st_size + 1000  # not enough for the moments
    before = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    process = Process(tmp_path / "log", "pretrain", *pretraining, "--keep", 1, "--out", out, before=before)
    assert process.wait() == 2 and "disk is full" in process.printed
    assert [checkpoints.verified(path).state.step for path in (out / "checkpoints").iterdir()] == [1]
    run("pretrain", *pretraining, "--out", out)
    assert_same_run(out, tmp_path / "whole")


def test_a_step_that_is_not_finite_is_skipped_and_counted(tmp_path, pretraining, capsys):
    run("pretrain", *pretraining, "--out", tmp_path / "base")
    final, out = tmp_path / "base/final", tmp_path / "out"
    tensors = weights(final)
    tensors["model.embed_tokens.weight"][3 + ord("@") - ord("!")] = torch.inf  # bytes follow three special tokens
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, final / "model.safetensors")
    rows = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in ("a cat", "a dog", "@ mat", "the hill")])
    run("finetune", "--model", final, "--data", rows, "--lora", "--batch-size", 1, "--epochs", 1, "--out", out)
    assert [line["loss"] for line in metrics(out)].count(None) == summary(out)["skipped_steps"] == 1
    assert "is skipped" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in weights(out / "final").values())


def test_a_run_that_diverges_stops_and_names_its_last_good_checkpoint(tmp_path, pretraining, capsys):
    flags = ["--lr", 1e6, "--warmup", 0, "--steps", 50, "--save-every", 1, "--out", tmp_path / "out"]
    message = refused(capsys, "pretrain", *pretraining, *flags)
    assert "5 steps in a row" in message and not (tmp_path / "out/final").exists()
    step = re.search(r"last good checkpoint is \S+(step-\d+)", message)[1]
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "out/checkpoints" / step).values())


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(tmp_path, pretraining, capsys):
    write_shape(pretraining[3], hidden_size=65536, intermediate_size=1 << 20, num_attention_heads=512)
    assert "No setting makes this model fit" in refused(capsys, "pretrain", *pretraining, "--out", tmp_path / "out")


@pytest.fixture(params=["memory.max", "job/memory.max", "memory/memory.limit_in_bytes"])
def container(request, tmp_path, monkeypatch):
    """Linux's files for a container with a limit of 1 GB."""
    limit, version_1 = tmp_path / "cgroup" / request.param, "bytes" in request.param
    files = {
        tmp_path / "proc/self/cgroup": "0::/job/task",
        limit: "1000000000",
        limit.with_name("memory.usage_in_bytes" if version_1 else "memory.current"): "300000000",
        limit.with_name("memory.stat"): "active_file 100000000\ninactive_file 200000000",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: types.SimpleNamespace(rss=0))
    inside = functools.partial(machine.free_memory, proc=tmp_path / "proc", cgroups=tmp_path / "cgroup")
    monkeypatch.setattr(machine, "free_memory", inside)


def test_a_containers_limit_counts_and_the_advice_fits(tmp_path, pretraining, container, capsys):
    write_shape(pretraining[3], hidden_size=128, intermediate_size=2048, num_hidden_layers=24)
    arguments = [*pretraining, "--seq-len", 1024, "--out", tmp_path / "out"]
    run("pretrain", *arguments, "--dry-run")
    assert "activation checkpointing" in capsys.readouterr().err
    arguments.append("--no-recompute")
    message = refused(capsys, "pretrain", *arguments)
    assert "1.0 GB is free" in message
    run("pretrain", *arguments[:-1], *re.search(r"With (.*) it would", message)[1].split(), "--dry-run")
