"""Muon, its tuned settings, --size and --minutes."""

import copy
import itertools
import re
import time

import peft
import pytest
import torch
import torch.nn.functional as F
from commands import assert_same_run, metrics, refused, run, sentences, summary, weights
from tiny import example, load_ours, load_theirs, random_model, trainer_for

import nanotrain
from nanotrain import ops
from nanotrain.config.resolve import resolve
from nanotrain.config.settings import Pretrain
from nanotrain.data import Group
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.formats.hf.shape import recipe_shape
from nanotrain.formats.hf.tensor_files import model_layout
from nanotrain.ops import orthogonal
from nanotrain.train.optimizer import OptimizerConfig, muon_momentum
from nanotrain.train.trainer import Trainer


@pytest.mark.parametrize("shape", [(3, 20, 50), (1, 50, 20), (2, 30, 45)])
def test_orthogonalizing_keeps_singular_vectors_and_levels_the_values(shape):
    matrices = torch.randn(shape)
    left, _, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    middle = left.mT @ orthogonal.orthogonalize(matrices).double() @ right.mT
    values = middle.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.65 and values.max() < 1.25 and (middle - values.diag_embed()).abs().max() < 1e-4


def test_ten_steps_match_transformers_with_torch_muon_and_adamw(tmp_path):
    theirs = random_model("llama3")
    theirs.save_pretrained(tmp_path)
    ours, spec = load_ours(tmp_path)
    trainer = trainer_for(ours, 80, OptimizerConfig(muon=True, embedding_lr_scale=3))
    groups = [
        {"params": [theirs.model.embed_tokens.weight], "lr": 3e-3, "weight_decay": 0.1},
        {"params": [p for p in theirs.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    matrices = [p for p in theirs.model.layers.parameters() if p.dim() == 2]
    muon = torch.optim.Muon(matrices, 1e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    optimizers, start = [muon, torch.optim.AdamW(groups, 1e-3, (0.9, 0.95))], load_theirs(tmp_path).state_dict()
    for number, windows in enumerate(torch.randint(301, (10, 4, 41)), 1):
        F.cross_entropy(theirs(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        muon.param_groups[0]["momentum"] = muon_momentum(torch.tensor(number)).item()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        trainer.take(list(map(example, windows)), 1e-3)
    for name, place in model_layout(ours, spec.family).items():  # torch orthogonalises in bf16
        wanted = theirs.state_dict()[name]
        assert (place.get(trainer.parameters) - wanted).norm() < 0.03 * (wanted - start[name]).norm(), name


def test_on_loras_factors_it_matches_peft_with_torch_muon(tmp_path, base_model, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # in which torch would orthogonalise
    flags = {"lora": True, "lora_rank": 4, "optimizer": "muon", "lr": 4e-3, "precision": "fp32"}
    trainer = nanotrain.Trainer(base_model, **flags)
    trainer.save(tmp_path / "start")
    theirs = peft.PeftModel.from_pretrained(load_theirs(base_model), tmp_path / "start", is_trainable=True)
    tokenizer, factors = Pretrained(str(base_model)).tokenizer, [p for p in theirs.parameters() if p.requires_grad]
    muon = torch.optim.Muon(factors, 4e-3, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for number in range(1, 7):
        text = " ".join(sentences(8, number))
        ids = torch.tensor([[*tokenizer.encode([text], [True])[0], tokenizer.end]])
        theirs(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(factors, 1.0)
        muon.param_groups[0]["momentum"] = muon_momentum(torch.tensor(number)).item()
        muon.step()
        muon.zero_grad()
        trainer.forward_backward([{"text": text}])
        trainer.step()
    trainer.save(tmp_path / "end")
    start, ours = weights(tmp_path / "start"), weights(tmp_path / "end")
    for name, wanted in peft.get_peft_model_state_dict(theirs).items():
        assert (ours[name] - wanted).norm() < 1e-3 * (wanted - start[name]).norm(), name


def test_a_step_that_is_not_finite_changes_nothing(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    trainer, rows = trainer_for(load_ours(tmp_path)[0], 80, OptimizerConfig(muon=True)), [example(torch.arange(20))]
    trainer.take(rows, 1e-3)
    kept = [trainer.parameters, *trainer.optimizer.moments.values()]
    before = [{name: tensor.clone() for name, tensor in tensors.items()} for tensors in kept]
    trainer.forward_backward(trainer.prepare([Group.of(rows[0])]))
    trainer.model.blocks[1].mlp.down.weight.grad.fill_(torch.nan)
    trainer.step(1e-3)
    trainer.read()
    torch.testing.assert_close(kept, before, atol=0, rtol=0)
    assert (trainer.state.updates, trainer.state.skipped_in_a_row) == (1, 1)


def test_muon_resumes_exactly_with_its_tuned_settings_and_flags_override_them(tmp_path, pretraining):
    arguments = [*pretraining, "--optimizer", "muon", "--steps", 21, "--warmup", 1]
    run("pretrain", *arguments, "--out", tmp_path / "whole")
    run("pretrain", *arguments, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    run("pretrain", *arguments, "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    settings = summary(tmp_path / "out")["settings"]
    assert settings["schedule"] == "wsd" and settings["warmup"] == 1 and settings["embedding_lr"] > settings["lr"]
    rates = [line["lr"] / settings["lr"] for line in metrics(tmp_path / "out")]
    assert rates == pytest.approx([1] * 9 + [n / 12 for n in range(12, 0, -1)])
    assert load_theirs(tmp_path / "out/final")(torch.arange(9)[None]).logits.isfinite().all()


@pytest.mark.parametrize("size", ["5m", "20m", "60m", "125m", "350m"])
def test_a_size_is_about_that_large(size):
    settings = resolve(Pretrain, {"size": size, "data": ("a",), "seq_len": 64})
    count = sum(parameter.numel() for parameter in model_folder.on_meta(recipe_shape(settings.model)).parameters())
    assert count == pytest.approx(1e6 * int(size[:-1]), rel=0.05)
    assert settings.optimizer == "muon" and settings.seq_len == 64


def test_a_size_trains_and_reference_recipes_keep_adamw(tmp_path, pretraining, capsys):
    run("pretrain", *pretraining[:2], "--size", "5m", "--seq-len", 32, "--steps", 2, "--out", tmp_path / "out")
    assert load_theirs(tmp_path / "out/final").num_parameters() == 5_245_184
    assert "Give one" in refused(capsys, "pretrain", *pretraining, "--size", "5m")
    assert "whole" in refused(capsys, "pretrain", *pretraining, "--optimizer", "muon", "--shard")
    assert {resolve(Pretrain, {"recipe": name}).optimizer for name in ("qwen2-19m", "llama-465k")} == {"adamw"}


def test_minutes_plan_the_run_once_and_measuring_leaves_no_trace(tmp_path, pretraining, monkeypatch, capsys):
    now, launch = (
        [0.0],
        Trainer.forward_backward,
    )  # a clock on which a step takes two seconds, and nothing else any time

    def slow_launch(self, *arguments):
        now[0] += next(durations)
        launch(self, *arguments)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(Trainer, "forward_backward", slow_launch)
    arguments, durations = [*pretraining[:-2], "--optimizer", "muon"], itertools.repeat(2)
    run("pretrain", *arguments, "--minutes", 1, "--out", tmp_path / "timed")
    steps = summary(tmp_path / "timed")["steps"]
    assert 48 <= now[0] <= 60 and re.search(rf"Steps +{steps}, with 4", capsys.readouterr().err)
    run("pretrain", *arguments, "--steps", steps, "--out", tmp_path / "counted")
    assert_same_run(tmp_path / "timed", tmp_path / "counted")

    run("pretrain", *arguments, "--minutes", 1, "--stop-after-minutes", 0.3, "--out", tmp_path / "out")
    durations = itertools.repeat(9)
    run("pretrain", *arguments, "--minutes", 1, "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "counted")
    run("pretrain", *arguments, "--minutes", 2, "--extend", "--out", tmp_path / "out")
    assert summary(tmp_path / "out")["steps"] > 2 * steps


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_threads_that_take_whole_matrices_give_what_one_thread_does(dtype):
    tensors = [[torch.randn(20 + 9 * index, 70) for index in range(12)] for _ in range(3)]
    step = ops.MuonStep(0.1, 0.2, torch.tensor(0.7), torch.tensor(0.9), torch.tensor(True), dtype)
    singly = copy.deepcopy(tensors)
    torch.set_num_threads(3)
    ops.muon(*tensors, step)
    torch.set_num_threads(1)
    for weight, grad, mean in zip(*singly, strict=True):
        ops.muon([weight], [grad], [mean], step)
    assert all(map(torch.equal, tensors[0] + tensors[2], singly[0] + singly[2]))
