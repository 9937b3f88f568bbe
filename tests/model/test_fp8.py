"""FP8 by torch._scaled_mm on the CPU, and by Transformer Engine against a stand-in and its real sources."""

import ast
import re
import subprocess
import sys
import zipfile

import peft
import pytest
import te_stand_in
import torch
from commands import assert_same_run, metrics, refused, run, summary, weights, write_shape, write_text
from shared_data import ROOT
from tiny import load_theirs

from bench import gpu_checks
from nanotrain.model import fp8

FP8 = ["--precision", "fp8"]
TE = [*FP8, "--fp8-backend", "te"]


def test_the_product_and_its_gradients_are_as_close_as_the_formats_allow():
    x, weight = (300 * torch.randn(48, 32)).bfloat16().requires_grad_(), (1e-4 * torch.randn(64, 32)).requires_grad_()
    upstream, exact = torch.randn(48, 64).bfloat16(), x.double() @ weight.double().T
    found = fp8.scaled_product(x, weight)
    ours, theirs = ([y, *torch.autograd.grad(y, (x, weight), upstream.to(y.dtype))] for y in (found, exact))
    for value, wanted, rounding in zip(ours, theirs, (2**-4, 2**-3, 2**-3), strict=True):  # e4m3, then e5m2
        assert 0 < (value.double() - wanted).norm() < rounding * wanted.norm()


def test_200_steps_end_within_2_percent_of_bf16(tmp_path):
    text, shape = write_text(tmp_path / "text.txt", 4000), write_shape(tmp_path / "shape.json")
    for precision in ("bf16", "fp8"):
        flags = ["--seq-len", 32, "--batch-size", 4, "--steps", 200, "--eval-fraction", 0.1, "--precision", precision]
        run("pretrain", "--data", text, "--model", shape, *flags, "--out", tmp_path / precision)
    ours, wanted = (summary(tmp_path / precision)["final_eval_loss"] for precision in ("fp8", "bf16"))
    assert (
        ours != wanted and ours == pytest.approx(wanted, rel=0.02) and ours < metrics(tmp_path / "fp8")[0]["loss"] / 2
    )


@pytest.mark.parametrize("flags", [FP8, TE, [*TE, "--fp8-scaling", "delayed"]], ids=["torch", "te", "delayed"])
def test_lora_recomputation_resume_and_export(tmp_path, finetuning, base_model, monkeypatch, flags):
    te_stand_in.install(monkeypatch)
    finetuning += ["--lr", 1e-3]  # at the fixture's rate, any two runs soon part
    run("finetune", *finetuning, "--precision", "bf16", "--out", tmp_path / "bf16")
    run("finetune", *finetuning, *flags, "--out", tmp_path / "whole")
    run("finetune", *finetuning, *flags, "--recompute", "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    run("finetune", *finetuning, *flags, "--recompute", "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    for ours, plain in zip(metrics(tmp_path / "out"), metrics(tmp_path / "bf16"), strict=True):
        assert ours["tokens"] == plain["tokens"] and 0 < abs(ours["loss"] / plain["loss"] - 1) < 0.03
    expected = [] if flags == FP8 else ["DelayedScaling" if "delayed" in flags else "Float8CurrentScaling"]
    assert list({type(recipe).__name__ for recipe in te_stand_in.products}) == expected

    assert weights(tmp_path / "out/final").keys() == weights(tmp_path / "bf16/final").keys()
    run("export", "--model", tmp_path / "out", "--merge", "--out", tmp_path / "merged")
    adapted, ids = (
        peft.PeftModel.from_pretrained(load_theirs(base_model), tmp_path / "out/final"),
        torch.arange(9)[None],
    )
    torch.testing.assert_close(load_theirs(tmp_path / "merged")(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)


def test_all_weights_train_through_transformer_engine_and_load_in_transformers(tmp_path, pretraining, monkeypatch):
    te_stand_in.install(monkeypatch)
    for name, flags in {"te": TE, "torch": FP8}.items():
        run("pretrain", *pretraining, *flags, "--out", tmp_path / name)
    for ours, other in zip(metrics(tmp_path / "te"), metrics(tmp_path / "torch"), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((other["loss"], other["grad_norm"]), rel=0.03)
    assert load_theirs(tmp_path / "te/final")(torch.arange(9)[None]).logits.isfinite().all()


def test_what_fp8_cannot_take_is_listed_or_refused(tmp_path, pretraining, capsys):
    out = ["--out", tmp_path / "out"]
    assert "pip install" in refused(capsys, "pretrain", *pretraining, *TE, *out)
    assert "--precision fp8" in refused(capsys, "pretrain", *pretraining, "--fp8-backend", "te", *out)
    write_shape(pretraining[3], hidden_size=24)
    assert "--precision bf16" in refused(capsys, "pretrain", *pretraining, *FP8, *out)
    write_shape(pretraining[3], intermediate_size=40)
    run("pretrain", *pretraining, *FP8, *out)
    assert re.findall(r"(?:mlp|mixer)\.\w+ \(.*?\)", capsys.readouterr().err) == ["mlp.down (32, 40)"]


def definition(wheel, module, name):
    """Follows `from ... import` to where the name is defined."""
    path = module.replace(".", "/")
    path += ".py" if f"{path}.py" in wheel.namelist() else "/__init__.py"
    for node in ast.parse(wheel.read(path)).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            package = ".".join(path.split("/")[: -node.level]) + "." if node.level else ""
            return definition(wheel, package + node.module, name)
    raise AssertionError(f"{module} has no {name}")


def test_every_name_and_keyword_is_in_the_real_wheel(tmp_path, pretraining, monkeypatch):
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary", ":all:", "-d", tmp_path]
    if subprocess.run([*download, "transformer-engine==2.20.2"]).returncode:
        pytest.skip("cannot download transformer-engine")
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))
    te_stand_in.install(monkeypatch)
    for scaling in ("current", "delayed"):
        run("pretrain", *pretraining, *TE, "--fp8-scaling", scaling, "--recompute", "--out", tmp_path / scaling)
    source = (ROOT / "nanotrain/model/fp8.py").read_text()
    assert {name.rpartition(".")[2] for name, _ in te_stand_in.calls} == set(
        re.findall(r"\b(?:te|recipe)\.(\w+)", source)
    )

    for name, keywords in te_stand_in.calls:
        node = definition(wheel, *f"transformer_engine.{name}".rsplit(".", 1))
        if keywords and isinstance(node, ast.ClassDef):
            node = next(item for item in node.body if getattr(item, "name", "") == "__init__")
        for keyword in keywords:
            assert keyword in [argument.arg for argument in node.args.args] or f"kwargs.pop('{keyword}'" in ast.unparse(
                node
            )
    linear = ast.unparse(definition(wheel, "transformer_engine.pytorch", "Linear"))
    assert "getattr(self, name) for name in self.weight_names" in linear  # so a weight that we put there is used


@pytest.mark.parametrize("flags", [{"state_precision": "bf16"}, {"lora": True}, {}], ids=str)
def test_keeping_the_weights_casts_changes_nothing_even_across_a_resume(monkeypatch, flags):
    def quick_scaled_mm(a, b, a_unit, b_unit, out_dtype, use_fast_accum):
        return (a.float() @ b.float() * a_unit * b_unit).to(out_dtype)

    def outcomes(keeps_casts):
        trainer = gpu_checks._trainer("cpu", precision="fp8", keeps_casts=keeps_casts, **flags)
        assert len(fp8.kept_casts(trainer.model)) == 8 * (keeps_casts and bool(flags))
        before = gpu_checks._outcomes(trainer, True, steps=3)
        trainer.model.blocks[0].mlp.up.weight.detach().mul_(-3)
        return before, gpu_checks._outcomes(trainer, True, steps=2)

    monkeypatch.setattr(torch, "_scaled_mm", quick_scaled_mm)
    torch.testing.assert_close(outcomes(True), outcomes(False), rtol=0, atol=0)
