"""A folder gives the data files of its training split, and nothing else."""

import contextlib

import pytest
from commands import refused, run, summary, write_examples, write_text
from reading import lines, tokens

import nanotrain
from nanotrain.common import UserError
from nanotrain.data.sources import find_sources

SPLITS = [  # what is trained on, and what is not
    (
        "train-00000-of-00002-a09b74b3ef9c3b56.jsonl train-00001-of-00002.jsonl",
        "test-00000-of-00001-8c7c51af.jsonl",
    ),
    ("pretrain_train.jsonl", "pretrain_test.jsonl"),
    ("sft_train_v2_clean.jsonl", "TestSet(2).jsonl dev.jsonl"),
    ("data/train/a.jsonl data/train/b.jsonl", "data/test/c.jsonl data/validation/a.jsonl"),
    ("trainData.jsonl", "testData.jsonl held_out.jsonl"),
    ("tickets.jsonl", "tickets_test.jsonl valid.jsonl"),
    ("wiki.train.raw", "wiki.valid.raw wiki.test.raw"),
    ("east.jsonl training_ships.jsonl latest.jsonl contest.jsonl", ""),
    ("archive_2022.jsonl archive_2023.jsonl", ""),
    ("auxiliary_train/a.jsonl", "dev/a_dev.jsonl test/a_test.jsonl"),
    ("boats.jsonl", "final_test.jsonl"),
    ("test.jsonl", ""),
    ("mytrain.jsonl", "mytest.jsonl myval.jsonl"),
    ("trn.jsonl", "tst.jsonl"),
    ("train.jsonl", "tests.jsonl evals.jsonl"),
    ("sft_data.jsonl", "validation_questions.jsonl test_cases.jsonl"),
    ("en/rows.jsonl de/rows.jsonl", "en/test.jsonl de/test.jsonl"),
    ("train/dev_tools.jsonl train/test_001.jsonl", "test/train_times.jsonl train/valid.jsonl"),
    ("training/train.jsonl", "training/test.jsonl"),
]
STRAYS = [
    ("rows.jsonl", "rows.jsonl.bak rows.jsonl~ notes.txt requirements.txt ideas.md convert.py"),
    ("rows.jsonl", "rows_old.jsonl backup/rows.jsonl nohup.out"),
    ("a.txt b.md", "README.md LICENSE requirements.txt a.txt.orig scrape.py train.log"),
    ("rows.jsonl", "old_rows.jsonl rows_backup_2026.jsonl rows_2026-01-02_bak.jsonl rows.jsonl.1"),
    ("data/rows.jsonl", "data/old/rows.jsonl data/raw/rows.jsonl data/backup_2026/rows.jsonl"),
    ("old/genesis.txt new/mark.txt archive/acts.txt new/old_man.txt", ""),
    ("a.txt b.md", "README_zh.md LICENSE-MIT requirements_dev.txt a.txt:Zone.Identifier"),
    ("a.py b.py tests/c.py docs/README.md", "README.md deploy.env"),
    ("log.txt notes.txt todo.md", "id_ed25519 tls.key site.pem dev.env vault.yml credentials deploy.sh"),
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
    assert f"--eval-data {data} " in printed
    assert [line.split()[1] for line in printed.splitlines() if line.startswith("Files")] == [f"{data}/train.jsonl"]
    run("finetune", *flags, "--eval-data", data, "--out", tmp_path / "run")
    assert (summary(tmp_path / "run")["train_rows"], summary(tmp_path / "run")["eval_rows"]) == (8, 3)


def test_a_test_file_among_those_named_is_trained_on_only_on_request(tmp_path, base_model, capsys):
    test, train = (write_examples(tmp_path / name) for name in ("final_test.jsonl", "rows.jsonl"))
    flags = ["--model", base_model, "--dry-run", "--data", train]
    assert f"{test}#split=all" in refused(capsys, "finetune", *flags, test)
    run("finetune", *flags, f"{test}#split=all")


def test_evaluate_takes_the_test_split_and_generate_every_row(tmp_path, base_model, capsys, hub, online):
    (data := tmp_path / "data").mkdir()
    for name, count in {"train": 8, "validation": 3, "test": 5}.items():
        write_examples(data / f"{name}.jsonl", count)
    assert nanotrain.evaluate(base_model, data)["rows"] == 5
    assert nanotrain.evaluate(base_model, f"{data}#split=train")["rows"] == 8
    run("generate", "--model", base_model, "--data", data, "--max-new-tokens", 1, "--out", tmp_path / "out.jsonl")
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 16
    hub.repositories["some/rows"] = {path.name: path.read_bytes() for path in data.iterdir()}
    assert '"rows": 5' in online(
        0, "evaluate", "--model", base_model, "--data", "some/rows", "--json", with_datasets=True
    )


def test_a_folder_without_held_out_files_is_not_its_own_eval_data(tmp_path, base_model, capsys):
    write_examples(tmp_path / "train.jsonl")
    flags = ["--model", base_model, "--dry-run", "--data", tmp_path, "--eval-data", tmp_path]
    assert "--eval-data" in refused(capsys, "finetune", *flags)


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


def fill_with_different_rows(saved, names):
    return {saved(name, lines([{"prompt": name, "response": "b"}]) if ".json" in name else name) for name in names}


def test_numbered_files_are_read_unless_they_are_the_same(tmp_path, saved):
    differing = fill_with_different_rows(saved, ["log.jsonl", "log (1).jsonl", "log - Copy.jsonl"])
    saved("log (2).jsonl", (tmp_path / "log.jsonl").read_text())
    assert set(find_sources([str(tmp_path)])[0].files) == differing


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl test.jsonl all.jsonl",
        "east.jsonl west.jsonl test_tubes.jsonl",
        "a.txt b.txt the_acid_test.txt",
        "symptoms.jsonl blood_tests.jsonl",
        "support.jsonl web_dev.jsonl",
        "staff_training.jsonl staff_yearly_evaluation.jsonl",
        "intro.md testing.md",
        "diary.txt passwords.txt",
        "rows.jsonl rows_old.jsonl",
        "rows.jsonl backup/rows.jsonl",
        "rows.jsonl rows.json",
        "validation.jsonl test.jsonl",
    ],
)
def test_names_that_may_mean_two_things(tmp_path, saved, names):
    paths = fill_with_different_rows(saved, names.split())
    with pytest.raises(UserError, match="#split=all"):
        find_sources([str(tmp_path)])
    assert set(find_sources([f"{tmp_path}#split=all"])[0].files) == paths
    if "validation" not in names:
        assert set(find_sources([f"{tmp_path}#split=train"])[0].files) < paths


def test_many_files_of_an_unknown_kind_are_not_passed_over(tmp_path, saved):
    shards = fill_with_different_rows(saved, [f"AA/wiki_{number:02}" for number in range(20)])
    saved("about.txt", "Some words.")
    with pytest.raises(UserError, match="--data ") as refusal:
        find_sources([str(tmp_path)])
    assert set(find_sources([str(refusal.value).rpartition("--data ")[2].strip("'\".")])[0].files) == shards


@pytest.mark.parametrize("name", ["a.txt", "a.parquet"])
def test_a_file_that_git_lfs_has_not_fetched_is_refused(saved, name):
    with pytest.raises(UserError, match="git lfs pull"):
        tokens(saved(name, f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12\n"))
