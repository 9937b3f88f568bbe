"""--teacher: the loss, and runs with it."""

import functools
import json
import os
import random
import shutil
import signal

import pytest
import torch
import transformers
from commands import assert_same_run, metrics, refused, run, sentences, summary, write_rows
from processes import Process
from trl.experimental.gkd import GKDTrainer

import nanotrain
from nanotrain.formats.answer_files import AnswerFile
from nanotrain.formats.arrays import ArrayFile
from nanotrain.inference import answers
from nanotrain.model import layers
from nanotrain.model.lora import PartlyTrainedTable
from nanotrain.train.objectives import teacher

PLAIN = ["--template", "instruction", "--precision", "fp32"]
LABELS = {"cat": "pet", "hill": "place"}


@pytest.mark.parametrize("top", [5, 61])
@pytest.mark.parametrize("kind", ["trained", "frozen", "rows", "capped"])
def test_the_loss_and_its_gradients_are_those_of_fp64_and_of_trl(either_backend, monkeypatch, kind, top):
    monkeypatch.setattr(layers, "_GATHERED_AT_ONCE", 2000)
    head = layers.TokenTable(61, 24, bias=kind == "capped", cap=3.0 if kind == "capped" else None)
    for parameter in head.parameters():
        parameter.data.normal_(std=0.4)
    head.requires_grad_(kind in ("trained", "capped"))
    head = PartlyTrainedTable(head, [3, 40]) if kind == "rows" else head
    hidden, theirs = torch.randn(19, 24, requires_grad=True), 2 * torch.randn(19, 61)
    targets, counts = torch.randint(61, (19,)), torch.randint(3, (19,)).float() if top == 5 else torch.ones(19)
    probabilities, ids = theirs.softmax(1).topk(top)
    inputs = [hidden, *(parameter for parameter in head.parameters() if parameter.requires_grad)]
    loss, _ = head.soft_loss(hidden, targets, counts, torch.cat([ids.float(), probabilities], 1))

    weight = head.merged_weight() if kind == "rows" else head.weight
    logits = hidden.double() @ weight.double().T
    logits = 3 * ((logits + head.bias.double()) / 3).tanh() if kind == "capped" else logits
    if top == 61:
        expected = 19 * GKDTrainer.generalized_jsd_loss(logits, theirs.double(), beta=0)
    else:
        log_probs, is_outside = logits.log_softmax(1), (ids != targets[:, None]).all(1)
        by_token = (probabilities * (probabilities.double().log() - log_probs.gather(1, ids))).sum(1)
        expected = ((by_token - is_outside * log_probs[range(19), targets]) * counts).sum()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    loss.backward()
    torch.testing.assert_close(
        [x.grad for x in inputs], list(torch.autograd.grad(expected, inputs)), atol=2e-5, rtol=1e-4
    )


def labelled(count, seed):
    draw, others = random.Random(seed), ["the", "a", "sat", "ran", "on", "and", "saw", "red"]
    words = draw.choices(list(LABELS), k=count)
    return [{"text": " ".join([*draw.choices(others, k=4), word]), "kind": LABELS[word]} for word in words]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, base_model):
    folder = tmp_path_factory.mktemp("teacher")
    data = write_rows(
        folder / "rows.jsonl", [{"prompt": row["text"], "response": row["kind"]} for row in labelled(80, 0)]
    )
    run(
        "finetune", "--model", base_model, "--data", data, *PLAIN, "--lr", 3e-3, "--steps", 150, "--out", folder / "run"
    )
    return folder / "run"


def test_a_run_starts_at_the_divergence_that_transformers_gives(base_model, tuned, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(teacher, "TOP", 300)
    texts = [f"The cat sat on {text}" for text in sentences(4)]
    data, out = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts]), tmp_path / "run"
    flags = ["--batch-size", 4, "--steps", 20, "--lr", 1e-3, "--precision", "fp32"]
    assert "--prompt-column text" in refused(
        capsys, "finetune", "--model", base_model, "--teacher", tuned, "--data", data, "--dry-run"
    )
    flags += ["--text-column", "text"]
    run("finetune", "--model", base_model, "--teacher", tuned, "--data", data, *flags, "--out", out)
    tokenizer, divergences = transformers.AutoTokenizer.from_pretrained(base_model), []
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(x, dtype=torch.float64) for x in (base_model, tuned / "final")
    ]
    for text in texts:
        own, theirs = (model(**tokenizer(text, return_tensors="pt")).logits[0].log_softmax(1) for model in models)
        divergences += (theirs.exp() * (theirs - own)).sum(1).tolist()
    assert metrics(out)[0]["loss"] == pytest.approx(sum(divergences) / len(divergences), rel=1e-4)
    assert metrics(out)[-1]["loss"] < metrics(out)[0]["loss"] / 2


def small_parts(kill=None):
    """`kill` names what is written twice before the process dies."""
    teacher._FILE_TOKENS, answers.BLOCK_ROWS, calls = 400, 8, []
    owner, name = (AnswerFile, "append") if kill == "answers" else (ArrayFile, "write")
    original = getattr(owner, name)

    def dying(*arguments, **keywords):
        calls.append(original(*arguments, **keywords))
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    if kill:
        setattr(owner, name, dying)


def test_unlabelled_rows_are_answered_and_a_killed_run_ends_the_same(base_model, tuned, tmp_path):
    own = shutil.copytree(tuned, tmp_path / "teacher")
    rows = [
        row if n < 4 else {"text": row["text"]} | ({"kind": " "} if n % 2 else {})
        for n, row in enumerate(labelled(60, 1))
    ]
    data = ["--data", write_rows(tmp_path / "a.jsonl", rows), "--prompt-column", "text", "--response-column", "kind"]
    flags = [
        "--model",
        base_model,
        "--teacher",
        own,
        *data,
        *PLAIN,
        "--lr",
        3e-3,
        "--steps",
        150,
        "--eval-fraction",
        0.1,
    ]

    def attempt(out, kill=None, *more):
        process = Process(
            tmp_path / "log", "finetune", *flags, *more, "--out", out, before=functools.partial(small_parts, kill)
        )
        assert process.wait() == (-signal.SIGKILL if kill else 0), process.printed
        return process.printed

    assert "teacher answers 5" in attempt(tmp_path / "whole")
    attempt(tmp_path / "run", "answers")
    attempt(tmp_path / "run", "scores")
    printed = attempt(tmp_path / "run", None, "--stop-after-minutes", 1e-4)
    assert "teacher answers" not in printed and "Scoring 60 rows" not in printed and "Scoring" in printed
    shutil.rmtree(own)
    run("finetune", "--out", tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    test = labelled(20, 2)
    for model in (tuned, tmp_path / "run"):
        assert nanotrain.load(model).generate_all([row["text"] for row in test]) == [row["kind"] for row in test]


def test_a_classifier_teaches_another(base_model, tmp_path, capsys):
    flags = ["--classify", "--model", base_model, "--prompt-column", "text", "--response-column", "kind"]
    run("finetune", *flags, "--data", write_rows(tmp_path / "a.jsonl", labelled(60, 0)), "--out", tmp_path / "teacher")
    (tmp_path / "b.csv").write_text("\n".join(["Text", *(row["text"] for row in labelled(80, 1))]))
    flags += ["--data", tmp_path / "b.csv", "--teacher", tmp_path / "teacher", "--eval-fraction", 0.2]
    run("finetune", *flags, "--dry-run")
    run("finetune", *flags, "--out", tmp_path / "run")
    found = summary(tmp_path / "run")
    assert found["result_eval_accuracy"] > 0.9 and 0 < found["result_eval_loss"] < found["initial_eval_loss"]
    assert "Did you mean text" in refused(capsys, "finetune", *flags, "--response-column", "texts", "--dry-run")
    flags[flags.index("--data") + 1] = write_rows(
        tmp_path / "c.jsonl", [*labelled(20, 0), *[{"text": "a", "kind": "the"}] * 2]
    )
    assert "the teacher lacks label 'the'" in refused(capsys, "finetune", *flags, "--dry-run")
    assert "generate --model" in refused(capsys, "finetune", *flags[1:], "--out", tmp_path / "other")


def test_what_does_not_go_together_is_refused(base_model, tuned, tmp_path, capsys):
    chats = write_rows(tmp_path / "a.jsonl", [{"messages": [{"role": "user", "content": x}]} for x in sentences(6)])
    pairs = write_rows(tmp_path / "b.jsonl", [{"prompt": x, "chosen": "a", "rejected": "b"} for x in sentences(6)])
    flags = ["--model", base_model, "--teacher", tuned, "--steps", 2, "--out", tmp_path / "run"]
    assert "Add --system ''" in refused(capsys, "finetune", *flags, "--data", chats, *PLAIN, "--system", "Be brief.")
    assert "--template instruction" in refused(capsys, "finetune", *flags, "--data", chats, "--template", "chatml")
    assert "this run is dpo" in refused(capsys, "finetune", *flags, "--data", pairs, *PLAIN)
    blank = [{"messages": [{"role": "user", "content": "A"}, {"role": "assistant", "content": x}]} for x in ("", None)]
    write_rows(chats, [*blank, {"prompt": "B", "response": float("nan")}, {"messages": blank[0]["messages"][:1]}])
    run("finetune", *flags, "--data", chats, *PLAIN)
    assert summary(tmp_path / "run")["train_rows"] == 4
    assert json.loads((tmp_path / "run/run.json").read_text())["identity"]["content.teacher"]
    assert "--teacher differs" in refused(capsys, "finetune", "--teacher", base_model, "--out", tmp_path / "run")
