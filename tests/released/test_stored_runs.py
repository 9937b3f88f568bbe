"""What a release wrote must open for good. Never change a folder in stored/: write_stored.py adds the next one.

A release's commands.json holds the command line of each of its runs, and what that release made of the run.
"""

import json
from pathlib import Path

import pytest
import torch
from commands import metrics, summary, weights
from released.surface import RELEASES, STORED, assert_metrics, copy_here, read_json, refusal, run

RECORDS = {release: read_json(STORED / release / "commands.json") for release in RELEASES}
# Processors round differently.
TOLERANCES = {"lr": 1e-9, "loss": 1e-4, "eval_loss": 1e-4, "grad_norm": 1e-3}
# Some kernels round the activations to int8 too, and others do not.
INT8_TOLERANCES = {"lr": 1e-9, "loss": 2e-3, "eval_loss": 2e-3, "grad_norm": 5e-2}
_OF_PAIRS = [start + name for start in ("", "eval_") for name in ("margin", "chosen_reward", "rejected_reward")]
OBJECTIVE_TOLERANCES = TOLERANCES | dict.fromkeys([*_OF_PAIRS, "kl"], 1e-3) | {"reward_std": 1e-9}
ONE_MORE_STEP = "--stop-after-minutes 1e-9"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def each(kind, only=None):
    cases = []
    for release, record in RECORDS.items():
        for name, stored in record[kind].items():
            if only is None or name in only:
                cases.append(pytest.param(release, stored, id=f"{release}-{name}"))
    return pytest.mark.parametrize("release, stored", cases)


def files_in(folder):
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock"]
    return {path: path.read_bytes() for path in paths}


def key_paths(value, prefix=""):
    """Such as settings.lr and sources.name."""
    found = set()
    if isinstance(value, dict):
        for key, item in value.items():
            found.add(prefix + key)
            found |= key_paths(item, f"{prefix}{key}.")
    elif isinstance(value, list):
        for item in value:
            found |= key_paths(item, prefix)
    return found


def assert_ends_as_if_left_alone(stored):
    out = Path(stored["out"])
    is_int8 = stored["settings"].get("base_precision") == "int8"
    if stored["settings"].get("objective", "sft") == "sft":
        assert_metrics(out, stored["metrics"], INT8_TOLERANCES if is_int8 else TOLERANCES)
    else:  # margins and GRPO's loss begin at 0
        assert_metrics(out, stored["metrics"], OBJECTIVE_TOLERANCES, near_zero=1e-5)
    settings = summary(out)["settings"]
    assert {key: settings[key] for key in stored["settings"]} == stored["settings"]
    state_precision = stored["settings"].get("state_precision", "fp32")
    dtypes = {tensor.dtype for tensor in weights(out / "final").values()}
    assert dtypes == {torch.bfloat16 if state_precision == "bf16" else torch.float32}


def assert_scores_as_it_did(model, stored):
    result = json.loads(run(f"evaluate --model {model} {stored['evaluate']['flags']}").out)
    for key, value in stored["evaluate"]["result"].items():
        if isinstance(value, str):  # a chat template is named after the folder that it was read from
            value = value.replace(stored["out"], str(model))
        assert result[key] == (pytest.approx(value, rel=1e-4) if isinstance(value, float) else value), key


@each("stopped")
def test_the_same_command_resumes_a_stopped_run(release, stored):
    copy_here(release)
    printed = run(stored["command"]).err
    assert "Resuming from" in printed and "Tokenizing" not in printed
    assert_ends_as_if_left_alone(stored)


@each("stopped", only=["python-stdlib", "llama-guanaco"])
def test_a_run_keeps_its_recipes_old_values_through_a_second_stop(release, stored):
    copy_here(release)
    run(f"{stored['command']} {ONE_MORE_STEP}")
    assert len(metrics(Path(stored["out"]))) == 2
    assert "Resuming from" in run(stored["command"]).err
    assert_ends_as_if_left_alone(stored)


@each("stopped", only=["pretrain", "lora"])
def test_another_rate_does_not_resume_a_stopped_run(release, stored):
    copy_here(release)
    before = files_in(stored["out"])
    assert "--lr" in refusal(f"{stored['command']} --lr 0.123")
    assert files_in(stored["out"]) == before


@each("stopped", only=["pretrain", "lora", "all-weights"])
def test_a_checkpoint_loads_as_a_model(release, stored):
    copy_here(release)
    printed = run(f"evaluate --model {stored['out']}/checkpoints/step-1 --data examples.jsonl --json").out
    assert json.loads(printed)["rows"] == 8


@each("finished")
def test_the_same_command_leaves_a_finished_run_alone(release, stored):
    copy_here(release)
    before = files_in(".")
    assert "has finished" in run(stored["command"]).err
    assert files_in(".") == before


@each("finished")
def test_a_finished_run_can_be_extended(release, stored):
    copy_here(release)
    out = Path(stored["out"])
    assert "Resuming from" in run(f"{stored['command']} {stored['extend']['flags']}").err
    assert_metrics(out, stored["extend"]["result"], TOLERANCES)
    assert summary(out)["steps"] == 6 and weights(out / "final")


@each("finished")
def test_a_result_scores_and_speaks_as_it_did(release, stored):
    copy_here(release)
    assert_scores_as_it_did(stored["out"], stored)
    outcome = run(f"generate --model {stored['out']} {stored['generate']['flags']}")
    assert outcome.out == stored["generate"]["result"]
    assert "have changed" not in outcome.err  # an adapter knows its base by a fingerprint


@each("finished")
def test_a_result_is_exported(release, stored):
    copy_here(release)
    merge = "--merge" if "--lora" in stored["command"] else ""
    run(f"export --model {stored['out']} {merge} --out exported")
    assert Path("exported/model.safetensors").is_file()
    assert_scores_as_it_did("exported", stored)


@pytest.mark.parametrize("release", RELEASES)
def test_a_prepared_folder_trains_as_its_text_did(release):
    copy_here(release)
    Path("text.txt").unlink()
    stored = RECORDS[release]["stopped"]["pretrain"]
    run(stored["command"].replace("text.txt", "prepared").replace(stored["out"], "new"))
    assert_metrics("new", stored["metrics"], TOLERANCES)


@pytest.mark.parametrize("job", ["pretrain", "lora", "all-weights"])
def test_a_new_run_records_all_that_released_ones_did(job):
    copy_here(RELEASES[-1])
    stored = RECORDS[RELEASES[-1]]["finished"][job]
    run(stored["command"].replace(f"--out {stored['out']}", "--out new"))
    new = Path("new")
    assert (new / "loss.png").is_file()
    for release in RELEASES:
        old = STORED / release / stored["out"]
        assert key_paths(summary(old)) <= key_paths(summary(new))
        assert all(line.keys() >= metrics(old)[0].keys() for line in metrics(new))
        assert {path.name for path in (old / "final").iterdir()} <= {path.name for path in (new / "final").iterdir()}
