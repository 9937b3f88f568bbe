"""Multiple-choice rows and pairs of sentences, in evaluate and during a run."""

import csv
import json
import random

import numpy as np
import pytest
import torch
import transformers
from commands import metrics, refused, run, sentences, summary, write_rows

import nanotrain


def questions(count):
    draw, texts = random.Random(0), iter(sentences(5 * count))
    return [
        {
            "query": next(texts) + "\n" * (n % 2),
            "choices": [next(texts) for _ in range(2 + n % 3)],
            "gold": draw.randrange(2),
        }
        for n in range(count)
    ]


def pairs(count):
    return [{"sentence_good": text, "sentence_bad": " ".join(text.split()[::-1])} for text in sentences(count)]


def log_prob(model, tokenizer, query, choice):
    context = tokenizer(query.rstrip()).input_ids
    continuation = tokenizer(f"{query} {choice}").input_ids[len(context) :]
    ids = (context or [tokenizer.eos_token_id]) + continuation
    with torch.no_grad():
        log_probs = model(torch.tensor([ids[:-1]])).logits[0, -len(continuation) :].log_softmax(1)
    return log_probs[range(len(continuation)), continuation].sum().item()


def test_the_scores_are_those_of_transformers(base_model, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base_model, dtype=torch.float64)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(base_model), questions(40)
    sums = [np.array([log_prob(model, tokenizer, row["query"], text) for text in row["choices"]]) for row in rows]
    result = nanotrain.evaluate(base_model, rows, precision="fp32")
    assert result["accuracy"] == np.mean([own.argmax() == row["gold"] for own, row in zip(sums, rows, strict=True)])
    by_length = [
        (own / list(map(len, row["choices"]))).argmax() == row["gold"] for own, row in zip(sums, rows, strict=True)
    ]
    assert result["accuracy_norm"] == np.mean(by_length) != result["accuracy"]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        lines = [[row["query"], json.dumps(row["choices"]), row["gold"]] for row in rows]
        csv.writer(file, delimiter=";").writerows([["Question", "Choices", "Gold"], *lines])
    assert nanotrain.evaluate(base_model, tmp_path / "a.csv", precision="fp32") == result

    expected = [np.subtract(*(log_prob(model, tokenizer, "", text) for text in row.values())) >= 0 for row in pairs(40)]
    result = nanotrain.evaluate(base_model, pairs(40), precision="fp32")
    assert result["accuracy"] == np.mean(expected) and "accuracy_norm" not in result


@pytest.mark.parametrize(
    "change,problem",
    [
        ({"gold": 2}, "from 0 to 1"),
        ({"gold": "B"}, "gold is 'B'"),
        ({"choices": "a, b"}, "JSON list"),
        ({"choices": ["a", "cat " * 300]}, "takes 256"),
    ],
)
def test_a_row_that_cannot_be_scored_is_named(base_model, tmp_path, capsys, change, problem):
    data = write_rows(tmp_path / "a.jsonl", [*questions(2), questions(1)[0] | change])
    message = refused(capsys, "evaluate", "--model", base_model, "--data", data)
    assert "line 3" in message and problem in message


@pytest.mark.parametrize(
    "row,problem",
    [
        ({"sentence_good": "A cat.", "sentence_bad": "A cat."}, "a wrong text equals the right one"),
        ({"question": "Which?", "choices": ["a cat", "a dog"], "answer": 1}, "column gold"),
    ],
)
def test_a_file_that_would_give_no_true_accuracy_is_refused(base_model, tmp_path, capsys, row, problem):
    data = write_rows(tmp_path / "a.jsonl", [row] * 5)
    assert problem in refused(capsys, "evaluate", "--model", base_model, "--data", data)


def test_gold_may_be_written_as_a_float(base_model):
    floats = [row | {"gold": float(row["gold"])} for row in questions(8)]
    assert nanotrain.evaluate(base_model, floats) == nanotrain.evaluate(base_model, questions(8))


@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_a_run_scores_them_and_goes_on_without_their_files(request, tmp_path, command):
    flags = request.getfixturevalue("pretraining" if command == "pretrain" else "finetuning")
    short = [row | {"query": "The", "choices": [text[:9] for text in row["choices"]]} for row in questions(30)]
    files, out = (
        [write_rows(tmp_path / "Quiz 1.jsonl", short), write_rows(tmp_path / "pairs.jsonl", pairs(3))],
        tmp_path / "run",
    )
    run(
        command,
        *flags,
        "--eval-data",
        *files,
        "--eval-every",
        3,
        "--precision",
        "fp32",
        "--stop-after-minutes",
        1e-5,
        "--out",
        out,
    )
    files[0].unlink()
    run(command, "--out", out)
    assert [line["step"] for line in metrics(out) if "eval_accuracy_pairs" in line] == [3, 6]
    expected = nanotrain.evaluate(out, short, precision="fp32")["accuracy"]
    assert summary(out)["benchmarks"]["quiz_1"] == expected
    assert f"Accuracy on `quiz_1`: {expected:.1%}" in (out / "final/README.md").read_text()
