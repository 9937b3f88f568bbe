"""`prepare` into a folder that runs are using, or were."""

import shutil

import pytest
from commands import assert_same_run, refused, run, sentences, status_of, write_rows

import nanotrain

AFTER_ONE_STEP = ["--stop-after-minutes", 1e-9]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def preparing(tmp_path, pretraining):
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in sentences(400)])
    arguments = ["--data", rows, *pretraining[2:4], "--data-tokens", 2000, "--out", tmp_path / "prepared"]
    run("prepare", *arguments)
    return arguments


@pytest.mark.parametrize("named", ["prepared", "prepared/*.tokens"])
def test_token_files_stay_in_place_while_any_run_reads_them(tmp_path, pretraining, preparing, capsys, named):
    data, before = tmp_path / named, contents(tmp_path / "prepared")

    def meanwhile(step):
        if step.step == 2:
            run("pretrain", "--data", data, *pretraining[2:], "--out", tmp_path / "second")
            run("prepare", *preparing)  # this changes nothing
            for change in (["--vocab-size", 280], ["--data-tokens", 3000]):
                assert "a live run is reading" in refused(capsys, "prepare", *preparing, *change)

    flags = {"model": pretraining[3], "seq_len": 32, "batch_size": 4, "steps": 6, "out": tmp_path / "first"}
    nanotrain.pretrain(data, on_step=meanwhile, **flags)
    assert_same_run(tmp_path / "first", tmp_path / "second")
    assert contents(tmp_path / "prepared") == before  # no run wrote there, so the folder may be read-only
    assert status_of("prepare", *preparing, "--vocab-size", 280) == 0


@pytest.mark.parametrize("named", ["folder", "file"])
def test_a_stopped_run_keeps_its_token_files(tmp_path, pretraining, preparing, capsys, named):
    folder, out = tmp_path / "prepared", tmp_path / "out"
    data = [f"{folder}@2"] if named == "folder" else [*folder.glob("*.tokens"), "--tokenizer", folder]
    arguments = ["--data", *data, *pretraining[2:]]
    run("pretrain", *arguments, "--out", tmp_path / "whole")
    run("pretrain", *arguments, *AFTER_ONE_STEP, "--out", out)
    for size in (280, 270):
        run("prepare", *preparing, "--vocab-size", size)
    if named == "folder":  # which now holds other tokens
        assert "without --data" in refused(capsys, "pretrain", *arguments, "--out", out)
    shutil.rmtree(folder)
    run("pretrain", "--out", out)
    assert_same_run(out, tmp_path / "whole")
