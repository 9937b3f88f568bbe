"""--size auto, the sampled softmax, and what keeps a model from learning its text by heart."""

import gzip
import itertools
import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from commands import assert_close_metrics, assert_same_run, run, summary, write_shape, write_text
from tiny import example, load_ours, load_theirs, random_model

from nanotrain.config import defaults
from nanotrain.config.resolve import resolve
from nanotrain.config.settings import Pretrain
from nanotrain.data import Group, Source
from nanotrain.data.corpus.corpus import Tokenized
from nanotrain.data.corpus.token_file import TokenFile
from nanotrain.data.corpus.windows import window_loader
from nanotrain.data.sources import find_sources
from nanotrain.formats.hf.shape import recipe_shape
from nanotrain.formats.hf.spec import parse_spec
from nanotrain.jobs import sizing
from nanotrain.train.machine import Machine
from nanotrain.train.objectives.pretraining import Pretraining
from nanotrain.train.optimizer import OptimizerConfig
from nanotrain.train.trainer import Trainer

CPU = Machine(device=torch.device("cpu"))


@pytest.mark.parametrize(
    "flags,size",
    [
        ({"minutes": 5}, "auto"),
        ({"tokens": 10**6}, "auto"),
        ({"steps": 5}, None),
        ({"minutes": 5, "size": "5m"}, "5m"),
        ({"minutes": 5, "model": "runs/a"}, None),
        ({"minutes": 5, "recipe": "qwen2-19m"}, None),
    ],
)
def test_a_budget_without_a_model_takes_auto(tmp_path, flags, size):
    assert resolve(Pretrain, {"data": ("a.txt",), "out": str(tmp_path)} | flags).size == size
    assert resolve(Pretrain, {"out": str(tmp_path)} | flags).size == size  # with the built-in text


def chosen(text, **flags):
    settings = resolve(Pretrain, {"data": (str(text),), "size": "auto", "out": str(text.parent / "out")} | flags)
    keys, _ = sizing.choose(settings, CPU, recipe_shape("builtin:auto"), find_sources(settings.data), None)
    return parse_spec(keys, "auto").config


def test_more_time_or_a_quicker_machine_gets_a_larger_model(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "_text_bytes", lambda *_: 1e10)
    text, widths = write_text(tmp_path / "a.txt"), []
    for minutes, flops in ((1, 3e10), (100, 3e10), (1, 3e12), (100, 3e12)):

        def rate(settings, machine, spec, length, windows, flops=flops):
            return flops / 60 / len(spec.config.layers) / spec.config.hidden_size**2

        monkeypatch.setattr(sizing, "_tokens_a_second", rate)
        widths.append(chosen(text, minutes=minutes).hidden_size)
    assert widths[0] < widths[1] == widths[2] < widths[3]


def test_the_size_fits_into_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "_text_bytes", lambda *_: 1e12)
    monkeypatch.setattr(sizing, "free_memory", lambda device: 10**9)
    assert 64 < chosen(write_text(tmp_path / "a.txt"), tokens=10**12).hidden_size < 384


def test_a_short_text_stops_the_size_from_growing(tmp_path):
    text = write_text(tmp_path / "a.txt", 1500)
    widths = [chosen(text, tokens=tokens).hidden_size for tokens in (10**4, 10**8, 10**12)]
    assert widths[0] < widths[1] == widths[2] < 128


def test_minutes_end_at_the_most_epochs_and_a_longer_stored_run_keeps_its_length(tmp_path, monkeypatch, capsys):
    arguments = ["--data", write_text(tmp_path / "b.txt", 40), "--model", write_shape(tmp_path / "shape.json")]
    arguments += ["--seq-len", 32, "--batch-size", 1, "--eval-fraction", 0]
    run("pretrain", *arguments, "--epochs", 3, "--out", tmp_path / "epochs")
    monkeypatch.setattr(defaults, "MOST_EPOCHS", 3)
    run("pretrain", *arguments, "--minutes", 10, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    monkeypatch.setattr(defaults, "MOST_EPOCHS", 1)
    run("pretrain", *arguments, "--minutes", 10, "--out", tmp_path / "out")
    assert summary(tmp_path / "out")["steps"] == summary(tmp_path / "epochs")["steps"]
    capsys.readouterr()
    run("pretrain", *arguments, "--minutes", 20, "--extend", "--out", tmp_path / "out")
    assert re.search("--epochs has no limit(.|\n)*has finished", capsys.readouterr().err)
    run("pretrain", *arguments, "--epochs", 6, "--extend", "--out", tmp_path / "out")
    assert summary(tmp_path / "out")["steps"] == 2 * summary(tmp_path / "epochs")["steps"]


def test_the_vocabulary_follows_the_text_however_it_is_stored(tmp_path):
    small, large = write_text(tmp_path / "small.txt", 200), write_text(tmp_path / "large.txt", 8000)
    (packed := tmp_path / "large.txt.gz").write_bytes(gzip.compress(large.read_bytes()))
    sizes = [chosen(text, tokens=10**7).vocab_size for text in (small, large, packed)]
    assert sizes[0] < sizes[1] == sizes[2]


def test_the_choice_is_stored_and_the_run_resumes_exactly(tmp_path, monkeypatch, capsys):
    arguments = ["--data", write_text(tmp_path / "a.txt", 1500), "--tokens", "12k"]
    run("pretrain", *arguments, "--out", tmp_path / "whole")
    assert re.search(r"from scratch: 2 layers, width 32(.|\n)*To improve", capsys.readouterr().err)
    run("pretrain", *arguments, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    monkeypatch.setattr(sizing, "_LADDER", [(64, 1)])
    monkeypatch.setattr(defaults, "regularization", lambda *_: {"weight_decay": 1.0, "dropout": 0.2})
    run("pretrain", *arguments, "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    assert load_theirs(tmp_path / "out/final").config.hidden_size == 32


def test_the_first_steps_are_those_of_a_tied_model_and_later_ones_free_the_head(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "AUTO_TIED_STEPS", 3)
    arguments = ["--data", write_text(tmp_path / "a.txt", 1500), "--size", "auto", "--clip", 0, "--seq-len", 32]
    for steps in (3, 4):
        run("pretrain", *arguments, "--steps", steps, "--out", tmp_path / str(steps))
    sized = sizing.choose
    monkeypatch.setattr(sizing, "choose", lambda *x: (sized(*x)[0] | {"tie_word_embeddings": True}, sized(*x)[1]))
    run("pretrain", *arguments, "--steps", 3, "--out", tmp_path / "tied")
    tied, early, late = (load_theirs(tmp_path / name / "final") for name in ("tied", "3", "4"))
    assert tied.lm_head.weight is tied.get_input_embeddings().weight
    torch.testing.assert_close(early.state_dict(), tied.state_dict(), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(late.lm_head.weight, late.get_input_embeddings().weight)


def test_flags_overrule_auto_and_minutes_time_real_steps(tmp_path):
    flags = ["--seq-len", 48, "--batch-size", 3, "--vocab-size", 600, "--weight-decay", 0.5, "--dropout", 0.25]
    run("pretrain", "--data", write_text(tmp_path / "a.txt"), "--minutes", 0.002, *flags, "--out", tmp_path / "out")
    found, config = summary(tmp_path / "out"), json.loads((tmp_path / "out/final/config.json").read_text())
    assert found["tokens"] == found["steps"] * 3 * 48 and config["vocab_size"] == 600
    assert [found["settings"][name] for name in ("size", "weight_decay", "dropout")] == ["auto", 0.5, 0.25]


def sampled_step(model, windows, step, pass_tokens=1000):
    objective = Pretraining(samples=True)
    trainer = Trainer(model, objective, CPU, pass_tokens, OptimizerConfig())
    trainer.state.step = step
    model.zero_grad()
    trainer.forward_backward(batch := objective.prepare(trainer, [Group.of(example(row)) for row in windows]))
    return trainer, objective._sample, trainer.result(batch)[0]["loss"]


@pytest.mark.parametrize("variant", ["llama", "phi"])
def test_the_sampled_softmax_is_that_of_transformers_logits_and_estimates_the_whole(tmp_path, monkeypatch, variant):
    monkeypatch.setattr("nanotrain.train.objectives.pretraining._SAMPLED", 60)
    (theirs := random_model(variant)).save_pretrained(tmp_path)
    model, windows = load_ours(tmp_path)[0], torch.randint(301, (3, 9), generator=torch.Generator().manual_seed(0))
    trainer, (ids, bias), loss = sampled_step(model, windows, 0, pass_tokens=8)
    logits, targets = theirs(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten()
    wanted = F.cross_entropy(logits[:, ids] + bias, torch.searchsorted(ids, targets))
    wanted.backward()
    assert len(ids) < 120 and loss == pytest.approx(wanted.item(), rel=1e-5)
    torch.testing.assert_close(
        model.lm_head.weight.grad / len(targets), theirs.lm_head.weight.grad, rtol=1e-3, atol=1e-6
    )
    exact = trainer.evaluate([Group.of(example(row)) for row in windows])["loss"]
    assert exact == pytest.approx(F.cross_entropy(logits, targets).item(), rel=1e-5)

    objective, weights = Pretraining(samples=True), torch.zeros(logits.shape[1])
    for trainer.state.step in range(300):
        objective.prepare(trainer, [Group.of(example(row)) for row in windows])
        weights.index_add_(0, objective._sample[0], objective._sample[1].exp().float() / 300)
    assert weights.mean() == pytest.approx(1, abs=0.02) and 0.5 < weights.min() <= weights.max() < 1.5


def test_a_sampled_run_does_not_depend_on_its_micro_batches(tmp_path, pretraining, monkeypatch):
    monkeypatch.setattr("nanotrain.train.objectives.pretraining._SAMPLED", 30)
    for tokens in (32, 128):
        flags = ["--sampled-softmax", "--dropout", 0.1, "--precision", "fp32", "--pass-tokens", tokens]
        run("pretrain", *pretraining, *flags, "--out", tmp_path / str(tokens))
    assert_close_metrics(tmp_path / "32", tmp_path / "128", 1e-4)


def test_each_epoch_has_every_training_token_at_other_cuts_and_none_that_is_held_out(tmp_path):
    np.arange(16 * 20 + 1, dtype=np.uint16).tofile(path := tmp_path / "a.bin")
    tokens = Tokenized(Source("a", (path,)), [TokenFile(path)], 16 * 20 + 1)
    loader = window_loader([tokens], [], 16, 1000, eval_fraction=0.2, seed=0)
    held_out = {int(x) for window in loader.held_out_examples() for x in window.rows[0].tokens[1:]}
    cuts = set()
    for epoch in range(5):
        windows = [loader.at(epoch * loader.epoch + index).rows[0].tokens for index in range(loader.epoch)]
        assert sorted(itertools.chain(*(window[1:] for window in windows))) == sorted(set(range(1, 321)) - held_out)
        cuts.add(windows[0][0] % 16)
    assert len(cuts) == 5


def test_decay_and_dropout_grow_with_the_epochs_and_spare_a_single_one():
    settings = Pretrain(optimizer="muon", lr=0.01)
    found = [defaults.regularization(settings, 200 * epochs, epochs, 1.0, 1.5) for epochs in (1, 8, 64, 10_000)]
    assert found[0] == {"weight_decay": 0.02, "dropout": 0}
    for name, most in (("weight_decay", 1.5), ("dropout", 0.3)):
        assert found[0][name] < found[1][name] < found[2][name] < found[3][name] <= most
    assert defaults.regularization(Pretrain(lr=1e-4), 2000, 10, 0, 0) == {"weight_decay": 0.1, "dropout": 0}


@pytest.mark.parametrize("steps,epochs,lowest,highest", [(1075, 2.51, 0.07, 0.18), (2198, 5.14, 0.12, 0.2)])
def test_a_model_that_is_mostly_tables_gets_the_decay_that_was_best_on_novels(steps, epochs, lowest, highest):
    found = defaults.regularization(Pretrain(optimizer="muon", lr=0.0168), steps, epochs, 0.14, 2.5)
    assert lowest < found["weight_decay"] < highest and not found["dropout"]


@pytest.mark.parametrize("optimizer,lr,steps", [("adamw", 0.003, 40), ("muon", 0.01, 10)])
def test_a_run_too_short_to_memorize_keeps_its_weights(optimizer, lr, steps):
    found = defaults.regularization(Pretrain(optimizer=optimizer, lr=lr), steps, steps / 3, 100, 100)
    assert (1 - lr * found["weight_decay"]) ** steps > 0.97 and not found["dropout"]


def test_a_sampled_softmax_makes_held_out_losses_rarer(tmp_path):
    arguments = ["--data", write_text(tmp_path / "a.txt", 3000), "--eval-fraction", 0.1, "--size", "auto", "--steps", 1]
    arguments += ["--vocab-size", 16384, "--batch-size", 1]
    for name, flag in (("sampled", "--sampled-softmax"), ("whole", "--no-sampled-softmax")):
        run("pretrain", *arguments, flag, "--out", tmp_path / name)
    sampled, whole = (summary(tmp_path / name)["settings"]["eval_every"] for name in ("sampled", "whole"))
    assert sampled > 4 * whole


def test_many_epochs_are_not_learned_by_heart(tmp_path, capsys):
    words = np.random.default_rng(0).choice(["oak", "elm", "ash", "fir", "yew", "box", "bay", "fig"], 1600)
    (text := tmp_path / "a.txt").write_text(" ".join(words))
    arguments = ["--data", text, "--model", write_shape(tmp_path / "shape.json"), "--optimizer", "muon", "--epochs", 40]
    arguments += ["--seq-len", 32, "--batch-size", 8, "--eval-fraction", 0.2]
    run("pretrain", *arguments, "--weight-decay", 0.02, "--dropout", 0, "--out", tmp_path / "plain")
    run("pretrain", *arguments, "--out", tmp_path / "out")
    assert "More text would help most" in capsys.readouterr().err
    losses = [summary(tmp_path / name)["final_eval_loss"] for name in ("out", "plain")]
    assert losses[0] < 1.1 * np.log(8) < losses[1]  # the entropy of this text


@pytest.mark.parametrize(
    "weights,tokens,epochs,is_auto,advice",
    [
        (1e5, 1e7, 1, True, "More time would help most"),
        (1e5, 1e7, 5, True, "More time would help, and so would more text"),
        (1e6, 1e7, 40, True, "More text would help most"),
        (3e6, 1e6, 0.5, False, "A smaller model"),
        (1e5, 1e9, 1, False, "A larger model"),
    ],
)
def test_the_last_line_says_what_would_help(weights, tokens, epochs, is_auto, advice):
    assert sizing.advice(weights, tokens, epochs, is_auto).startswith(advice)
