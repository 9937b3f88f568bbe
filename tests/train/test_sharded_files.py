"""Under --shard no rank holds the whole model as it loads or saves, and the files are those of one process."""

import functools
import os
import re
import resource
import shutil
import signal
import sys
from pathlib import Path

import peft
import pytest
import torch
from commands import assert_same_run, run, summary, weights, write_examples, write_shape
from gloo_ranks import FP32, assert_matches, started, together
from tiny import load_theirs

from nanotrain.run import checkpoints
from nanotrain.run.checkpoints import Checkpoints
from nanotrain.run.session import Session
from nanotrain.train import distributed
from nanotrain.train.step import Trainer

ONE_STEP = ["--stop-after-minutes", 1e-9]


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def record_peak_without_steps(folder):
    """A run only loads, saves, reads that step back and finishes. Its peak is counted from before it has a model."""
    if os.environ["RANK"] == "0":
        import matplotlib.figure  # noqa: F401 (for loss.png, and part of the baseline)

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

    Session.train, Session._run_loop = measured, save


def peaks_of_four(tmp_path, *arguments):
    record = functools.partial(record_peak_without_steps, tmp_path)
    printed = together(tmp_path, *arguments, *FP32, "--shard", "--steps", 1, size=4, on_each=record)
    return [int((tmp_path / f"peak{rank}").read_text()) for rank in range(4)], printed


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak in /proc")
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


@pytest.mark.parametrize("state", ["fp32", "bf16"])
def test_the_first_weights_are_those_of_one_process(tmp_path, pretraining, state):
    write_shape(pretraining[3], model_type="gpt_neox")
    flags = ["--steps", 1, "--lr", 1e-300, "--state-precision", state, "--threads", 1]  # a rate that rounds to 0
    run("pretrain", *pretraining, *flags, "--out", tmp_path / "one")
    together(tmp_path, "pretrain", *pretraining, *flags, "--shard", "--out", tmp_path / "three", size=3)
    torch.testing.assert_close(weights(tmp_path / "three/final"), weights(tmp_path / "one/final"), atol=0, rtol=0)


def test_four_ranks_resume_a_full_finetune_exactly_and_three_go_on_from_it(tmp_path, pretraining):
    """GPT-NeoX's files interleave q, k and v, so a rank's rows lie in several places."""
    write_shape(pretraining[3], model_type="gpt_neox")
    run("pretrain", *pretraining, "--out", tmp_path / "base")
    rows = write_examples(tmp_path / "rows.jsonl")
    job = ["finetune", "--model", tmp_path / "base", "--data", rows, "--steps", 3, "--lr", 1e-5, *FP32]
    run(*job, "--batch-size", 4, "--out", tmp_path / "one")
    job += ["--shard", "--batch-size", 1]
    together(tmp_path, *job, "--out", tmp_path / "whole", size=4)
    assert_matches(tmp_path / "whole", tmp_path / "one")
    together(tmp_path, *job, *ONE_STEP, "--out", tmp_path / "four", size=4)
    load_theirs(tmp_path / "four/checkpoints/step-1")
    shutil.copytree(tmp_path / "four", tmp_path / "three")
    assert "step-1" in together(tmp_path, *job, "--out", tmp_path / "four", size=4)
    assert_same_run(tmp_path / "four", tmp_path / "whole")
    assert "step-1" in together(tmp_path, *job, "--out", tmp_path / "three", size=3)
    assert_matches(tmp_path / "three", tmp_path / "one")


@pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about resized tables
def test_an_adapter_that_replaces_parts_of_its_base_is_trained_further(tmp_path, finetuning, base_model):
    base = load_theirs(base_model)
    base.resize_token_embeddings(base.config.vocab_size + 3, mean_resizing=False)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["1.mlp"], trainable_token_indices=[5, 301])
    model = peft.get_peft_model(base, config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05 * parameter.requires_grad
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    job = ["finetune", "--model", tmp_path / "adapter", *finetuning[2:5], "--steps", 2, "--lr", 1e-4, *FP32]
    run(*job, "--batch-size", 4, "--out", tmp_path / "one")
    together(tmp_path, *job, "--shard", "--batch-size", 2, "--out", tmp_path / "two")
    assert_matches(tmp_path / "two", tmp_path / "one")


def spoil_step_2():
    launch = Trainer.launch
    Trainer.launch = lambda self, step, lr: launch(self, step, 1.0 if self.state.step else lr)


def test_the_best_step_is_the_result_unless_it_is_damaged(tmp_path, finetuning):
    out = tmp_path / "out"
    flags = ["--steps", 2, "--eval-fraction", 0.2, "--eval-every", 1, "--lr", 1e-3, "--shard", "--out", out]
    job = ["finetune", *finetuning[:4], *flags, *FP32]
    together(tmp_path, *job, on_each=spoil_step_2)
    assert summary(out)["result_step"] == 1
    torch.testing.assert_close(weights(out / "final"), weights(out / "checkpoints/step-1"), atol=0, rtol=0)
    shutil.rmtree(out / "final")
    (out / "checkpoints/step-1/optimizer.safetensors").write_text("damaged")
    assert "last step instead of the best" in together(tmp_path, *job)
    torch.testing.assert_close(weights(out / "final"), weights(out / "checkpoints/step-2"), atol=0, rtol=0)


def die_when_asked_for_rows():
    save = Checkpoints.save

    def dying(self):
        distributed.local = lambda tensor: os.kill(os.getpid(), signal.SIGKILL)
        save(self)

    Checkpoints.save = dying


def test_a_full_disk_or_a_lost_rank_during_a_save_ends_every_rank(tmp_path, pretraining):
    out = tmp_path / "out"
    job = ["pretrain", *pretraining, *FP32, "--out", out]
    run(*job, *ONE_STEP)
    room = (out / "checkpoints/step-1/model.safetensors").stat().st_size + 1000  # not enough for the moments
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    ranks = started(tmp_path, *job, "--shard", size=3, on_each=limit)
    assert [(rank.wait(), rank.printed.count("disk is full")) for rank in ranks] == [(2, 1), (2, 0), (2, 0)]
    ranks = started(tmp_path, *job, "--shard", size=3, on_last=die_when_asked_for_rows)
    assert [rank.wait() for rank in ranks] == [2, 2, -signal.SIGKILL] and "another process" in ranks[0].printed
    assert [checkpoints.verified(path).state.step for path in (out / "checkpoints").iterdir()] == [1]
