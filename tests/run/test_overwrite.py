import os

import pytest
from commands import assert_same_run, refused, run, write_text


def tree(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_starts_again_and_keeps_all_that_is_not_the_runs(tmp_path, finetuning):
    out, other = tmp_path / "out", [*finetuning, "--steps", 3, "--lora-rank", 2]
    run("finetune", *finetuning, "--system", "Old", "--save-every", 1, "--track", "tensorboard", "--out", out)
    run("export", "--model", out, "--merge")
    for name in ("notes.txt", "final/notes.txt", "checkpoints/step-6/notes.txt", "checkpoints/notes.txt"):
        (out / name).write_text(name)
    run("finetune", *other, "--overwrite", "--out", out)
    run("finetune", *other, "--out", tmp_path / "fresh")
    assert_same_run(out, tmp_path / "fresh")
    extra = {name for name in tree(out).keys() - tree(tmp_path / "fresh").keys() if not name.startswith("merged")}
    assert extra == {"notes.txt", "final-kept/notes.txt", "checkpoints/step-6-kept/notes.txt", "checkpoints/notes.txt"}
    assert (out / "merged/model.safetensors").is_file()


def test_pretraining_takes_other_text(tmp_path, pretraining):
    run("pretrain", *pretraining, "--out", tmp_path / "out")
    write_text(pretraining[1], seed=1)
    run("pretrain", *pretraining, "--overwrite", "--out", tmp_path / "out")
    run("pretrain", *pretraining, "--out", tmp_path / "fresh")
    assert_same_run(tmp_path / "out", tmp_path / "fresh")


@pytest.mark.parametrize("mistake", ["column", "model", "checkpoint", "dry run"])
def test_a_command_that_does_not_begin_deletes_nothing(tmp_path, finetuning, capsys, mistake):
    out = tmp_path / "out"
    run("finetune", *finetuning, "--out", out)
    before, flags = tree(out), [*finetuning, "--overwrite", "--out", out]
    if mistake == "dry run":
        run("finetune", *flags, "--dry-run")
    elif mistake == "column":
        assert "absent" in refused(capsys, "finetune", *flags, "--prompt-column", "absent")
    else:
        start = out if mistake == "model" else out / "checkpoints/step-6"
        assert "would delete" in refused(capsys, "finetune", *flags, "--model", start)
    assert tree(out) == before


def test_a_folder_without_a_run_is_left_alone(tmp_path, finetuning, saved, capsys):
    saved("out/summary.json", "mine")
    assert "did not write" in refused(capsys, "finetune", *finetuning, "--overwrite", "--out", tmp_path / "out")
    assert set(os.listdir(tmp_path / "out")) <= {"summary.json", "run.lock"}
