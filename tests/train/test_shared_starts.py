"""Rows whose starts are computed once give the loss and gradients of those rows run singly in transformers."""

import json

import pytest
import torch
import torch.nn.functional as F
from commands import assert_close_metrics, assert_same_run, run, sentences, summary, write_rows
from forests import KINDS, random_rows, rows_of_kind
from tiny import CPU, VARIANTS, load_ours, random_model, trainer_for, with_backends

from nanotrain.data import Group
from nanotrain.formats.hf.adapter import AdapterConfig
from nanotrain.formats.hf.tensor_files import model_layout
from nanotrain.ops.cpu import library
from nanotrain.train.machine import Machine, why_no_sharing


def their_results(model, rows):
    """The mean loss, and its gradients."""
    model.zero_grad()
    losses = []
    for row in rows:
        ids = torch.from_numpy(row.tokens)
        losses.append(F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")[row.scored[1:]])
    loss = torch.cat(losses).mean()
    loss.backward()
    return loss.item(), {name: x.grad for name, x in model.named_parameters(remove_duplicate=False)}


def our_results(model, rows, pass_tokens=10_000, shares=True, **machine):
    trainer = trainer_for(model, pass_tokens, shares=shares, **machine)
    model.zero_grad()
    trainer.forward_backward(batch := trainer.prepare(list(map(Group.of, rows))))
    return trainer.result(batch)[0]["loss"], {name: x.grad / batch.weight for name, x in trainer.parameters.items()}


def by_their_names(gradients, ours, spec, wanted):
    return {
        name if name in wanted else name.replace("embed_out", "lm_head"): place.get(gradients)
        for name, place in model_layout(ours, spec.family).items()
        if place.parameter in gradients
    }


def assert_equal(found, expected):
    """A gradient that is 0 on paper, like that of a key's bias, is held against the others' size."""
    assert found[0] == pytest.approx(expected[0], rel=1e-5)
    floor = 0.01 * torch.nn.utils.get_total_norm(list(expected[1].values()))
    for name, gradient in found[1].items():
        assert (gradient - expected[1][name]).norm() <= 1e-5 * max(expected[1][name].norm(), floor), name


@with_backends
@pytest.mark.one_in(5)
def test_every_family_on_every_kind_of_forest(tmp_path, either_backend, variant):
    theirs = random_model(variant)
    theirs.save_pretrained(tmp_path)
    ours, spec = load_ours(tmp_path)
    seed = list(VARIANTS).index(variant)
    for rows in [*(rows_of_kind(kind, seed) for kind in KINDS), random_rows(seed)]:
        expected = their_results(theirs, rows)
        shares = not why_no_sharing(ours, Machine(device=CPU), max(row.length for row in rows))
        assert shares or variant == "phi3"
        for ours.recompute, pass_tokens in ((False, 10_000), (True, 90)):
            loss, gradients = our_results(ours, rows, pass_tokens, shares)
            assert_equal((loss, by_their_names(gradients, ours, spec, expected[1])), expected)
        held_out = trainer_for(ours, 90, shares=shares).evaluate(map(Group.of, rows))
        assert held_out["loss"] == pytest.approx(expected[0], rel=1e-5)


@pytest.mark.parametrize("variant", ["llama3", "qwen3", "gpt_neox", "phi"])
@pytest.mark.one_in(3)
def test_in_bf16_the_error_is_no_larger_than_without_sharing(tmp_path, either_backend, variant):
    """To within the 2% by which it varies: a shared token is rounded once, where rows would average a few roundings."""
    theirs, squares = random_model(variant), {False: 0, True: 0}
    theirs.save_pretrained(tmp_path)
    ours, spec = load_ours(tmp_path)
    for rows in [*map(random_rows, range(4)), rows_of_kind("three levels"), rows_of_kind("identical")]:
        exact = their_results(theirs, rows)[1]
        for shares in squares:
            found = by_their_names(our_results(ours, rows, shares=shares, precision="bf16")[1], ours, spec, exact)
            squares[shares] += sum((found[name] - exact[name]).square().sum() for name in found)
    assert squares[True] ** 0.5 <= 1.05 * squares[False] ** 0.5


def with_lora(path, more_targets, base_precision="auto", **options):
    model, spec = load_ours(path, torch.float32, base_precision)
    config = AdapterConfig.new("", None, ["q_proj", "k_proj", "v_proj", *more_targets], r=4, **options)
    config.apply(model.requires_grad_(False), spec.family, seed=0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    return model


@pytest.mark.parametrize("base_precision", ["auto", "int8", "int4"])
def test_lora_on_any_base_gives_what_the_rows_give_singly(tmp_path, either_backend, monkeypatch, base_precision):
    random_model("llama3").save_pretrained(tmp_path)
    model, rows = with_lora(tmp_path, ["o_proj", "down_proj"], base_precision), random_rows(1)
    shared, singly = our_results(model, rows), our_results(model, rows, 1, shares=False)
    if base_precision != "int8" or library.selected() is None:
        assert_equal(shared, singly)
        return
    # The int8 kernel rounds each token's gradient, and the rounding of a sum is not the sum of the roundings.
    monkeypatch.setattr(library, "selected", lambda: None)
    exact = our_results(model, rows, 1, shares=False)[1]
    errors = [sum((found[name] - exact[name]).square().sum() for name in exact) for _, found in (shared, singly)]
    assert shared[0] == pytest.approx(singly[0], rel=1e-5)
    assert errors[0] ** 0.5 <= 1.05 * errors[1] ** 0.5


def test_rows_share_the_dropout_masks_of_their_common_tokens_in_any_pass(tmp_path, either_backend):
    random_model("phi", resid_pdrop=0.2, embd_pdrop=0.1).save_pretrained(tmp_path)
    model, rows = with_lora(tmp_path, ["dense", "fc1"], lora_dropout=0.3), random_rows(2)
    together = our_results(model, rows)
    assert_equal(together, our_results(model, rows, 1))
    assert together[0] != pytest.approx(our_results(model, rows, shares=False)[0], rel=1e-4)


@pytest.fixture
def chats(tmp_path, base_model):
    system = {"role": "system", "content": " ".join(sentences(4, 1))}
    rows = [
        {"messages": [system, {"role": "user", "content": text}, {"role": "assistant", "content": text[:6]}]}
        for text in sorted(set(sentences(40, 2)))
    ]
    data = write_rows(tmp_path / "chats.jsonl", rows)
    flags = ["--lora", "--steps", 4, "--batch-size", 8, "--eval-fraction", 0.2, "--precision", "fp32", "--lr", 1e-3]
    return ["finetune", "--model", base_model, "--data", data, *flags]


def test_a_run_shares_by_itself_says_so_and_learns_the_same(tmp_path, chats, capsys):
    run(*chats, "--lora-dropout", 0, "--out", tmp_path / "shared")
    assert "\nShared " in capsys.readouterr().err
    run(*chats, "--lora-dropout", 0, "--no-share-starts", "--out", tmp_path / "whole")
    assert_close_metrics(tmp_path / "shared", tmp_path / "whole", 1e-5)
    shared, whole = summary(tmp_path / "shared"), summary(tmp_path / "whole")
    assert whole["computed_tokens"] == whole["tokens"] == shared["tokens"] > 2 * shared["computed_tokens"]

    capsys.readouterr()
    run("evaluate", "--model", tmp_path / "shared", "--data", chats[4], "--precision", "fp32", "--json")
    assert json.loads(capsys.readouterr().out)["loss"] < shared["initial_eval_loss"]


@pytest.mark.parametrize("flags", [[], ["--steps", "None", "--epochs", 1, "--batch-size", 256], ["--pass-tokens", 1]])
def test_the_saving_that_a_short_run_announces_is_the_one_it_has(tmp_path, chats, capsys, flags):
    run(*chats, *flags, "--out", tmp_path / "out")
    result, printed = summary(tmp_path / "out"), " ".join(capsys.readouterr().err.split())
    assert f"tokens to compute by {result['tokens'] / result['computed_tokens']:.1f}" in printed
    assert ("a larger --pass-tokens" in printed) == ("--pass-tokens" in flags)


def test_a_step_of_one_row_is_named_as_the_cause(chats, capsys):
    run(*chats, "--batch-size", 1, "--dry-run")
    assert "a step has one row" in capsys.readouterr().err


def test_it_resumes_exactly(tmp_path, chats):
    run(*chats, "--lora-dropout", 0.2, "--out", tmp_path / "whole")
    run(*chats, "--lora-dropout", 0.2, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    run(*chats, "--lora-dropout", 0.2, "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    assert summary(tmp_path / "out")["computed_tokens"] == summary(tmp_path / "whole")["computed_tokens"]
