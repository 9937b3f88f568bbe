"""Stopping, going on, and what is refused in a folder that holds a run."""

import functools
import json
import os
import shutil
import signal
import time

import pytest
from commands import assert_same_run, metrics, refused, run, summary, write_shape, write_text
from processes import Process

from nanotrain.common.files import with_checksum
from nanotrain.data.datasets.loader import Loader
from nanotrain.train.trainer import Trainer

AFTER_ONE_STEP = ["--stop-after-minutes", 1e-9]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def signal_in_step(step, *numbers):
    """As under `2>&1 | tee`, whatever reads the messages is gone by then."""
    real = Trainer.forward_backward
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

    def launch(trainer, *rest):
        for number in numbers * (trainer.state.step + 1 == step):
            reader, writer = os.pipe()
            os.close(reader)
            os.dup2(writer, 2)
            signal.raise_signal(number)
        return real(trainer, *rest)

    Trainer.forward_backward = launch


@pytest.fixture
def whole(tmp_path, pretraining):
    run("pretrain", *pretraining, "--out", tmp_path / "whole")
    return tmp_path / "whole"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("number", [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")])
def test_a_signal_finishes_the_step_and_saves(tmp_path, pretraining, whole, out, number):
    before = functools.partial(signal_in_step, 3, number)
    assert Process(tmp_path / "log", "pretrain", *pretraining, "--out", out, before=before).wait() == 128 + number
    assert "step-3" in saved(out) and not (out / "final").exists()
    run("pretrain", *pretraining, "--out", out)
    assert_same_run(out, whole)


def test_a_second_signal_exits_at_once(tmp_path, pretraining, out):
    before = functools.partial(signal_in_step, 1, signal.SIGTERM, signal.SIGINT)
    assert Process(tmp_path / "log", "pretrain", *pretraining, "--out", out, before=before).wait() == 130
    assert metrics(out) == [] and not (out / "checkpoints").exists()


@pytest.mark.parametrize("lora", ["--lora", "--no-lora"])
def test_a_time_limit_after_every_step_changes_nothing(tmp_path, finetuning, out, lora):
    arguments = [*(flag for flag in finetuning if flag != "--lora"), lora, "--eval-fraction", 0.2]
    run("finetune", *arguments, "--out", tmp_path / "whole")
    for step in range(1, 7):
        run("finetune", *arguments, *AFTER_ONE_STEP, "--out", out)
        assert len(metrics(out)) == step
    assert_same_run(out, tmp_path / "whole")


def test_checkpoints_come_by_the_clock(pretraining, out):
    run("pretrain", *pretraining, "--eval-fraction", 0, "--save-minutes", 1e-9, "--keep", 3, "--out", out)
    assert saved(out) == ["step-4", "step-5", "step-6"]


def test_a_resume_reads_no_earlier_window(pretraining, out, monkeypatch):
    run("pretrain", *pretraining, *AFTER_ONE_STEP, "--out", out)
    positions, real = [], Loader.at
    monkeypatch.setattr(Loader, "at", lambda self, position: positions.append(position) or real(self, position))
    run("pretrain", *pretraining, *AFTER_ONE_STEP, "--out", out)
    assert positions == [4, 5, 6, 7]


DAMAGE = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "changed": lambda path: path.write_bytes(path.read_bytes().replace(b"1", b"2", 1)),
    "gone": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["state.json", "model.safetensors", "optimizer.safetensors"])
def test_a_damaged_checkpoint_is_set_aside(pretraining, whole, out, capsys, name, damage):
    for _ in range(3):
        run("pretrain", *pretraining, *AFTER_ONE_STEP, "--out", out)
    DAMAGE[damage](out / "checkpoints/step-3" / name)
    capsys.readouterr()
    run("pretrain", *pretraining, "--out", out)
    printed = capsys.readouterr().err
    assert f"Resuming from {out / 'checkpoints/step-2'}" in printed
    assert name in printed and "step-3-damaged" in saved(out)
    assert_same_run(out, whole)


def test_a_checkpoint_of_a_later_release_is_not_taken_for_damage(pretraining, out, capsys):
    run("pretrain", *pretraining, *AFTER_ONE_STEP, "--out", out)
    path = out / "checkpoints/step-1/state.json"
    path.write_text(json.dumps(with_checksum(json.loads(path.read_text()) | {"version": 99})))
    assert "Upgrade" in refused(capsys, "pretrain", *pretraining, "--out", out) and saved(out) == ["step-1"]


@pytest.mark.parametrize(
    "flags,differences",
    [
        ("--lr 0.5 --seed 3", ["--lr was 0.003, and is now 0.5", "--seed was 0, and is now 3"]),
        ("--batch-size 2", ["--batch-size times --grad-accum was 4, and is now 2"]),
        ("--steps 9", ["--steps was 6", "add --extend"]),
        ("--steps 9 --extend --clip 2", ["--clip was 1.0"]),
    ],
)
def test_other_settings_are_refused_with_the_differences(pretraining, out, capsys, flags, differences):
    run("pretrain", *pretraining, *AFTER_ONE_STEP, "--out", out)
    before = contents(out)
    message = refused(capsys, "pretrain", *pretraining, *flags.split(), "--out", out)
    assert all(difference in message for difference in differences) and contents(out) == before


def test_other_data_or_another_model_under_the_same_name_is_refused(tmp_path, pretraining, out, capsys):
    run("pretrain", *pretraining, *AFTER_ONE_STEP, "--out", out)
    write_text(pretraining[1], seed=5)
    write_shape(pretraining[3], num_hidden_layers=3)
    message = refused(capsys, "pretrain", *pretraining, "--out", out)
    assert "content of --data differs" in message and "num_hidden_layers was 2, and is now 3" in message
    assert "holds a pretrain run" in refused(capsys, "finetune", "--model", out / "checkpoints/step-1", "--out", out)


@pytest.mark.parametrize("command,job", [("pretrain", "pretraining"), ("finetune", "finetuning")])
def test_a_run_needs_its_sources_only_once(tmp_path, request, out, capsys, monkeypatch, command, job):
    arguments = request.getfixturevalue(job)
    source = arguments[arguments.index("--data") + 1]
    run(command, *arguments, "--out", tmp_path / "whole")
    run(command, *arguments, *AFTER_ONE_STEP, "--out", out)
    with monkeypatch.context() as patch:
        patch.setattr("nanotrain.data.Source.rows", lambda *_, **__: pytest.fail("the source was read"))
        run(command, *arguments, *AFTER_ONE_STEP, "--out", out)
    source.write_text(source.read_text().replace("cat", "cow"))
    assert "--allow-new-data" in refused(capsys, command, *arguments, "--out", out)
    run(command, *AFTER_ONE_STEP, "--out", out)
    source.unlink()
    run(command, *arguments, "--out", out)
    assert_same_run(out, tmp_path / "whole")


def test_damaged_rows_are_read_again(tmp_path, finetuning, out):
    run("finetune", *finetuning, "--out", tmp_path / "whole")
    run("finetune", *finetuning, *AFTER_ONE_STEP, "--out", out)
    whole = (out / "rows.safetensors").read_bytes()
    (out / "rows.safetensors").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    run("finetune", "--out", out)
    assert_same_run(out, tmp_path / "whole")


def test_other_base_weights_are_refused(tmp_path, base_model, finetuning, out, capsys):
    arguments = [*finetuning, "--model", shutil.copytree(base_model, tmp_path / "base"), "--out", out]
    run("finetune", *arguments, *AFTER_ONE_STEP)
    path = tmp_path / "base/model.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    assert "content of --model differs" in refused(capsys, "finetune", *arguments)


def test_logging_may_change_and_files_may_move(tmp_path, pretraining, whole, out):
    run("pretrain", *pretraining, *AFTER_ONE_STEP, "--out", tmp_path / "first")
    (tmp_path / "first").rename(out)
    same_step = ["--batch-size", 2, "--grad-accum", 2]
    moved = ["--data", pretraining[1].rename(tmp_path / "moved.txt"), *pretraining[2:]]
    run("pretrain", *moved, "--save-every", 2, "--keep", 5, "--log-every", 2, "--recompute", *same_step, "--out", out)
    assert (out / "final/model.safetensors").read_bytes() == (whole / "final/model.safetensors").read_bytes()


def test_a_finished_run_says_so_and_can_be_made_longer(tmp_path, pretraining, out, capsys):
    arguments = [*pretraining, "--schedule", "constant", "--warmup", 0, "--eval-every", 3]
    arguments += ["--weight-decay", 0.1, "--dropout", 0]  # by default, these follow the length too
    run("pretrain", *arguments, "--out", out)
    before = contents(out)
    run("pretrain", *arguments, "--out", out)
    assert "has finished" in capsys.readouterr().err and contents(out) == before
    run("pretrain", *arguments, "--steps", 9000, "--extend", *AFTER_ONE_STEP, "--eval-every", 1000, "--out", out)
    assert "taken 7 steps" in refused(capsys, "pretrain", *arguments, "--extend", "--out", out)
    run("pretrain", *arguments, "--steps", 9, "--extend", "--out", out)
    run("pretrain", *arguments, "--steps", 9, "--out", tmp_path / "nine")
    assert_same_run(out, tmp_path / "nine")
    assert (out / "final-step-6/model.safetensors").read_bytes() == before[out / "final/model.safetensors"]


def test_a_living_process_holds_the_folder_and_a_dead_one_does_not(tmp_path, pretraining, out, capsys):
    arguments = [*pretraining, "--steps", 10**6, "--out", out]
    first, deadline = Process(tmp_path / "log", "pretrain", *arguments), time.monotonic() + 120
    while not (out / "metrics.jsonl").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    try:
        assert "another process" in refused(capsys, "pretrain", *arguments)
    finally:
        os.kill(first.pid, signal.SIGKILL)
    first.wait()
    run("pretrain", *arguments, *AFTER_ONE_STEP)


@pytest.mark.parametrize(
    "name",
    [
        *("final/thesis.txt", "checkpoints/step-1/a", "metrics.jsonl", "summary.json", "loss.png", "run.json"),
        *("run.lock", "data/tokenizer.json", "data/prepared.json", "data/book.txt"),
    ],
)
def test_a_file_that_we_did_not_write_is_never_overwritten(pretraining, out, capsys, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text('{"mine": 1}')
    assert "Choose another --out" in refused(capsys, "pretrain", *pretraining, "--out", out)
    assert (out / name).read_text() == '{"mine": 1}'


def test_a_file_put_into_a_checkpoint_keeps_it_from_being_pruned(pretraining, out):
    arguments = [*pretraining, "--eval-fraction", 0, "--save-every", 1, "--keep", 1, "--out", out]
    run("pretrain", *arguments, *AFTER_ONE_STEP)
    (out / "checkpoints/step-1/notes.txt").write_text("mine")
    run("pretrain", *arguments)
    assert saved(out) == ["step-1", "step-6"] and summary(out)["steps"] == 6


def test_a_start_that_failed_claims_no_names(pretraining, out, capsys):
    assert "shorter than one window" in refused(capsys, "pretrain", *pretraining, "--seq-len", 30000, "--out", out)
    (out / "summary.json").write_text("mine")
    assert "did not write" in refused(capsys, "pretrain", *pretraining, "--out", out)


def test_the_folder_of_the_data_is_no_place_for_a_run(tmp_path, pretraining, capsys):
    (tmp_path / "books").mkdir()
    data = ["--data", write_text(tmp_path / "books/a.txt").parent]
    assert "holds the data" in refused(capsys, "pretrain", *data, *pretraining[2:], "--out", data[1])
    assert "did not write" in refused(capsys, "prepare", *data, "--out", data[1])


def test_a_checkpoint_alone_resumes_its_own_run_and_no_other(tmp_path, pretraining, whole, out, capsys):
    run("pretrain", *pretraining, *AFTER_ONE_STEP, "--out", tmp_path / "first")
    shutil.copytree(tmp_path / "first/checkpoints", out / "checkpoints")
    assert "--seed was 0" in refused(capsys, "pretrain", *pretraining, "--seed", 1, "--out", out)
    run("pretrain", *pretraining, "--out", out)
    assert (out / "final/model.safetensors").read_bytes() == (whole / "final/model.safetensors").read_bytes()
    other = [*pretraining, "--seed", 1, "--out", tmp_path / "other"]
    run("pretrain", *other, *AFTER_ONE_STEP)
    shutil.copytree(out / "checkpoints/step-6", tmp_path / "other/checkpoints/step-6")
    assert "belongs to another run" in refused(capsys, "pretrain", *other)


@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_a_run_of_all_weights_outlives_the_model_that_it_started_from(tmp_path, base_model, finetuning, out, command):
    data = finetuning[3] if command == "finetune" else write_text(tmp_path / "a.txt")
    arguments = ["--data", data, "--model", shutil.copytree(base_model, tmp_path / "start"), "--steps", 3]
    run(command, *arguments, "--out", tmp_path / "whole")
    run(command, *arguments, *AFTER_ONE_STEP, "--out", out)
    shutil.rmtree(tmp_path / "start")
    run(command, *arguments, "--out", out)
    assert_same_run(out, tmp_path / "whole")


def test_damaged_token_ids_are_written_again(pretraining, whole, out, capsys):
    run("pretrain", *pretraining, *AFTER_ONE_STEP, "--out", out)
    (path,) = out.glob("data/*.tokens")
    path.write_bytes(path.read_bytes()[:4096].ljust(path.stat().st_size, b"\0"))
    run("pretrain", *pretraining, "--out", out)
    assert "is damaged" in capsys.readouterr().err
    assert_same_run(out, whole)
