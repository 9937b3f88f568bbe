"""What `nanotrain` exports, the console command, --help, and the chat."""

import dataclasses
import io
import subprocess
import sys

import datasets
import pytest
from commands import assert_same_run, metrics, refused, run, sentences, write_rows
from shared_data import ROOT

import nanotrain
from nanotrain import __main__ as console_command
from nanotrain.config.settings import flag
from nanotrain.inference.answers import Answerer

ROWS = [{"instruction": a, "response": b} for a, b in zip(sentences(12, 1), sentences(12, 2), strict=True)]


def test_pretrain_is_the_command_with_a_callback(tmp_path, pretraining):
    run("pretrain", *pretraining, "--out", tmp_path / "command")
    seen, flags = [], {"model": pretraining[3], "seq_len": 32, "batch_size": 4, "steps": 6, "out": tmp_path / "out"}
    assert nanotrain.pretrain([pretraining[1]], stop_after_minutes=1e-9, on_step=seen.append, **flags).final is None
    result = nanotrain.pretrain(pretraining[1], on_step=seen.append, **flags)
    assert_same_run(result.out, tmp_path / "command")
    absent = dict.fromkeys(["eval_accuracy", "pair_accuracy", "eval_pair_accuracy", "reward", "eval_reward"])
    assert list(map(dataclasses.asdict, seen)) == [line | absent for line in metrics(result.out)]
    assert result.final == tmp_path / "out/final" and result.summary["steps"] == 6


@pytest.mark.parametrize("form", [list, iter, datasets.Dataset.from_list])
def test_rows_train_as_their_file_does_and_resume(tmp_path, base_model, form):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    run("finetune", "--model", base_model, "--data", data, "--lora", "--steps", 3, "--out", tmp_path / "command")
    for limit in (1e-9, None):
        flags = {"model": base_model, "lora": True, "steps": 3, "stop_after_minutes": limit, "out": tmp_path / "out"}
        nanotrain.finetune(form(ROWS), **flags)
    assert_same_run(tmp_path / "out", tmp_path / "command")


def test_load_and_generate_give_the_commands_text(tmp_path, base_model, capsys):
    tuned = nanotrain.finetune(ROWS, model=base_model, lora=True, steps=2, out=tmp_path / "out")
    flags = {"max_new_tokens": 9, "temperature": 0.9, "seed": 4}
    run("generate", "--model", tuned.out, "--prompt", "A cat", *(f"--{key}={value}" for key, value in flags.items()))
    expected, model = capsys.readouterr().out[:-1], nanotrain.load(tuned)
    assert expected and nanotrain.generate(tuned.final, "A cat", **flags) == expected
    assert "".join(model.stream([{"role": "user", "content": "A cat"}], **flags)) == expected
    with pytest.raises(nanotrain.UserError, match="Give it to load"):
        model.generate("A cat", device="cpu")


@pytest.mark.parametrize(
    "data,flags,message",
    [
        (ROWS, {"learning_rate": 1}, "Did you mean lr="),
        (ROWS, {"steps": "many"}, "must be a whole number"),
        (ROWS, {"lr": -1}, "above 0"),
        ([], {}, "empty"),
        (3, {}, "Give a path"),
        (["Once\nupon a time"], {}, "as a row"),
        (ROWS, {"on_step": 3}, "a function"),
        ({"train": ROWS}, {}, "one split"),
        ([ROWS[0], "a.jsonl"], {}, "mixes"),
        ([{"text": object()}], {}, "row 1 of data"),
    ],
)
def test_mistakes_raise_a_user_error(data, flags, message):
    with pytest.raises(nanotrain.UserError, match=message):
        nanotrain.finetune(data, **flags)


def test_importing_is_quick_and_the_names_are_the_promised_ones():
    code = "import nanotrain, sys; print(sorted({'torch', 'numpy'} & sys.modules.keys()), nanotrain.__all__)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    names = "Answer Model Run Step Trainer UserError __version__ evaluate export finetune generate load pretrain"
    assert printed == f"[] {names.split()}\n"


@pytest.mark.parametrize("name", console_command.COMMANDS)
def test_the_console_command_lists_it_and_its_help_has_every_flag(monkeypatch, capsys, name):
    for arguments in ([], [name, "--help"]):
        monkeypatch.setattr(sys, "argv", ["nanotrain", *arguments])
        assert console_command.main() == 0
    printed = capsys.readouterr().out
    assert f"\n  {name} " in printed
    for key in console_command.COMMANDS[name].flags():
        assert f"\n  {'RUN' if (name, key) == ('compare', 'runs') else flag(key)}" in printed


@pytest.mark.parametrize(
    "typed,meant", [("--batchsize", "--batch-size"), ("--learning_rate=1", "--lr"), ("--no-recomput", "--no-recompute")]
)
def test_a_mistyped_flag_suggests_the_right_one(capsys, typed, meant):
    assert f"Did you mean {meant}?" in refused(capsys, "pretrain", typed, 4)


def test_a_chat_remembers_starts_again_and_drops_what_no_longer_fits(base_model, monkeypatch, capsys):
    asked, stream = [], Answerer.stream
    monkeypatch.setattr(Answerer, "stream", lambda own, chat: asked.append(list(chat.messages)) or stream(own, chat))
    lines = ["A cat", "", "A dog", "/new", "A mat", "x" * 300, "x" * 200]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    run("generate", "--model", base_model, "--template", "instruction", "--max-new-tokens", 5)
    printed = capsys.readouterr()
    assert [len(messages) for messages in asked] == [1, 3, 1, 1, 1]
    assert printed.out.startswith(asked[1][1]["content"] + "\n") and printed.err.count("error: the prompt has") == 1
