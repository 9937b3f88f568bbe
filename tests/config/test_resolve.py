"""A flag changes only what it names, and a stored run keeps its own settings."""

import dataclasses
import json
import shutil

import pytest
from commands import assert_same_run, refused, run, summary, write_examples, write_text

from nanotrain.common.files import with_checksum
from nanotrain.config import defaults, recipes, run_record
from nanotrain.config.resolve import resolve
from nanotrain.config.settings import Finetune, Prepare, Pretrain

ONE_STEP = ["--stop-after-minutes", 1e-9]
TINY_SIZE = """
optimizer = "muon"
batch-size = {batch}
seq-len = 32
[model]
model_type = "llama"
vocab_size = 280
hidden_size = {width}
intermediate_size = 32
num_hidden_layers = 1
num_attention_heads = 2
"""


@pytest.fixture(autouse=True)
def away_from_any_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "flags", [{"lr": 3e-3}, {"model": "shape.json"}, {"state_precision": "fp32"}, {"seed": 4}, {"batch_size": 2}]
)
def test_a_flag_changes_only_what_it_names(flags):
    assert resolve(Pretrain, flags) == dataclasses.replace(resolve(Pretrain, {}), **flags)
    assert resolve(Pretrain, flags).optimizer == "muon"


def test_settings_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        resolve(Pretrain, {}).lr = 1


@pytest.mark.parametrize(
    "kind,flags,name,taken",
    [
        (Pretrain, {"shard": True}, "optimizer", "adamw"),
        (Pretrain, {"size": "5m", "data": ("a",), "state_precision": "bf16"}, "optimizer", "adamw"),
        (Finetune, {"recipe": "llama-guanaco", "lora": True}, "state_precision", "fp32"),
        (Finetune, {"recipe": "llama-guanaco", "optimizer": "muon"}, "state_precision", "fp32"),
    ],
)
def test_a_recipe_gives_way_to_a_flag_that_rules_it_out_and_says_so(capsys, kind, flags, name, taken):
    settings = resolve(kind, flags)
    assert getattr(settings, name) == taken and settings.schedule != "wsd"
    assert f"takes --{name.replace('_', '-')} {taken}" in capsys.readouterr().err


def test_the_users_own_muon_does_not_give_way(tmp_path, pretraining, capsys):
    (tmp_path / "mine.toml").write_text('optimizer = "muon"\nlr = 0.008')  # a rate that AdamW could not take
    assert "do not go together" in refused(capsys, "pretrain", *pretraining, "--recipe", "mine.toml", "--shard")


def test_a_size_overrides_the_recipe_in_what_it_sets_and_in_nothing_else(tmp_path):
    (tmp_path / "mine.toml").write_text("seq-len = 77\nbatch-size = 77\nclip = 7")
    flags = {"size": "5m", "data": ("a",), "out": "out"}
    expected = dataclasses.replace(resolve(Pretrain, flags), recipe="mine.toml", clip=7)
    assert resolve(Pretrain, flags | {"recipe": "mine.toml"}) == expected


def test_two_ways_to_hold_data_out_are_refused_together(pretraining, capsys):
    flags = ["--eval-data", pretraining[1], "--eval-fraction", 0.1]
    assert "each choose the held-out data" in refused(capsys, "pretrain", *pretraining, *flags)


@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_the_folder_alone_resumes_a_run(tmp_path, pretraining, finetuning, command):
    arguments = pretraining if command == "pretrain" else [*finetuning, "--lora-rank", 3, "--template", "none"]
    arguments += ["--grad-accum", 2, "--seed", 5, "--eval-fraction", 0.2, "--eval-every", 2, "--log-every", 1]
    run(command, *arguments, "--out", "whole")
    run(command, *arguments, *ONE_STEP, "--out", "out")
    run(command, "--out", "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")


@pytest.mark.parametrize(
    "dies_in", ["nanotrain.run.audit.look_at_documents", "nanotrain.train.trainer.Trainer.forward_backward"]
)
def test_the_folder_alone_starts_again_a_run_that_saved_nothing(tmp_path, pretraining, monkeypatch, dies_in):
    run("pretrain", *pretraining, "--seed", 3, "--out", "whole")
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(dies_in, lambda *arguments: 1 / 0)
        run("pretrain", *pretraining, "--seed", 3, "--out", "out")
    run("pretrain", "--out", "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")


def test_what_a_finished_run_took_over_is_said(finetuning, capsys):
    run("finetune", *finetuning, "--steps", 2, "--lr", 1e-4, "--base-precision", "int8", "--out", "out")
    capsys.readouterr()
    run("finetune", *finetuning[:5], "--out", "out")
    printed = capsys.readouterr().err
    assert all(part in printed for part in ("--steps 2", "--lr 0.0001", '--base-precision "int8"', "has finished"))
    assert "--schedule" not in printed and "--data" not in printed


def test_the_same_step_may_be_divided_in_another_way(tmp_path, pretraining):
    run("pretrain", *pretraining, "--out", "whole")
    run("pretrain", *pretraining, "--batch-size", 2, "--grad-accum", 2, *ONE_STEP, "--out", "out")
    run("pretrain", *pretraining, "--out", "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")


def test_a_run_outlives_changes_to_its_size_and_the_tuned_defaults(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(recipes, "FOLDER", shutil.copytree(recipes.FOLDER, tmp_path / "recipes"))
    size = tmp_path / "recipes/sizes/5m.toml"
    size.write_text(TINY_SIZE.format(batch=2, width=16))
    arguments = ["--data", write_text(tmp_path / "a.txt"), "--size", "5m", "--steps", 4]
    run("pretrain", *arguments, "--out", "whole")
    run("pretrain", *arguments, *ONE_STEP, "--out", "out")
    size.write_text(TINY_SIZE.format(batch=3, width=24))
    monkeypatch.setattr(defaults, "_MUON_WEIGHT_DECAY", 0.5)
    monkeypatch.setattr(defaults, "_MUON_LR_AT_WIDTH_128", 1e-4)
    assert "hidden_size was 16" in refused(capsys, "pretrain", *arguments[:2], "--model", "llama-465k", "--out", "out")
    assert "holds a different run" in refused(capsys, "pretrain", *arguments, "--size", "20m", "--out", "out")
    (tmp_path / "mine.toml").write_text('size = "20m"')
    assert "a different run" in refused(capsys, "pretrain", *arguments[:2], "--recipe", "mine.toml", "--out", "out")
    run("pretrain", *arguments, "--out", "out")
    kept = "keeps its own --batch-size 2, --lr 0.01682, --embedding-lr 0.03364, from"
    assert kept in capsys.readouterr().err
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    run("pretrain", *arguments, "--out", "new")
    assert summary(tmp_path / "new")["parameters"] > summary(tmp_path / "out")["parameters"]


def test_an_edited_recipe_of_the_users_is_not_passed_over(tmp_path, pretraining, capsys):
    recipe = tmp_path / "mine.toml"
    recipe.write_text("lr = 0.01")
    run("pretrain", *pretraining, "--recipe", recipe, *ONE_STEP)
    recipe.write_text("lr = 0.02")
    assert "--lr was 0.01, and is now 0.02" in refused(capsys, "pretrain", *pretraining, "--recipe", recipe)


def test_what_holds_for_one_command_is_not_taken_over(tmp_path, pretraining):
    run("pretrain", *pretraining, *ONE_STEP, "--threads", 1, "--no-compile", "--keep", 5, "--out", "out")
    settings = resolve(Pretrain, {"out": "out"})
    assert (settings.stop_after_minutes, settings.threads, settings.compile, settings.keep) == (None, None, True, 5)


def test_precision_auto_resumes_a_run_in_the_precision_that_it_has(pretraining):
    run("pretrain", *pretraining, *ONE_STEP, "--precision", "bf16", "--out", "out")
    assert resolve(Pretrain, {"out": "out", "precision": "auto"}).precision == "bf16"


def test_a_flag_against_the_run_is_named_as_a_difference_and_not_as_a_conflict(finetuning, capsys):
    run("finetune", *finetuning[:4], "--state-precision", "bf16", *ONE_STEP, "--out", "out")
    assert "--lora was false, and is now true" in refused(capsys, "finetune", "--lora", "--out", "out")


def test_a_run_from_an_adapter_whose_targets_are_a_pattern_resumes(tmp_path, finetuning):
    run("finetune", *finetuning, "--out", "first")
    path = tmp_path / "first/final/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"target_modules": "all-linear"}))
    arguments = [*finetuning, "--model", "first", "--lr", 1e-4]
    run("finetune", *arguments, "--out", "whole")
    run("finetune", *arguments, *ONE_STEP, "--out", "out")
    run("finetune", *arguments, "--out", "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")


def as_version_1(out, command, chosen=None, **identity):
    record = {"format": "nanotrain run", "version": 1, "command": command, "origin": "0", "steps": 9}
    identity = {"precision": "fp32", "step_size": 16} | identity
    (out / "checkpoints/step-1").mkdir(parents=True)
    (out / "run.json").write_text(json.dumps(with_checksum(record | {"identity": identity, "chosen": chosen or {}})))


def test_release_1_without_arguments_goes_on_with_adamw(tmp_path):
    as_version_1(tmp_path / "runs/python-stdlib", "pretrain", optimizer="adamw", lr=3e-3, schedule="cosine", steps=9)
    settings = resolve(Pretrain, {})
    assert (settings.optimizer, settings.lr, settings.schedule, settings.steps) == ("adamw", 3e-3, "cosine", 9)
    assert (settings.data, settings.state_precision) == (("builtin:python",), "fp32")


@pytest.mark.parametrize(
    "flags,processes,batch",
    [({}, 1, (16, 1)), ({"grad_accum": 4}, 1, (4, 4)), ({}, 2, (8, 1)), ({"recipe": "pythia-dolly"}, 1, (4, 4))],
)
def test_version_1_knew_only_the_whole_step(tmp_path, flags, processes, batch):
    as_version_1(tmp_path / "out", "finetune", {"processes": processes})
    settings = resolve(Finetune, {"data": ("a",), "out": "out"} | flags)
    assert (settings.batch_size, settings.grad_accum) == batch


def test_version_1_stored_the_usual_fp8_as_null(tmp_path):
    as_version_1(tmp_path / "out", "pretrain", precision="fp8", fp8_backend=None)
    assert resolve(Pretrain, {"data": ("a",), "out": "out", "fp8_backend": "torch"}).fp8_scaling == "current"


@pytest.mark.parametrize("name", ["python-stdlib", "qwen2-19m", "llama-465k", "builtin:5m", "builtin:350m"])
def test_version_1_is_known_by_its_built_in_shape(tmp_path, name):
    as_version_1(tmp_path, "pretrain", **{f"model.{key}": value for key, value in recipes.read(name)["model"].items()})
    assert run_record.read(tmp_path).chosen["shape"] == name


def test_version_1_asks_for_what_it_did_not_store(tmp_path, capsys):
    as_version_1(tmp_path / "out", "pretrain")
    assert "An earlier release began it, so its --data" in refused(capsys, "pretrain", "--out", "out")


def test_a_run_in_fp16_needs_a_gpu(tmp_path, capsys):
    as_version_1(tmp_path / "out", "pretrain", precision="fp16")
    assert "Resume it on one" in refused(capsys, "pretrain", "--device", "cpu", "--out", "out")


def test_the_default_folder_is_named_after_the_data_or_what_it_was_prepared_from(tmp_path, pretraining):
    run("prepare", *pretraining[:4], "--out", "tokens")
    write_examples(tmp_path / "my rows.jsonl")
    assert resolve(Pretrain, {"data": ("tokens@2",)}).out == "runs/pretrain-text"
    assert resolve(Finetune, {"data": ("my rows.jsonl@0.5",)}).out == "runs/finetune-my-rows"
    assert resolve(Prepare, {"recipe": "llama-465k"}).out == "runs/prepare-llama-465k"


def test_a_larger_tokenizer_raises_a_recipes_vocabulary_and_not_a_flags(tmp_path, pretraining, base_model, capsys):
    (tmp_path / "mine.toml").write_text("vocab-size = 270")
    arguments = [*pretraining, "--tokenizer", base_model, "--recipe", "mine.toml", "--dry-run"]
    run("pretrain", *arguments)
    assert "vocabulary 300" in capsys.readouterr().err
    assert "cannot hold the 300 tokens" in refused(capsys, "pretrain", *arguments, "--vocab-size", 270)
