"""Losses that explode or end higher, and noisy ones that do neither."""

import json
import re

import numpy as np
import pytest
import torch
from commands import refused, run, sentences, status_of, summary, write_rows
from tiny import load_theirs

import nanotrain
from nanotrain.common.files import with_checksum
from nanotrain.data import Loader
from nanotrain.train.state import Trend

AFTER_ONE_STEP = ["--stop-after-minutes", 1e-9]
NOISE = {
    "one row in five is hard": lambda draw, count: 3.0 * (draw.random(count) < 0.2),
    "two sources": lambda draw, count: np.where(draw.random(count) < 0.5, 1, 6) + draw.normal(0, 0.3, count),
    "a heavy tail": lambda draw, count: draw.lognormal(0, 1, count),
}


def trend_of(losses):
    trend = Trend()
    for step, loss in enumerate(losses, 1):
        trend.add(step, float(loss))
    return trend


@pytest.mark.parametrize("noise", NOISE.values(), ids=NOISE)
def test_noise_is_no_explosion_and_does_not_hide_one(noise):
    for seed in range(3):
        losses = noise(np.random.default_rng(seed), 2000)
        losses[1950:] += 12
        assert 1950 < trend_of(losses).explosion.step <= 1960


def test_a_lucky_start_does_not_make_later_hard_rows_an_explosion():
    assert trend_of([*[1] * 25, *[1, 6] * 100, *[6] * 12]).explosion is None


@pytest.mark.parametrize("steps", [100, 191, 199, 300])
def test_a_collapse_that_stays_below_the_start_is_an_explosion_and_a_spike_is_not(steps):
    falling = [3 + 6 * 0.9**step for step in range(steps)]
    assert trend_of([*falling, 20, 9, 6, 4, *[3] * 20]).explosion is None
    explosion = trend_of([*falling, *[7] * 20]).explosion
    assert (explosion.step, explosion.before, explosion.after) == (steps + 10, pytest.approx(3, abs=0.01), 7)


@pytest.mark.parametrize("held_out", [0, 0.2])
@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_an_explosion_is_told_early_at_the_end_and_in_the_summary(
    tmp_path, pretraining, finetuning, capsys, command, held_out
):
    arguments = pretraining if command == "pretrain" else [*finetuning[:4], "--batch-size", 4]
    arguments += ["--lr", 3, "--warmup", 0, "--steps", 8, "--eval-fraction", held_out, "--log-every", 100]
    assert status_of(command, *arguments, "--out", tmp_path / "whole") == 2
    printed, warnings = capsys.readouterr().err, summary(tmp_path / "whole")["warnings"]
    assert "warning: the loss exploded" in printed.partition("Result")[0] and summary(tmp_path / "whole")["steps"] == 8
    assert len(warnings) == 2 and printed.endswith(f"{warnings[1]}\n")
    assert summary(tmp_path / "whole")["failure"] == warnings[1] and (tmp_path / "whole/final").is_dir()
    if held_out:
        return
    for _ in range(5):
        run(command, *arguments, *AFTER_ONE_STEP, "--out", tmp_path / "out")
    for _ in range(2):  # the second finds it finished
        capsys.readouterr()
        assert status_of(command, *arguments, "--out", tmp_path / "out") == 2
        assert warnings[0] in capsys.readouterr().err and summary(tmp_path / "out")["warnings"] == warnings


def test_a_run_that_ends_worse_gives_the_losses_that_transformers_finds(tmp_path, pretraining, base_model, monkeypatch):
    drawn, at = {}, Loader.at
    monkeypatch.setattr(Loader, "at", lambda self, position: drawn.setdefault(position, at(self, position)))
    flags = ["--model", base_model, "--lr", 0.01, "--steps", 2, "--eval-fraction", 0, "--precision", "fp32"]
    assert status_of("pretrain", *pretraining, *flags, "--out", tmp_path / "out") == 2
    ids = torch.from_numpy(np.stack([drawn[position].rows[0].tokens for position in range(16)]).astype(np.int64))
    before, after = (load_theirs(path)(ids, labels=ids).loss.item() for path in (base_model, tmp_path / "out/final"))
    (warning,) = summary(tmp_path / "out")["warnings"]
    assert "ended worse than it began" in warning
    assert list(map(float, re.findall(r"\d\.\d+", warning))) == pytest.approx([before, after], abs=1e-3)


def test_a_memorized_text_is_not_blamed_on_the_rate(tmp_path, pretraining):
    (text := tmp_path / "same.txt").write_text("one two " * 400)
    flags = ["--eval-data", pretraining[1], "--lr", 0.01, "--steps", 20, "--out", tmp_path / "out"]
    run("pretrain", "--data", text, *pretraining[2:], *flags)
    (warning,) = summary(tmp_path / "out")["warnings"]
    assert "memorized" in warning and "--lr" not in warning


@pytest.mark.parametrize("lr", [1e-6, 1e-3])
def test_rows_of_very_different_losses_one_at_a_time_raise_no_alarm(tmp_path, finetuning, capsys, lr):
    texts = [f"#{number}@" if number % 4 else " ".join(sentences(8, number)) for number in range(60)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    flags = ["--lora", "--batch-size", 1, "--steps", 40, "--lr", lr, "--eval-fraction", 0]
    run("finetune", *finetuning[:2], "--data", rows, *flags, "--out", tmp_path / "out")
    assert summary(tmp_path / "out")["warnings"] == [] and "warning" not in capsys.readouterr().err


def as_version_2(checkpoint, **changes):
    content = json.loads((checkpoint / "state.json").read_text()) | {"version": 2}
    del content["state"]["trend"]
    content["state"] |= changes
    (checkpoint / "state.json").write_text(json.dumps(with_checksum(content)))


def test_an_easy_first_batch_is_not_taken_for_the_start_of_an_older_fine_tune(tmp_path, finetuning):
    out = tmp_path / "out"
    arguments = [*finetuning, "--eval-fraction", 0, "--out", out]
    run("finetune", *arguments, *AFTER_ONE_STEP)
    as_version_2(out / "checkpoints/step-1", initial={})
    write_rows(out / "metrics.jsonl", [{"step": 1, "loss": 0.1}])
    run("finetune", *arguments)
    assert summary(out)["warnings"] == []


def test_a_run_saved_without_a_trend_is_judged_from_its_log(tmp_path, pretraining):
    arguments = [*pretraining, "--lr", 3, "--warmup", 0, "--eval-fraction", 0, "--out"]
    assert status_of("pretrain", *arguments, tmp_path / "whole") == 2
    for _ in range(2):
        run("pretrain", *arguments, tmp_path / "out", *AFTER_ONE_STEP)
    as_version_2(tmp_path / "out/checkpoints/step-2")
    assert status_of("pretrain", *arguments, tmp_path / "out") == 2
    assert summary(tmp_path / "out")["warnings"] == summary(tmp_path / "whole")["warnings"] != []


def test_a_run_that_failed_is_not_pushed_then_or_later(tmp_path, finetuning, hub, online):
    for _ in range(2):
        printed = online(2, "finetune", *finetuning, "--lr", 3, "--push", "me/mine", "--out", tmp_path / "out")
        assert "the run failed" in printed and not hub.repositories["me/mine"]


def test_new_data_for_a_finished_run_needs_more_steps(tmp_path, finetuning, capsys):
    arguments = [*finetuning, "--out", tmp_path / "out"]
    run("finetune", *arguments)
    run("finetune", *arguments, "--allow-new-data")  # nothing is new
    write_rows(finetuning[3], [{"prompt": text, "response": "Red."} for text in sentences(20, 5)])
    assert "--extend" in refused(capsys, "finetune", *arguments, "--allow-new-data")
    run("finetune", *arguments, "--allow-new-data", "--extend", "--steps", 8)
    assert summary(tmp_path / "out")["steps"] == 8


def test_a_run_knows_the_rows_of_the_runs_that_it_went_on_from(tmp_path, finetuning):
    later = write_rows(tmp_path / "later.jsonl", [{"prompt": text, "response": "Red."} for text in sentences(9, 5)])
    run("finetune", *finetuning, "--out", tmp_path / "first")
    run("finetune", *finetuning[4:], "--model", tmp_path / "first", "--data", later, "--out", tmp_path / "second")
    found = nanotrain.evaluate(tmp_path / "second", [finetuning[3], later], answers=True, max_new_tokens=2)
    assert found["rows_in_training_data"] == found["rows"] == 33
    merged = nanotrain.export(tmp_path / "first", merge=True, out=tmp_path / "merged")
    run("finetune", *finetuning[4:], "--model", merged, "--data", later, "--out", tmp_path / "third")
    assert (
        nanotrain.evaluate(tmp_path / "third", later, answers=True, max_new_tokens=2)["rows_in_training_data"] is None
    )
