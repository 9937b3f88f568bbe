"""A folder gives the data files of its training split, and nothing else."""

import contextlib

import pytest
from commands import run, summary, write_examples, write_text
from reading import lines, tokens

from nanotrain.common import UserError
from nanotrain.data.sources import find_sources

SPLITS = [  # what is trained on, and what is not
    (
        "train-00000-of-00002-a09b74b3ef9c3b56.jsonl train-00001-of-00002.jsonl",
        "test-00000-of-00001-8c7c51af.jsonl",
    ),
    ("pretrain_train.jsonl", "pretrain_test.jsonl"),
    ("sft_train_v2_clean.jsonl", "TestSet(final).jsonl dev.jsonl all.jsonl"),
    ("data/train/a.jsonl data/train/b.jsonl", "data/test/c.jsonl data/validation/a.jsonl"),
    ("trainData.jsonl", "testData.jsonl held_out.jsonl"),
    ("tickets.jsonl", "tickets_test.jsonl valid.jsonl"),
    ("wiki.train.raw", "wiki.valid.raw wiki.test.raw"),
    ("test_tubes.jsonl latest.jsonl contest.jsonl", ""),
    ("test.jsonl", ""),
    ("mytrain.jsonl", "mytest.jsonl myval.jsonl"),
    ("trn.jsonl", "tst.jsonl"),
    ("train.jsonl", "tests.jsonl evals.jsonl"),
    ("sft_data.jsonl", "eval_questions.jsonl test_cases.jsonl"),
    ("en/rows.jsonl de/rows.jsonl", "en/test.jsonl de/test.jsonl"),
    ("train/dev_tools.jsonl train/test_001.jsonl", "test/train_times.jsonl train/valid.jsonl"),
    ("training/train.jsonl tickets.jsonl", "training/test.jsonl"),
    ("a.txt b.txt c.txt the_night_train.txt the_acid_test.txt", ""),
]
STRAYS = [
    ("rows.jsonl", "rows.jsonl.bak rows.jsonl~ notes.txt requirements.txt ideas.md convert.py"),
    ("rows.jsonl", "rows_old.jsonl backup/rows.jsonl metadata.json nohup.out"),
    ("a.txt b.md", "README.md LICENSE requirements.txt a.txt.orig scrape.py train.log"),
    ("rows.jsonl", "old_rows.jsonl rows_backup_2026.jsonl rows_2026-01-02_bak.jsonl rows.jsonl.1"),
    ("data/rows.jsonl", "data/old/rows.jsonl data/raw/rows.jsonl backup_2026/rows.jsonl"),
    ("old/genesis.txt new/mark.txt archive/acts.txt new/old_man.txt", ""),
    ("a.txt b.md", "README_zh.md LICENSE-MIT requirements_dev.txt train_log.txt a.txt:Zone.Identifier"),
    ("a.py b.py docs/README.md", "README.md"),
]


def fill(saved, names):
    for name in names:
        saved(name, lines([{"prompt": "a", "response": "b"}]) if ".json" in name else "Some words.\n")


@pytest.mark.parametrize("taken, left", SPLITS + STRAYS)
def test_which_files_are_read(tmp_path, saved, capsys, taken, left):
    taken, left = taken.split(), left.split()
    fill(saved, taken + left)
    for source in (tmp_path, tmp_path / "*"):
        assert {str(path.relative_to(tmp_path)) for path in find_sources([str(source)])[0].files} == set(taken)
    assert ("skipped" in capsys.readouterr().err) == bool(left)


def test_the_audit_lists_the_files_and_offers_the_validation_split(tmp_path, base_model, capsys):
    (data := tmp_path / "data").mkdir()
    for name, count in {"train": 8, "validation": 3, "test": 5}.items():
        write_examples(data / f"{name}.jsonl", count)
    flags = ["--model", base_model, "--lora", "--data", data, "--steps", 1]
    run("finetune", *flags, "--dry-run")
    printed = capsys.readouterr().err
    assert f"--eval-data {data} takes" in printed
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("Files")] == [f"{data}/train.jsonl"]
    run("finetune", *flags, "--eval-data", data, "--out", tmp_path / "run")
    assert (summary(tmp_path / "run")["train_rows"], summary(tmp_path / "run")["eval_rows"]) == (8, 3)


def test_a_test_file_that_is_named_is_trained_on_with_a_warning(tmp_path, base_model, capsys):
    named = [write_examples(tmp_path / name) for name in ("test.jsonl", "train.jsonl")]
    run("finetune", "--model", base_model, "--data", *named, "--dry-run")
    assert f"warning: {named[0]} is trained on" in capsys.readouterr().err


def test_the_log_of_a_run_does_not_join_its_data(tmp_path, pretraining):
    (data := tmp_path / "data").mkdir()
    write_text(data / "text.txt")
    flags = [*pretraining[2:], "--data", data, "--out", tmp_path / "run"]
    with (data / "output.txt").open("w") as log, contextlib.redirect_stderr(log):
        run("pretrain", *flags, "--stop-after-minutes", 1e-9)
    run("pretrain", *flags)
    assert summary(tmp_path / "run")["sources"][0]["documents"] == 1


def test_settings_packages_and_trackers_are_not_data(tmp_path, saved):
    fill(saved, ["rows.jsonl", "one.json", "env/pyvenv.cfg", "env/lib/a.json", "wandb/run/files/table.json"])
    saved("label2id.json", '{"ham": 0, "spam": 1}')
    assert [path.name for path in find_sources([str(tmp_path)])[0].files] == ["one.json", "rows.jsonl"]


def test_a_table_that_may_be_held_out_is_pointed_out(tmp_path, saved, capsys):
    fill(saved, ["a.jsonl", "b_test.jsonl"])
    assert len(find_sources([str(tmp_path)])[0].files) == 2
    assert f"warning: {tmp_path}/b_test.jsonl is trained on" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.txt", "a.parquet"])
def test_a_file_that_git_lfs_has_not_fetched_is_refused(saved, name):
    with pytest.raises(UserError, match="git lfs pull"):
        tokens(saved(name, f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"))
