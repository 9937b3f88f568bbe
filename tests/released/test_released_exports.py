"""The names that `nanotrain` exports. A release may add to them, and never takes one away."""

import dataclasses
import inspect
import os
from pathlib import Path

import pytest
from commands import metrics, summary
from released.surface import STORED, assert_metrics, copy_here, python, read_json

import nanotrain

EXPORTS = {"Model", "Run", "Step", "UserError", "__version__", "finetune", "generate", "load", "pretrain"}
EXPORTS |= {"evaluate", "export"}
FUNCTIONS = ("pretrain", "finetune", "generate", "load", "evaluate", "export")
STEP_FIELDS = {"step", "tokens", "loss", "lr", "grad_norm", "tokens_per_s", "eval_loss"}
RECORD = read_json(STORED / "0.2" / "commands.json")
# The parameters that may be given by position, those that must be given, and those that are named only.
SIGNATURES = {
    "pretrain": (["data"], [], ["eval_data", "on_step"]),
    "finetune": (["data"], [], ["eval_data", "on_step"]),
    "load": (["model"], ["model"], []),
    "generate": (["model", "prompt"], ["model", "prompt"], []),
    "Model.generate": (["self", "prompt"], ["self", "prompt"], []),
    "evaluate": (["model", "data"], ["model", "data"], []),
    "export": (["model"], ["model"], []),
    "Model.generate_all": (["self", "prompts"], ["self", "prompts"], []),
    "Model.stream": (["self", "prompt"], ["self", "prompt"], []),
}
SMALL = {"device": "cpu", "precision": "fp32", "batch_size": 2, "steps": 4}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_here("0.2")


def test_every_name_is_exported():
    assert set(nanotrain.__all__) >= EXPORTS
    assert all(hasattr(nanotrain, name) for name in nanotrain.__all__)
    assert issubclass(nanotrain.UserError, Exception)
    assert tuple(map(int, nanotrain.__version__.split(".")[:2])) >= (0, 2)


def test_the_functions_are_not_hidden_by_the_modules_of_their_names():
    program = f"import nanotrain, nanotrain.__main__; print(all(callable(getattr(nanotrain, n)) for n in {FUNCTIONS}))"
    assert python("-c", program).out == "True\n"


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_that_fitted_still_fits(name):
    positional, required, named = SIGNATURES[name]
    function = nanotrain
    for part in name.split("."):
        function = getattr(function, part)
    signature = inspect.signature(function)
    assert list(signature.bind(*positional).arguments) == positional
    assert list(signature.bind(*required).arguments) == required
    signature.bind(**dict.fromkeys([*positional, *named, "seed"]))  # a flag's name is a keyword
    for optional in {*positional, *named} - set(required):
        assert signature.parameters[optional].default is None


def test_run_and_step_keep_their_fields():
    assert {field.name for field in dataclasses.fields(nanotrain.Run)} >= {"out", "final", "summary"}
    assert {field.name for field in dataclasses.fields(nanotrain.Step)} >= STEP_FIELDS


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
        assert all(getattr(step, name) == line[name] for name in STEP_FIELDS)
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
