"""The Python functions, on what a release stored."""

import os
from pathlib import Path

import pytest
from commands import metrics, summary
from released.surface import STORED, assert_metrics, copy_here, python, read_json

import nanotrain

FUNCTIONS = ("pretrain", "finetune", "generate", "load", "evaluate", "export")
RECORD = read_json(STORED / "0.2" / "commands.json")
SMALL = {"device": "cpu", "precision": "fp32", "batch_size": 2, "steps": 4}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_here("0.2")


def test_the_functions_are_not_hidden_by_the_modules_of_their_names():
    program = f"import nanotrain, nanotrain.__main__; print(all(callable(getattr(nanotrain, n)) for n in {FUNCTIONS}))"
    assert python("-c", program).out == "True\n"


def test_pretrain_resumes_a_commands_run_and_reports_its_steps(stored):
    steps = []
    out = Path("stopped/pretrain")
    settings = {"model": "shape.json", "seq_len": 16, "eval_fraction": 0.1, "lr": 1e-2, "out": out}
    run = nanotrain.pretrain("text.txt", on_step=steps.append, **settings, **SMALL)

    assert isinstance(run, nanotrain.Run)
    assert (run.out, run.final, run.summary) == (out, out / "final", summary(out))
    assert os.fspath(run) == str(out)
    expected = [{"loss": line["loss"]} for line in RECORD["stopped"]["pretrain"]["metrics"]]
    assert_metrics(out, expected, {"loss": 1e-4})
    for step, line in zip(steps, metrics(out)[1:], strict=True):
        assert isinstance(step, nanotrain.Step)
        assert all(getattr(step, name) == line[name] for name in line)
    assert all(callable(getattr(nanotrain, name)) for name in FUNCTIONS)


def test_finetune_takes_rows_and_a_stopped_run_has_no_result(stored):
    rows = [{"instruction": f"Say {word}.", "response": word} for word in ("cat", "dog", "mat", "hill")]
    settings = {"model": "finished/pretrain", "lora": True, "out": "new", **SMALL}
    stopped = nanotrain.finetune(rows, eval_data="examples.jsonl", stop_after_minutes=1e-9, **settings)
    assert (stopped.out, stopped.final, stopped.summary) == (Path("new"), None, None)

    run = nanotrain.finetune(rows, eval_data="examples.jsonl", **settings)
    assert run.summary["steps"] == 4
    assert isinstance(nanotrain.load(run), nanotrain.Model)
    assert all(callable(getattr(nanotrain, name)) for name in FUNCTIONS)


def test_a_model_speaks_as_the_command_did(stored):
    expected = RECORD["finished"]["lora"]["generate"]["result"].removesuffix("\n")
    settings = {"device": "cpu", "precision": "fp32"}
    assert nanotrain.generate("finished/lora", "The cat", max_new_tokens=6, **settings) == expected
    model = nanotrain.load(Path("finished/lora"), **settings)
    assert model.generate("The cat", max_new_tokens=6) == expected
    assert model.generate([{"role": "user", "content": "The cat"}], max_new_tokens=6) == expected
    assert "".join(model.stream("The cat", max_new_tokens=6)) == expected
    assert all(callable(getattr(nanotrain, name)) for name in FUNCTIONS)


def test_a_wrong_setting_raises_a_user_error(stored):
    with pytest.raises(nanotrain.UserError, match="no_such_setting"):
        nanotrain.pretrain("text.txt", no_such_setting=1)
