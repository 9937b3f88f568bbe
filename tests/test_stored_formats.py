"""What released versions wrote must open for good. Never change a folder in stored/: add one for a new version.

Each holds a prepared folder, two runs that stopped after a step, and the metrics of the same runs left alone.
"""

import json
import shutil
from pathlib import Path

import pytest
from commands import assert_same_run, metrics, run

from nanotrain.resolve import _is_from_release_1

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir()))
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "stored"))
    return json.loads(Path("uninterrupted.json").read_text())


def assert_metrics(out, expected):
    for line, wanted in zip(metrics(Path(out)), expected, strict=True):
        for key, value in wanted.items():
            assert line[key] == (value and pytest.approx(value, rel=1e-4))  # processors round differently


@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_a_stopped_run_goes_on(expected, capsys, command):
    run(command, "--recipe", f"{command}.toml", "--out", command)
    printed = capsys.readouterr().err
    assert "Resuming from" in printed and "Tokenizing" not in printed
    assert_metrics(command, expected[command])


def test_a_prepared_folder_gives_the_run_that_its_text_gives(expected):
    run("pretrain", "--recipe", "pretrain.toml", "--out", "from-text")
    Path("text.txt").unlink()
    run("pretrain", "--recipe", "pretrain.toml", "--data", "prepared", "--out", "from-tokens")
    assert_same_run(Path("from-tokens"), Path("from-text"))


def test_checkpoints_load_as_models(expected, capsys):
    run("evaluate", "--model", "finetune/checkpoints/step-1", "--data", "examples.jsonl", "--json")
    assert json.loads(capsys.readouterr().out)["rows"] == 8


def test_a_run_of_release_1_is_known_as_one_after_it_has_gone_on(expected):
    was_old = _is_from_release_1(Path("pretrain"))
    run("pretrain", "--recipe", "pretrain.toml", "--out", "pretrain")
    run("pretrain", "--recipe", "pretrain.toml", "--out", "new")
    assert was_old == _is_from_release_1(Path("pretrain")) and not _is_from_release_1(Path("new"))
