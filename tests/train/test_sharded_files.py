"""A run under --shard starts from the weights, and leaves the files, of one process."""

import functools
import os
import shutil
import signal

import peft
import pytest
import torch
from commands import assert_same_run, run, summary, weights, write_examples, write_shape
from gloo_ranks import FP32, assert_matches, started, together
from tiny import load_theirs

from nanotrain.run import checkpoints
from nanotrain.run.checkpoints import Checkpoints
from nanotrain.train import distributed
from nanotrain.train.trainer import Trainer

ONE_STEP = ["--stop-after-minutes", 1e-9]


@pytest.mark.parametrize("state", ["fp32", "bf16"])
def test_the_first_weights_are_those_of_one_process(tmp_path, pretraining, state):
    write_shape(pretraining[3], model_type="gpt_neox")
    flags = ["--steps", 1, "--lr", 1e-300, "--state-precision", state, "--threads", 1]  # a rate that rounds to 0
    run("pretrain", *pretraining, *flags, "--out", tmp_path / "one")
    together(tmp_path, "pretrain", *pretraining, *flags, "--shard", "--out", tmp_path / "three", size=3)
    torch.testing.assert_close(weights(tmp_path / "three/final"), weights(tmp_path / "one/final"), atol=0, rtol=0)


@pytest.mark.slow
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
    step = Trainer.step
    Trainer.step = lambda self, lr: step(self, 1.0 if self.state.step else lr)


def test_the_best_step_is_the_result_unless_it_is_damaged(tmp_path, finetuning):
    out = tmp_path / "out"
    flags = ["--steps", 2, "--eval-fraction", 0.2, "--eval-every", 1, "--lr", 1e-3, "--shard", "--out", out]
    job = ["finetune", *finetuning[:4], *flags, *FP32]
    together(tmp_path, *job, on_each=spoil_step_2)
    assert summary(out)["result_step"] == 1
    torch.testing.assert_close(weights(out / "final"), weights(out / "checkpoints/step-1"), atol=0, rtol=0)
    shutil.rmtree(out / "final")
    (out / "checkpoints/step-1/optimizer.safetensors").write_text("damaged")
    assert "last step instead of the best" in together(tmp_path, *job, status=2)  # which is worse than the start
    torch.testing.assert_close(weights(out / "final"), weights(out / "checkpoints/step-2"), atol=0, rtol=0)


def die_when_asked_for_rows():
    save = Checkpoints.save

    def dying(self):
        distributed.local = lambda tensor: os.kill(os.getpid(), signal.SIGKILL)
        save(self)

    Checkpoints.save = dying


def test_a_full_disk_or_a_lost_rank_during_a_save_ends_every_rank(tmp_path, pretraining):
    out, resource = tmp_path / "out", pytest.importorskip("resource")
    job = ["pretrain", *pretraining, *FP32, "--out", out]
    run(*job, *ONE_STEP)
    room = (out / "checkpoints/step-1/model.safetensors").stat().st_size + 1000  # not enough for the moments
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    ranks = started(tmp_path, *job, "--shard", size=3, on_each=limit)
    assert [(rank.wait(), rank.printed.count("disk is full")) for rank in ranks] == [(2, 1), (2, 0), (2, 0)]
    ranks = started(tmp_path, *job, "--shard", size=3, on_last=die_when_asked_for_rows)
    assert [rank.wait() for rank in ranks] == [2, 2, -signal.SIGKILL] and "another process" in ranks[0].printed
    assert [checkpoints.verified(path).state.step for path in (out / "checkpoints").iterdir()] == [1]
