"""--base-precision auto."""

import json

import pytest
import torch
from commands import assert_same_run, metrics, run, summary

import nanotrain
from nanotrain.model.layers import linears_in
from nanotrain.ops.cpu import library
from nanotrain.ops.quantized import Int8
from nanotrain.run import int8_base
from nanotrain.train.objectives.sft import SFT

pytestmark = pytest.mark.skipif(
    not library.selected().own_matmul or library.selected().has_matrix_unit, reason="auto keeps the stored base here"
)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(int8_base, "_LEAST_WIDTH", 1)
    monkeypatch.setattr(int8_base, "_LEAST_TOKENS", 1)


def test_it_trains_as_on_int8_resumes_and_is_scored_on_the_stored_base(tmp_path, finetuning, as_if_large, capsys):
    flags = [*finetuning, "--eval-data", finetuning[3]]
    run("finetune", *flags, "--out", tmp_path / "whole")
    run("finetune", *flags, "--base-precision", "int8", "--out", tmp_path / "int8")
    run("finetune", *flags, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    run("finetune", *flags, "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    assert [step["loss"] for step in metrics(tmp_path / "out")] == [step["loss"] for step in metrics(tmp_path / "int8")]
    capsys.readouterr()
    run("evaluate", "--model", tmp_path / "out", "--data", finetuning[3], "--json")
    found, exact = summary(tmp_path / "out"), json.loads(capsys.readouterr().out)["loss"]
    assert found["settings"]["base_precision"] == "int8"
    assert found["result_eval_loss"] == pytest.approx(exact, rel=1e-6) != summary(tmp_path / "int8")["result_eval_loss"]


@pytest.mark.parametrize("flags", ["--base-precision float", "--precision fp32", "harmful", "short"])
def test_when_it_stays_in_floating_point(tmp_path, finetuning, as_if_large, monkeypatch, flags):
    if flags == "harmful":
        monkeypatch.setattr(int8_base, "_MOST_DIVERGENCE", 1e-9)
    monkeypatch.setattr(int8_base, "_LEAST_TOKENS", 10_000 if flags == "short" else 1)
    run("finetune", *finetuning, *(flags.split() if "--" in flags else ()), "--out", tmp_path / "out")
    monkeypatch.setattr(int8_base, "_LEAST_WIDTH", 256)
    run("finetune", *finetuning, *(flags.split() if "fp32" in flags else ()), "--out", tmp_path / "plain")
    assert_same_run(tmp_path / "out", tmp_path / "plain")


def test_a_run_that_began_in_floating_point_goes_on_so(tmp_path, finetuning, request):
    run("finetune", *finetuning, "--out", tmp_path / "whole")
    run("finetune", *finetuning, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    request.getfixturevalue("as_if_large")
    run("finetune", *finetuning, "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")


def test_generating_merges_an_adapter_before_it_rounds(tmp_path, finetuning):
    run("finetune", *finetuning, "--out", tmp_path / "out")
    run("export", "--model", tmp_path / "out", "--merge", "--out", tmp_path / "merged")
    ours, merged = (
        nanotrain.load(tmp_path / name, base_precision="int8")._generator.load() for name in ("out", "merged")
    )
    assert all(isinstance(linear.weight, Int8) for linear in linears_in(ours).values())
    torch.testing.assert_close(ours.state_dict(), merged.state_dict(), rtol=0, atol=0)


def test_a_step_that_led_only_on_int8_is_not_the_result(tmp_path, finetuning, as_if_large, monkeypatch):
    real = SFT.evaluate

    def evaluate(self, trainer, examples):
        is_int8 = isinstance(trainer.model.blocks[0].mlp.up.weight, Int8)
        return {"loss": real(self, trainer, examples)["loss"] - (is_int8 and trainer.state.step > 0)}

    monkeypatch.setattr(SFT, "evaluate", evaluate)
    run("finetune", *finetuning, "--eval-data", finetuning[3], "--eval-every", 3, "--out", tmp_path / "out")
    assert (summary(tmp_path / "out")["best_step"], summary(tmp_path / "out")["result_step"]) == (3, 6)
