"""Losses and loops of one's own, against finetune and transformers."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from commands import assert_same_run, metrics, refused, run, sentences, summary, weights, write_rows
from gloo_ranks import FP32, together
from tiny import load_theirs

import nanotrain
from nanotrain import UserError

ROWS = [
    {"prompt": f"{prompt}\n", "response": response, "importance": 1 + number % 3}
    for number, (prompt, response) in enumerate(zip(sentences(12, 1), sentences(12, 2), strict=True))
]
PLAIN = {"template": "none", "precision": "fp32", "lr": 1e-3}
LOSS = """
from pathlib import Path

def weighted(logprobs, rows):
    if Path(__file__).with_name("broken").exists():
        raise ValueError("not today")
    return -sum(row["importance"] * lp.mean() for lp, row in zip(logprobs, rows)) / len(rows)
"""


def cross_entropy(logprobs, rows):
    return -torch.cat(logprobs).mean()


def listwise(logprobs, rows):
    """No sum over rows, so each row's gradient depends on all the others."""
    scores = torch.stack([row["importance"] * lp.mean() for lp, row in zip(logprobs, rows, strict=True)])
    return -scores.log_softmax(0)[0] - 0.1 * scores.mean()


def their_log_probs(model, tokenizer, row):
    prompt, response = (tokenizer(row[name], add_special_tokens=False).input_ids for name in ("prompt", "response"))
    ids = torch.tensor([*prompt, *response, tokenizer.eos_token_id])
    return -F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")[len(prompt) - 1 :]


@pytest.mark.parametrize("lora", [True, False])
def test_a_loop_of_cross_entropy_gives_the_weights_of_finetune(tmp_path, base_model, lora):
    settings = PLAIN | {"model": base_model, "lora": lora} | ({"lora_dropout": 0.1} if lora else {})
    constant = {"schedule": "constant", "warmup": 0, "eval_fraction": 0, "batch_size": 4, "steps": 5}
    batches, losses = [], []

    def recording(logprobs, rows):
        batches.extend([rows] if torch.is_grad_enabled() else [])
        return cross_entropy(logprobs, rows)

    own = nanotrain.finetune(ROWS, loss=recording, out=tmp_path / "own", **settings, **constant)
    usual = nanotrain.finetune(ROWS, out=tmp_path / "usual", **settings, **constant)
    trainer = nanotrain.Trainer(**settings)
    for rows in batches:
        losses.append(trainer.forward_backward(rows).loss)
        trainer.step()
    torch.testing.assert_close(weights(trainer.save(tmp_path / "loop")), weights(usual.final), atol=0, rtol=0)
    assert losses == pytest.approx([line["loss"] for line in metrics(usual.out)], rel=1e-6)
    assert losses == pytest.approx([line["loss"] for line in metrics(own.out)], rel=1e-4)
    assert {path.name for path in (tmp_path / "loop").iterdir()} == {path.name for path in usual.final.iterdir()}


@pytest.mark.parametrize("loss", [None, listwise])
@pytest.mark.parametrize("pass_tokens", [1, None])
def test_a_loss_has_the_value_and_gradients_that_it_has_on_transformers(base_model, loss, pass_tokens):
    rows = [*ROWS[:5], ROWS[0], ROWS[0] | {"response": "The cat."}]  # with shared prefixes, and a whole shared row
    theirs, tokenizer = load_theirs(base_model), transformers.AutoTokenizer.from_pretrained(base_model)
    expected = [their_log_probs(theirs, tokenizer, row) for row in rows]
    (value := (loss or cross_entropy)(expected, rows)).backward()
    trainer = nanotrain.Trainer(base_model, pass_tokens=pass_tokens, **PLAIN)
    result = trainer.forward_backward(rows, loss=loss)
    torch.testing.assert_close(result.logprobs, expected, atol=1e-5, rtol=1e-5)
    assert result.loss == pytest.approx(value.item(), abs=1e-5)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in theirs.parameters()])
    assert trainer.step() == pytest.approx(norm.item(), rel=1e-4)


def test_gradients_add_up_until_a_step(base_model):
    def both(logprobs, rows):
        return (
            cross_entropy(logprobs[:2], rows) + listwise(logprobs[2:5], rows[2:5]) + cross_entropy(logprobs[5:], rows)
        )

    apart, at_once = (nanotrain.Trainer(base_model, **PLAIN) for _ in range(2))
    for rows, loss in ((ROWS[:2], None), (ROWS[2:5], listwise), (ROWS[5:], None)):
        apart.forward_backward(rows, loss=loss)
    at_once.forward_backward(ROWS, loss=both)
    assert apart.step() == pytest.approx(at_once.step(), rel=1e-4)


def test_micro_batches_that_are_run_twice_give_the_same_bits(tmp_path, base_model, monkeypatch):
    for room in (0, 10**6):
        monkeypatch.setattr("nanotrain.train.memory.MemoryEstimate.spare_tokens", lambda *_, room=room: room)
        trainer = nanotrain.Trainer(base_model, lora=True, lora_dropout=0.2, pass_tokens=40, **PLAIN)
        for _ in range(2):
            trainer.forward_backward(ROWS, loss=listwise)
            trainer.step()
        assert trainer.kept_tokens == room
        trainer.save(tmp_path / str(room))
    torch.testing.assert_close(weights(tmp_path / "0"), weights(tmp_path / "1000000"), atol=0, rtol=0)


def test_what_it_saves_answers_as_it_did(tmp_path, base_model):
    trainer, prompts = nanotrain.Trainer(base_model, lora=True, **PLAIN), ["A cat", "A dog"]
    for _ in range(60):
        trainer.forward_backward([{"prompt": prompt, "response": prompt[1:] + " sat"} for prompt in prompts])
        trainer.step()
    assert [answer.strip() for answer in trainer.generate_all(prompts)] == ["cat sat", "dog sat"]
    for _ in range(2):
        folder = trainer.save(tmp_path / "mine")
    assert nanotrain.load(folder).generate_all(prompts) == trainer.generate_all(prompts)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_mistakes_are_named_and_lose_nothing(tmp_path, base_model):
    trainer = nanotrain.Trainer(base_model, lora=True, **PLAIN)
    (tmp_path / "thesis.txt").write_text("mine")
    for cause, call in {
        "forward_backward first": trainer.step,
        "one or more dicts": lambda: trainer.forward_backward([]),
        r"rows\[1\]": lambda: trainer.forward_backward([ROWS[0], {"a": 1, "b": 2}]),
        "one number": lambda: trainer.forward_backward(ROWS, loss=lambda logprobs, rows: logprobs[0]),
        "no gradient": lambda: trainer.forward_backward(ROWS, loss=lambda logprobs, rows: logprobs[0].sum().detach()),
        "did not write": lambda: trainer.save(tmp_path),
        "started from": lambda: trainer.save(base_model),
    }.items():
        with pytest.raises(UserError, match=cause):
            call()
    assert (tmp_path / "thesis.txt").read_text() == "mine" and not trainer.has_gradients


@pytest.mark.parametrize("objective", ["dpo", "kto", "grpo"])
def test_a_loop_takes_any_objective(base_model, objective):
    row, settings = {
        "dpo": ({"chosen": "The cat", "rejected": "The dog"}, {}),
        "kto": ({"completion": "The cat", "label": True}, {}),
        "grpo": ({}, {"reward": lambda completions: [text.count("a") for text in completions], "max_new_tokens": 8}),
    }[objective]
    trainer, found = nanotrain.Trainer(base_model, objective=objective, lora=True, **PLAIN, **settings), []
    for _ in range(8):
        found.append(trainer.forward_backward([row | {"prompt": text} for text in sentences(4)]).metrics)
        trainer.step(3e-3)
    name = "reward" if objective == "grpo" else "chosen_reward"
    assert found[-1][name] > found[0][name] + 0.1


@pytest.fixture
def job(tmp_path, base_model):
    (tmp_path / "losses.py").write_text(LOSS)
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    flags = ["finetune", "--model", base_model, "--data", data, "--lora", "--lr", 1e-3, "--steps", 4, *FP32]
    return [*flags, "--batch-size", 4, "--template", "none", "--loss", f"{tmp_path}/losses.py:weighted"]


def test_a_run_with_a_loss_resumes_bit_for_bit_after_the_loss_failed(tmp_path, job, capsys):
    run(*job, "--out", tmp_path / "whole")
    run(*job, "--stop-after-minutes", 1e-9, "--out", out := tmp_path / "out")
    assert "--loss" in refused(capsys, "finetune", "--out", out)  # a stored run runs no file by itself
    (tmp_path / "broken").touch()
    assert "losses.py, line 6" in refused(capsys, *job, "--out", out)
    (tmp_path / "broken").unlink()
    (tmp_path / "rows.jsonl").unlink()
    run("finetune", *job[-2:], "--out", out)
    assert_same_run(out, tmp_path / "whole")
    assert summary(out)["loss_name"] == "weighted" and "`weighted`" in (out / "final" / "README.md").read_text()


def test_two_processes_give_a_loss_all_rows(tmp_path, job):
    run(*job, "--out", tmp_path / "one")
    together(tmp_path, *job, "--batch-size", 2, "--out", tmp_path / "two")
    one, two = ([line[key] for line in metrics(tmp_path / n) for key in ("loss", "grad_norm")] for n in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)
