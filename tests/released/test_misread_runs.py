"""Runs that release 0.3 began on data which it read wrongly: with a test file, and in the wrong encoding."""

from pathlib import Path

import pytest
from commands import metrics, summary
from released.surface import copy_here, refusal, run


@pytest.fixture(autouse=True)
def stored_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_here("0.3")
    copy_here("misread")


@pytest.mark.parametrize("command, steps", [("finetune", 6), ("pretrain", 4)])
def test_a_resume_says_that_the_data_is_read_otherwise_and_can_go_on(command, steps):
    out = Path("misread", command)
    line, first = f"{command} --out {out} --device cpu", metrics(out)
    tokenizer = (out / "checkpoints/step-1/tokenizer.json").read_text()
    message = refusal(line)
    assert "an earlier release read them" in message and "--allow-new-data" in message

    printed = run(f"{line} --allow-new-data --stop-after-minutes 1e-9").err
    assert "Resuming from" in printed and "the first 1 steps were taken on other data" in printed
    assert "other data" not in run(line).err
    assert metrics(out)[:1] == first and summary(out)["steps"] == steps
    assert (out / "final/tokenizer.json").read_text() == tokenizer
    if command == "finetune":
        assert summary(out)["rows_read"] == 5 and summary(out)["best_step"] > 1


def test_new_data_allows_no_other_change():
    assert "--lr was" in refusal("finetune --out misread/finetune --allow-new-data --lr 0.5")


def test_data_that_is_refused_now_names_the_way_on():
    Path("misread/rows/train-a09b74b3.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}')
    assert "An earlier release began the run" in refusal("finetune --out misread/finetune")
