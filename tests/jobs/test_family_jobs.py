"""The commands, from an empty shape to answers, on each kind of layer."""

import pytest
import torch
from commands import assert_same_run, metrics, refused, run, summary, write_examples, write_text
from tiny import CPU, config_of, load_theirs, packed, random_documents, their_logits

from nanotrain.formats.model_folder import Storage
from nanotrain.formats.pretrained import Pretrained


def pretraining_of(folder, variant, **changes):
    config_of(variant, **changes).to_json_file(folder / "shape.json")
    text = write_text(folder / "text.txt")
    return ["--data", text, "--model", folder / "shape.json", "--seq-len", 64, "--batch-size", 4, "--precision", "fp32"]


@pytest.mark.parametrize("variant", ["gemma4", "olmo3", "gpt2", "lfm2", "qwen3_5"])
def test_it_pretrains_resumes_exactly_takes_lora_on_int8_and_merges(tmp_path, variant):
    arguments = [*pretraining_of(tmp_path, variant), "--steps", 20, "--optimizer", "muon"]
    run("pretrain", *arguments, "--out", tmp_path / "whole")
    run("pretrain", *arguments, "--stop-after-minutes", 1e-9, "--out", tmp_path / "base")
    run("pretrain", *arguments, "--recompute", "--out", tmp_path / "base")
    assert_same_run(tmp_path / "base", tmp_path / "whole")
    assert metrics(tmp_path / "base")[-1]["loss"] < metrics(tmp_path / "base")[0]["loss"] - 1

    data, tuned = write_examples(tmp_path / "examples.jsonl"), tmp_path / "tuned"
    flags = ["--lora", "--base-precision", "int8", "--lr", 0.003, "--steps", 6, "--eval-fraction", 0.2]
    run("finetune", "--model", tmp_path / "base", "--data", data, *flags, "--out", tuned)
    assert summary(tuned)["best_eval_loss"] < summary(tuned)["initial_eval_loss"]
    run("export", "--model", tuned, "--merge")
    ours, documents = Pretrained(str(tuned)).load(CPU, Storage()), random_documents()
    documents = [document % ours.config.vocab_size for document in documents]
    expected = their_logits(load_theirs(tuned / "merged"), documents)
    torch.testing.assert_close(ours.logits(packed(documents)), expected, atol=1e-4, rtol=0)


def test_a_run_does_not_resume_with_another_window(tmp_path, capsys):
    flags = ["--steps", 3, "--out", tmp_path / "out"]
    run("pretrain", *pretraining_of(tmp_path, "mistral"), *flags, "--stop-after-minutes", 1e-9)
    assert "sliding_window" in refused(
        capsys, "pretrain", *pretraining_of(tmp_path, "mistral", sliding_window=9), *flags
    )


@pytest.mark.parametrize("length,shares", [(48, True), (128, False)])
def test_longrope_shares_starts_only_among_short_rows(tmp_path, capsys, length, shares):
    run("pretrain", *pretraining_of(tmp_path, "phi3"), "--steps", 1, "--out", tmp_path / "base")
    flags = ["--data", write_examples(tmp_path / "rows.jsonl"), "--template", "none", "--seq-len", length, "--dry-run"]
    run("finetune", "--model", tmp_path / "base", *flags, "--allow-cuts", "--out", tmp_path / "out")
    assert ("do not share their starts" not in capsys.readouterr().err) == shares
