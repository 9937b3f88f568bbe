"""From a CSV to a checked model: finetune, evaluate --answers, generate --data and export."""

import csv
import functools
import json
import os
import random
import shutil
import signal
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from commands import metrics, refused, run, sentences, status_of, summary, write_rows
from processes import Process
from sklearn.metrics import accuracy_score, f1_score

import nanotrain
from nanotrain.common import files
from nanotrain.formats import answer_files
from nanotrain.inference import answers

LABELS = {"cat": "pet", "hill": "place", "red": "old colour"}
SYSTEM, FORMAT = 'Sort "it" {{ now }} %}\n\\ caf\u00e9', "Kind of: {Ticket Text}"
COLUMNS = ["--prompt-column", "Ticket Text", "--response-column", "Kind"]


def tickets(count, seed):
    """Grouped by class, as files often are."""
    draw = random.Random(seed)
    others = ["the", "a", "sat", "ran", "on", "and", "saw"]
    rows = [
        (" ".join([*draw.choices(others, k=3), word]), LABELS[word]) for word in draw.choices(list(LABELS), k=count)
    ]
    return [
        {"ID": f"{n:03}", "Ticket Text": text, "Kind": kind}
        for n, (text, kind) in enumerate(sorted(rows, key=lambda r: r[1]))
    ]


def write_csv(path, rows):
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file)) if path.suffix == ".csv" else [json.loads(line) for line in file]


def evaluated(capsys, *arguments):
    capsys.readouterr()
    run("evaluate", *arguments, "--json", "--precision", "fp32")
    return json.loads(capsys.readouterr().out)


@pytest.fixture(scope="module")
def job(tmp_path_factory, base_model):
    """A folder with train.csv, test.csv and the run. A few test rows have the wrong label."""
    folder, test = tmp_path_factory.mktemp("job"), tickets(60, 1)
    for row in test[:4]:
        row["Kind"] = "pet"
    data = [
        "--data",
        write_csv(folder / "train.csv", tickets(200, 0)),
        "--eval-data",
        write_csv(folder / "test.csv", test),
    ]
    prompting = [*COLUMNS, "--system", SYSTEM, "--prompt-format", FORMAT, "--template", "chatml"]
    training = ["--lr", 3e-3, "--steps", 300, "--eval-every", 300, "--precision", "fp32"]
    # A frozen head that never wrote these labels could not learn to.
    labels = [{"prompt": text, "response": [*LABELS.values()][n % 3]} for n, text in enumerate(sentences(90))]
    labels = [
        "--data",
        write_rows(folder / "labels.jsonl", labels),
        "--template",
        "chatml",
        "--lr",
        3e-3,
        "--steps",
        60,
    ]
    run("finetune", "--model", base_model, *labels, "--out", folder / "base")
    run("finetune", "--lora", "--model", folder / "base", *data, *prompting, *training, "--out", folder / "run")
    return folder


def test_evaluate_needs_no_flag_again_and_agrees_with_scikit_learn_and_with_training(job, tmp_path, capsys):
    result = evaluated(
        capsys, "--model", job / "run", "--data", job / "test.csv", "--answers", "--out", tmp_path / "a.jsonl"
    )
    rows, given = read(tmp_path / "a.jsonl"), read(job / "test.csv")
    assert [{name: row[name] for name in given[0]} for row in rows] == given
    wanted, predicted = [row["Kind"] for row in rows], [row["prediction"] for row in rows]
    assert [row["correct"] for row in rows] == [a == b for a, b in zip(wanted, predicted, strict=True)]
    assert 0.8 < result["accuracy"] == accuracy_score(wanted, predicted) < 1
    assert result["macro_f1"] == pytest.approx(f1_score(wanted, predicted, average="macro"))
    assert result["confusions"][0] == {"label": "pet", "answer": "old colour", "rows": 4}
    trained = {row["Ticket Text"] for row in read(job / "train.csv")}
    assert 0 < result["rows_in_training_data"] == sum(row["Ticket Text"] in trained for row in rows) < 60
    assert (result["rows"], result["cut_answers"]) == (60, 0)

    seen = {(row["Ticket Text"], row["Kind"]) for row in read(job / "train.csv")}  # which the run did not score
    held_out = write_rows(tmp_path / "b.jsonl", [row for row in given if (row["Ticket Text"], row["Kind"]) not in seen])
    result = evaluated(capsys, "--model", job / "run", "--data", held_out, "--answers")
    assert metrics(job / "run")[-1]["eval_accuracy"] == pytest.approx(result["accuracy"])
    assert summary(job / "run")["final_eval_accuracy"] == pytest.approx(result["accuracy"])
    assert summary(job / "run")["final_eval_loss"] == pytest.approx(result["loss"], rel=1e-4)
    assert f"weights: {result['accuracy']:.1%} ({result['right_rows']} of" in (job / "run/final/README.md").read_text()


def test_evaluate_counts_answers_that_are_cut_and_shows_the_worst_classes(job, capsys):
    run("evaluate", "--model", job / "run", "--data", job / "test.csv", "--answers", "--max-new-tokens", 1)
    printed = capsys.readouterr()
    assert "60 answer(s) hit --max-new-tokens" in printed.err
    assert "Worst classes" in printed.out and "'old colour' answered as" in printed.out


def test_peft_and_exports_give_our_answers_without_being_told_the_system_message(job, tmp_path):
    texts = [row["Ticket Text"] for row in tickets(6, 2)] + ["Quite another thing", "x"]
    ours = nanotrain.load(job / "run", precision="fp32").generate_all(texts, max_new_tokens=10)
    merged = nanotrain.export(job / "run", merge=True, out=tmp_path / "merged")
    assert nanotrain.load(merged, precision="fp32").generate_all(texts, max_new_tokens=10) == ours
    for loader, folder in (
        (peft.AutoPeftModelForCausalLM, job / "run/final"),
        (transformers.AutoModelForCausalLM, merged),
    ):
        model, tokenizer = (
            loader.from_pretrained(folder, dtype=torch.float32),
            transformers.AutoTokenizer.from_pretrained(folder),
        )
        for text, answer in zip(texts, ours, strict=True):
            messages = [{"role": "user", "content": f"Kind of: {text}"}]
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
            assert tokenizer.decode(inputs["input_ids"][0]).count(SYSTEM) == 1
            new = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0, inputs["input_ids"].shape[1] :]
            assert tokenizer.decode(new, skip_special_tokens=True) == answer
        own = tokenizer.apply_chat_template([{"role": "system", "content": "Mine"}, *messages], tokenize=False)
        assert "Mine" in own and SYSTEM not in own


def test_a_run_that_goes_on_from_another_inherits_its_prompts_once(job, tmp_path):
    flags = ["--lora", "--model", job / "run", "--data", job / "train.csv", "--steps", 1, "--lr", 1e-6]
    run("finetune", *flags, "--out", tmp_path / "same")
    for name in ("chat_template.jinja", "nanotrain.json"):
        assert (tmp_path / "same/final" / name).read_text() == (job / "run/final" / name).read_text()
    run("finetune", *flags, "--system", "", "--out", tmp_path / "none")
    assert "Sort" not in (tmp_path / "none/final/chat_template.jinja").read_text()


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_generate_keeps_every_row_and_column_and_reports_those_without_an_answer(job, tmp_path, capsys, suffix):
    rows = [{"Note": note, "Ticket Text": "a saw the cat"} for note in ("=1+1", "-5", "@x", 'a,"b"\nc', "-1+2")]
    rows[1]["Ticket Text"], rows[3]["Ticket Text"] = " ", "cat " * 400
    out = tmp_path / f"out{suffix}"
    run("generate", "--model", job / "run", "--data", write_csv(tmp_path / "new.csv", rows), "--out", out)
    printed, nothing = capsys.readouterr().err, "" if suffix == ".csv" else None
    assert "new.csv, line 3: the prompt is empty" in printed and "new.csv, line 5: the prompt has" in printed
    for row, answer in zip(rows, ["pet", nothing, "pet", nothing, "pet"], strict=True):
        row["prediction"] = answer
        row["Note"] = "'" * (suffix == ".csv" and row["Note"] in ("=1+1", "@x", "-1+2")) + row["Note"]
    found = read(out)
    assert list(found[0]) == ["Note", "Ticket Text", "prediction", "confidence"]
    assert [float(row.pop("confidence") or 0) > 0.5 for row in found] == [True, False, True, False, True]
    assert found == rows
    assert sorted(os.listdir(tmp_path)) == ["new.csv", out.name]


@pytest.mark.parametrize(
    "name,content,flags",
    [
        ("a.txt", "a saw the cat\r\n\r\nran on a hill\r\n", []),
        ("a.csv", "Anything\na saw the cat\nran on a hill\n", []),
        ("a.csv", "Exported 2026-01-02\n\nid;TICKET  text\n1;a saw the cat\n;\n2;ran on a hill\n", []),
        ("a.csv", "id,body\n1,a saw the cat\n2,ran on a hill\n", ["--prompt-column", "body"]),
        ("a.jsonl", '{"prompt": "a saw the cat", "response": "x"}\n{"text": "ran on a hill", "n": [1]}\n', []),
        ("a.json", '[[{"role": "user", "content": "a saw the cat"}, {"role": "assistant", "content": "x"}],\n'
         '[{"role": "user", "content": "ran on a hill"}]]', []),
    ],
)  # fmt: skip
def test_prompts_are_found_in_files_as_people_write_them(job, saved, tmp_path, name, content, flags):
    run("generate", "--model", job / "run", "--data", saved(name, content), *flags, "--out", tmp_path / "out.csv")
    assert [row["prediction"] for row in read(tmp_path / "out.csv")] == ["pet", "place"]


def test_choices_are_always_kept_to(job, base_model, saved, tmp_path, capsys):
    data = ["--data", job / "test.csv"]
    run("generate", "--model", job / "run", *data, "--choices", "auto", "--out", tmp_path / "a.jsonl")
    run("generate", "--model", job / "run", *data, "--out", tmp_path / "b.jsonl")
    chosen = read(tmp_path / "a.jsonl")
    assert [row["prediction"] for row in chosen] == [row["prediction"] for row in read(tmp_path / "b.jsonl")]
    assert all(1 / 3 < row["probability"] <= 1 for row in chosen)
    choices = saved("choices.txt", "\ufeffpet\r\n\r\n place \r\npet\r\n")
    result = evaluated(
        capsys, "--model", base_model, *data, *COLUMNS, "--choices", choices, "--out", tmp_path / "c.csv"
    )
    assert {row["prediction"] for row in read(tmp_path / "c.csv")} <= {"pet", "place"}
    assert result["rows_in_training_data"] is None
    run("generate", "--model", job / "run", "--prompt", "ran on a hill", "--choices", choices)
    assert capsys.readouterr().out == "place\n"
    assert "remembers no labels" in refused(
        capsys, "generate", "--model", base_model, "--prompt", "a", "--choices", "auto"
    )


def killed_while_writing_block(number):
    answers.BLOCK_ROWS, plain, calls = 16, files.write_json, iter(range(1, 100))

    def write_json(path, value):
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        plain(path, value)

    files.write_json = write_json


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_killed_job_goes_on_and_ends_with_the_same_file(job, tmp_path, monkeypatch, capsys, suffix):
    monkeypatch.setattr(answers, "BLOCK_ROWS", 16)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": text} for text in sentences(30) * 2])
    flags = [
        "--model",
        job / "run",
        "--data",
        data,
        "--temperature",
        3,
        "--seed",
        1,
        "--max-new-tokens",
        8,
        "--choices",
        "none",
        "--threads",
        1,
    ]
    whole, out = tmp_path / f"whole{suffix}", tmp_path / f"out{suffix}"
    run("generate", *flags, "--out", whole)
    before = functools.partial(killed_while_writing_block, 3)
    assert Process(tmp_path / "log", "generate", *flags, "--out", out, before=before).wait() == -signal.SIGKILL
    assert not out.exists()
    assert "holds 32 answers for other data" in refused(capsys, "generate", *flags, "--top-k", 2, "--out", out)
    run("generate", *flags, "--out", out)
    assert "Resuming after row 32" in capsys.readouterr().err
    assert out.read_bytes() == whole.read_bytes()
    predictions = [row["prediction"] for row in read(out)]
    assert sum(a != b for a, b in zip(predictions[:30], predictions[30:], strict=True)) > 20


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_job_that_was_stopped_before_there_were_confidences_goes_on_without(
    base_model, tmp_path, monkeypatch, suffix
):
    monkeypatch.setattr(answers, "BLOCK_ROWS", 2)
    data, out = write_rows(tmp_path / "a.jsonl", [{"prompt": text} for text in sentences(5)]), tmp_path / f"b{suffix}"
    flags, append = ["--model", base_model, "--data", data, "--max-new-tokens", 2], answer_files.AnswerFile.append
    with monkeypatch.context() as old:
        old.setattr("nanotrain.jobs.answering.added_columns", lambda has_choices: ["prediction"])
        run("generate", *flags, "--out", tmp_path / f"whole{suffix}")
        old.setattr(
            answer_files.AnswerFile, "append", lambda *given: append(*given) or signal.default_int_handler(0, None)
        )
        assert status_of("generate", *flags, "--out", out) == 130
    (path,) = tmp_path.glob("*/progress.json")
    path.write_text(
        json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "lacks"} | {"version": 1})
    )
    run("generate", *flags, "--out", out)
    assert out.read_bytes() == (tmp_path / f"whole{suffix}").read_bytes()


def test_memory_does_not_grow_with_the_rows(base_model, tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "BLOCK_ROWS", 16)

    def peak(count):
        data = write_csv(
            tmp_path / f"{count}.csv", [{"prompt": f"The {n}", "more": "x" * 50_000} for n in range(count)]
        )
        flags = ["--data", data, "--encoding", "utf-8", "--max-new-tokens", 1, "--out", tmp_path / f"{count}.jsonl"]
        tracemalloc.start()
        run("generate", "--model", base_model, *flags)
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    few = peak(50)
    assert peak(500) < few + 450 * 2000


def test_nothing_is_written_over_and_mistakes_are_named(job, saved, tmp_path, capsys):
    model, data, out = ["--model", job / "run"], saved("a.csv", "text\nthe cat\n"), saved("out.csv", "mine")
    for flags, problem in [
        (["--data", data, "--out", out], "exists already"),
        (["--data", data, "--out", data, "--overwrite"], "the data itself"),
        (["--data", data, "--out", tmp_path / "a.xlsx"], "ends in .jsonl"),
        (["--data", data], "Add --out"),
        (["--prompt", "a", "--out", out], "without --data"),
        (["--data", saved("b.csv", "x,y\n1,2\n"), "--out", tmp_path / "b.jsonl"], "x, y"),
        (["--data", saved("c.csv", "text,Prediction\n1,2\n"), "--out", tmp_path / "c.jsonl"], "a column prediction"),
        (["--prompt", "a", "--choices", saved("one.txt", "pet\n")], "has 1 choice(s)"),
    ]:
        assert problem in refused(capsys, "generate", *model, *flags)
    assert out.read_text() == "mine"
    run("generate", *model, "--data", data, "--out", out, "--overwrite")
    assert list(read(out)[0]) == ["text", "prediction", "confidence"]
    assert "is only text" in refused(capsys, "evaluate", *model, "--data", data, "--answers")


def test_a_newer_progress_file_is_refused(job, tmp_path, capsys):
    folder = tmp_path / f"out.csv{files.PARTIAL}"
    folder.mkdir()
    (folder / "rows").touch()
    files.write_json(folder / "progress.json", {"version": answer_files.VERSION + 1})
    flags = ["--model", job / "run", "--data", job / "test.csv", "--out", tmp_path / "out.csv"]
    assert "Upgrade" in refused(capsys, "generate", *flags)


def test_python_takes_data_frames(job, base_model, tmp_path, capsys):
    frame = pd.read_csv(job / "test.csv")
    result = nanotrain.evaluate(job / "run", frame, answers=True, precision="fp32")
    assert result == evaluated(capsys, "--model", job / "run", "--data", job / "test.csv", "--answers")
    model = nanotrain.load(job / "run", precision="fp32")
    predicted = model.generate_all(frame)
    assert accuracy_score(frame["Kind"], predicted) == result["accuracy"]
    frame.loc[1, "Ticket Text"], predicted[1] = None, None
    assert model.generate_all(frame) == model.generate_all(frame["Ticket Text"]) == predicted
    assert "prompts[1]: the prompt is empty" in capsys.readouterr().err
    assert set(model.generate_all(frame[2:], choices=["mat", "dog"])) <= {"mat", "dog"}
    sampling = {"temperature": 3, "seed": 1, "max_new_tokens": 8}
    assert model.generate_all(["a cat", "a dog"], **sampling)[1] == model.generate("a dog", **sampling)
    assert model.generate_all([]) == []
    assert model.generate_all([{"Ticket Text": "a cat", "ticket text": "a dog"}, "a dog"]) == [
        None,
        model.generate("a dog"),
    ]
    with pytest.raises(nanotrain.UserError, match="call generate"):
        model.generate_all("a cat")

    steps, columns = [], {"prompt_column": "Ticket Text", "response_column": "Kind", "eval_fraction": 0.2}
    done = nanotrain.finetune(
        frame, model=base_model, lora=True, steps=2, out=tmp_path / "run", on_step=steps.append, **columns
    )
    assert (
        done.summary["rows_read"] == 60 and steps[-1].eval_accuracy == done.summary["final_eval_accuracy"] is not None
    )


def test_a_result_that_was_copied_away_still_knows_its_prompts(job, tmp_path, capsys):
    shutil.copytree(job / "run/final", tmp_path / "copy")
    here, there = (
        evaluated(capsys, "--model", m, "--data", job / "test.csv", "--answers")
        for m in (job / "run", tmp_path / "copy")
    )
    assert there["rows_in_training_data"] is None and there["accuracy"] == here["accuracy"]


@pytest.mark.parametrize("flags", [[], ["--prompt-column", "Ticket Text"]])
def test_columns_that_training_never_read_stay_out_of_the_prompt(job, tmp_path, capsys, flags):
    rows = tickets(6, 2)
    others = {"input": "red", "context": "hill", "system": "Windows 11", "tools": "drill", "messages": "3"}
    found = []
    for name, table in {"clean": rows, "wide": [row | others for row in rows]}.items():
        given = ["--model", job / "run", "--data", write_csv(tmp_path / f"{name}.csv", table), *flags]
        run("generate", *given, "--choices", "auto", "--out", tmp_path / f"{name}.jsonl")
        assert "6 row(s) have their prompt from ticket_text." in capsys.readouterr().err
        found.append(([row["probability"] for row in read(tmp_path / f"{name}.jsonl")], evaluated(capsys, *given)))
    assert found[0] == found[1]


def test_a_column_that_training_read_joins_the_prompt(base_model, tmp_path, capsys):
    data = write_rows(tmp_path / "a.jsonl", [{"question": "a", "context": "b", "say": "c"}])
    columns = ["--prompt-column", "question", "--response-column", "say"]
    run("finetune", "--lora", "--model", base_model, "--data", data, *columns, "--steps", 1, "--out", tmp_path / "run")
    run("generate", "--model", tmp_path / "run", "--data", data, "--max-new-tokens", 1, "--out", tmp_path / "b.csv")
    assert "have their prompt from question, context" in capsys.readouterr().err


def test_only_a_whole_file_of_one_column_has_its_prompts_there(job, saved, tmp_path, capsys):
    generate = ["generate", "--model", job / "run", "--out", tmp_path / "out.jsonl", "--overwrite", "--data"]
    run(
        *generate, write_rows(tmp_path / "a.jsonl", [{"id": 3}, {"id": 1, "Ticket Text": "a a a cat"}, {"Kind": "pet"}])
    )
    assert [row["prediction"] for row in read(tmp_path / "out.jsonl")] == [None, "pet", None]
    assert "--prompt-column column_1" in refused(capsys, *generate, saved("bare.csv", "a cat\na hill\n"))
    run(*generate, saved("named.csv", "Message\na hill\n"))
    doubtful = saved("late.csv", "Message\na cat\na hill\nQuestion\na red\n")
    assert "3 lines above it may be prompts" in refused(capsys, *generate, doubtful)
    run(*generate, doubtful, "--prompt-column", "Message")
    assert len(read(tmp_path / "out.jsonl")) == 4


def test_evaluate_spares_a_stopped_job_and_the_choices_and_says_what_it_cannot_know(job, saved, tmp_path, capsys):
    out, evaluate = tmp_path / "out.csv", ["--model", job / "run", "--answers", "--data", job / "test.csv"]

    def stop(name):
        with pytest.raises(KeyError), answer_files.writing(out, ["a"], answer_files.Progress(name, 0), True) as file:
            file.append([{"a": 1}])
            raise KeyError

    stop("some generate")
    assert "holds 1 answers for other data" in refused(capsys, "evaluate", *evaluate, "--out", out)
    stop(answer_files.NOT_RESUMED)
    assert evaluated(capsys, *evaluate, "--out", out, "--prompt-format", "Q: {prompt}")["rows_in_training_data"] is None
    assert len(read(out)) == 60
    choices = saved("choices.csv", "pet\nplace\n")
    assert "or the choices" in refused(
        capsys, "evaluate", *evaluate, "--choices", choices, "--out", choices, "--overwrite"
    )
    unlabelled = saved("new.csv", "ID,Ticket Text\n1,a cat\n")
    assert "'Kind', which the model was trained on" in refused(capsys, "evaluate", *evaluate[:-1], unlabelled)


def test_python_takes_the_cells_that_data_frames_hold(job, tmp_path):
    model, text = nanotrain.load(job / "run", choices=iter(LABELS.values())), "a a a cat"
    odd = {"Ticket Text": text, "vector": np.zeros(3), "gap": pd.NA, "price": Decimal("1.10")}
    turns = {"messages": np.array([{"role": "user", "content": text}])}
    assert model.generate_all([odd, turns]) == model.generate_all(pd.DataFrame([odd, odd])) == ["pet", "pet"]
    assert None not in model.generate_all(pd.Series([text, 42]))
    numbered = pd.DataFrame({"Ticket Text": [text] * 3, "Kind": [1, 0, None], "weight": [0.5, None, 2]})
    assert nanotrain.evaluate(job / "run", numbered, answers=True, choices=[0, 1])["accuracy"] == 0.5
