import json

import pytest
from commands import assert_same_run, run, sentences, summary, write_rows

from nanotrain.config.defaults import DataSize
from nanotrain.config.settings import Finetune
from nanotrain.train.objectives import sft

LORA = {"lora_rank": 16, "lora_alpha": 32, "rslora": False, "lora_dropout": None}
LABELS, FEW_LABELS = DataSize(9800, 70_000, True), DataSize(300, 900, True)


@pytest.mark.parametrize(
    "data,width,lora,flags,expected",
    [
        (LABELS, 576, {}, {}, (1e-3, 16, 2, 0.05)),
        (FEW_LABELS, 576, {}, {}, (2e-3, 8, 5, 0.05)),
        (DataSize(13_500, 430_000, True), 576, {}, {}, (1e-3, 16, None, 0)),
        (DataSize(100_000, 100_000, True), 576, {}, {}, (1e-3, 16, None, 0)),
        (DataSize(300, 20_000, False), 64, {}, {}, (1e-3, 8, None, 0)),
        (DataSize(15_000, 1_000_000, False), 4096, {}, {}, (2e-4, 16, None, 0)),
        (FEW_LABELS, 1152, {}, {"epochs": 1}, (1e-3, 8, 1, 0)),
        (FEW_LABELS, 576, {"rslora": True}, {"steps": 10}, (5e-4, 8, None, 0)),
    ],
)
def test_they_follow_from_the_data_and_the_model(data, width, lora, flags, expected):
    found = sft.SFT(Finetune(lora=True, optimizer="adamw", **flags)).defaults(data, width, LORA | lora, is_new=True)
    assert (found["lr"], found["batch_size"], found["epochs"], found["lora_dropout"]) == expected


@pytest.mark.parametrize(
    "flags,expected", [({}, ("muon", 8e-3)), ({"lr": 1e-4}, ("adamw", 2e-3)), ({"shard": True}, ("adamw", 2e-3))]
)
def test_muon_is_taken_unless_a_rate_is_given_or_it_cannot_run(flags, expected):
    found = sft.SFT(Finetune(lora=True, **flags)).defaults(FEW_LABELS, 576, LORA, is_new=True)
    assert (found["optimizer"], found["lr"]) == expected


@pytest.fixture
def labelled(tmp_path, base_model):
    rows = [{"prompt": text, "response": "cat" if n < 12 else "dog"} for n, text in enumerate(sentences(24))]
    return ["--lora", "--model", base_model, "--data", write_rows(tmp_path / "rows.jsonl", rows)]


@pytest.mark.parametrize("most_epochs,steps", [(5, 15), (1, 3)])
def test_a_stopped_run_keeps_them_when_they_change(tmp_path, labelled, monkeypatch, most_epochs, steps):
    monkeypatch.setattr(sft, "_MOST_EPOCHS", most_epochs)
    run("finetune", *labelled, "--out", tmp_path / "whole")
    run("finetune", *labelled, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    for name, value in {"_MOST_EPOCHS": 3, "MANY_ROWS": 2, "_DROPOUT_WHEN_REPEATING": 0.3}.items():
        monkeypatch.setattr(sft, name, value)
    run("finetune", *labelled, "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    assert summary(tmp_path / "out")["steps"] == steps
    dropout = json.loads((tmp_path / "out/final/adapter_config.json").read_text())["lora_dropout"]
    assert dropout == summary(tmp_path / "out")["settings"]["lora_dropout"] == (0.05 if most_epochs > 1 else 0)


def test_flags_win(tmp_path, labelled):
    run("finetune", *labelled, "--lr", 0.003, "--batch-size", 12, "--lora-dropout", 0.2, "--out", tmp_path / "out")
    found = summary(tmp_path / "out")["settings"]
    assert (found["lr"], found["batch_size"], found["epochs"], found["lora_dropout"]) == (0.003, 12, 5, 0.2)
