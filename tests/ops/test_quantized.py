"""A frozen base in 8 or 4 bits. The kernels are in test_kernels.py."""

import json
import shutil

import peft
import pytest
import torch
from commands import assert_same_run, metrics, refused, run, summary, write_rows
from released.surface import STORED
from tiny import load_ours, load_theirs, packed, random_documents, random_model, their_logits

from nanotrain import ops
from nanotrain.common import files
from nanotrain.formats.hf import calibration
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.ops.cpu import library
from nanotrain.ops.quantized import KINDS, Int4, Int8


def test_int8_keeps_the_digits_of_other_channels_beside_outlying_ones():
    weight = torch.randn(128, 192)
    weight[5] *= 1000
    weight[9] = 0
    error = Int8(weight.clone()).expanded() - weight
    assert (error.abs() <= weight.abs().amax(dim=1, keepdim=True) / 253).all()


def test_int4_is_within_half_a_step_of_each_group():
    weight = torch.randn(130, 96) * torch.tensor([1, 100, 0]).repeat_interleave(32)
    groups, found = weight.view(130, 3, 32), Int4(weight.clone())
    step = (groups.amax(2, keepdim=True) - groups.amin(2, keepdim=True)) / 15
    assert ((found.expanded().view_as(groups) - groups).abs() <= 0.52 * step).all()
    assert sum(buffer.nbytes for buffer in found.buffers()) == weight.numel() * Int4.bits / 8


@pytest.mark.parametrize("inputs", [96, 100])
def test_fitted_int4_changes_the_outputs_less_and_is_the_same_on_any_number_of_threads(inputs):
    weight, x = torch.randn(300, inputs), torch.randn(500, inputs) * torch.randn(inputs).exp()
    weight[0], weight[1, :32] = 0, 3
    plain, fitted = Int4(weight.clone()), Int4(weight.clone(), x.square().mean(0))
    errors = [(x @ (each.expanded() - weight).T).norm() for each in (plain, fitted)]
    assert errors[1] < 0.7 * errors[0] and torch.equal(fitted.expanded()[:2, :32], weight[:2, :32])
    torch.set_num_threads(1 + torch.get_num_threads() % 3)
    assert torch.equal(Int4(weight.clone(), x.square().mean(0)).expanded(), fitted.expanded())


def test_an_adapter_keeps_its_fit_and_a_run_without_one_its_plain_rounding(tmp_path, finetuning, capsys, monkeypatch):
    def loss_of(model, data):
        run("evaluate", "--model", model, "--data", data, "--base-precision", "int4", "--precision", "fp32", "--json")
        return json.loads(capsys.readouterr().out)["loss"]

    held_out = write_rows(tmp_path / "held.jsonl", [{"instruction": "A cat?", "response": "The old dog ran."}])
    arguments = [*finetuning, "--base-precision", "int4", "--precision", "fp32", "--eval-data", held_out]
    run("finetune", *arguments, "--out", tmp_path / "fitted")
    assert loss_of(tmp_path / "fitted", held_out) == pytest.approx(summary(tmp_path / "fitted")["best_eval_loss"], 1e-5)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(calibration, "measure", lambda *_: None)
        run("finetune", *arguments, "--out", tmp_path / "whole")
        run("finetune", *arguments, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    run("finetune", *arguments, "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    assert metrics(tmp_path / "out")[0]["loss"] != metrics(tmp_path / "fitted")[0]["loss"]
    assert loss_of(tmp_path / "out", held_out) == pytest.approx(summary(tmp_path / "out")["best_eval_loss"], 1e-5)
    run("finetune", *arguments, "--overwrite", "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "fitted")
    (tmp_path / "fitted/final/calibration.json").write_text('{"version": 1, "input_squares": {}}')
    flags = ["--model", tmp_path / "fitted", "--base-precision", "int4", "--prompt", "A"]
    assert "calibration.json" in refused(capsys, "generate", *flags)


@pytest.mark.parametrize("adapter", ["final", "checkpoints/step-4"])
@pytest.mark.parametrize("trained_on", ["int4", None])
def test_an_int4_adapter_of_release_0_2_keeps_its_plain_rounding(tmp_path, monkeypatch, adapter, trained_on):
    """That release stored no statistics, so only its run.json tells int4 from a base in floating point."""
    monkeypatch.chdir(shutil.copytree(STORED / "0.2", tmp_path / "0.2"))
    record = files.read_json(path := tmp_path / "0.2/finished/lora/run.json")
    record["identity"]["base_precision"] = trained_on
    files.write_json(path, files.with_checksum(record))
    start = Pretrained(f"finished/lora/{adapter}")
    storage = calibration.fitted(Storage(base_precision="int4"), start, torch.device("cpu"), None)
    assert (storage.input_squares is None) == (trained_on == "int4")


@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_in_fp32_is_not_rounded_to_bf16_on_its_way_back(kind, monkeypatch):
    monkeypatch.setattr(library.selected(), "has_matrix_unit", False)  # which takes int8 as any matrix in bf16
    weight, upstream = KINDS[kind](torch.randn(96, 64)), torch.randn(20, 96)
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.zeros(20, 64, dtype=dtype, requires_grad=True)
        gradients += torch.autograd.grad(ops.linear(x, weight, None, (), torch.float32), x, upstream)
    assert torch.equal(gradients[0].bfloat16(), gradients[1])


@pytest.mark.parametrize("variant", ["llama-biased", "gpt_neox"])
@pytest.mark.parametrize("kind,most", [("int8", 0.03), ("int4", 0.3)])
def test_logits_are_near_transformers_and_no_matrix_stays_in_floating_point(
    tmp_path, either_backend, variant, kind, most
):
    theirs, documents = random_model(variant), random_documents()
    theirs.save_pretrained(tmp_path)
    ours, expected = load_ours(tmp_path, torch.float32, kind)[0], their_logits(theirs, documents)
    assert 1e-4 < (ours.logits(packed(documents)) - expected).norm() / expected.norm() < most
    assert all(parameter.dim() == 1 for parameter in ours.blocks.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_lora_follows_the_unquantised_run_resumes_and_loads_in_peft(
    tmp_path, finetuning, base_model, either_backend, kind, capsys
):
    finetuning += ["--lr", 1e-3]  # at the fixture's rate, any two runs soon part
    arguments = [*finetuning, "--base-precision", kind, "--precision", "fp32"]
    run("finetune", *finetuning, "--precision", "fp32", "--out", tmp_path / "plain")
    run("finetune", *arguments, "--out", tmp_path / "whole")
    run("finetune", *arguments, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    other = [*finetuning, "--base-precision", "auto"]
    assert "--base-precision" in refused(capsys, "finetune", *other, "--out", tmp_path / "out")
    run("finetune", *arguments, "--recompute", "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    ours, plain, most = metrics(tmp_path / "out"), metrics(tmp_path / "plain"), {"int8": 0.01, "int4": 0.1}[kind]
    assert ours[0]["grad_norm"] == pytest.approx(plain[0]["grad_norm"], rel=most)
    assert ours[-1]["loss"] == pytest.approx(plain[-1]["loss"], rel=most) and ours[-1]["loss"] != plain[-1]["loss"]

    base, ids = load_theirs(base_model), torch.arange(40)[None]
    before = base(ids).logits
    adapted = [
        peft.PeftModel.from_pretrained(load_theirs(base_model), tmp_path / n / "final") for n in ("out", "plain")
    ]
    found, wanted = (model(ids).logits - before for model in adapted)
    assert (found - wanted).norm() < 5 * most * wanted.norm()


def test_evaluate_shows_what_it_costs(finetuning, capsys):
    losses = []
    for kind in ("auto", *KINDS):
        run("evaluate", *finetuning[:4], "--base-precision", kind, "--precision", "fp32", "--json")
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert len(set(losses)) == 3 and losses == pytest.approx([losses[0]] * 3, rel=0.05)


@pytest.mark.parametrize("flags", ["--no-lora", "--shard", "--precision fp8"])
def test_what_it_does_not_go_with_is_refused(finetuning, capsys, flags):
    arguments = [argument for argument in finetuning if argument != "--lora" or flags != "--no-lora"]
    assert "--base-precision" in refused(capsys, "finetune", *arguments, "--base-precision", "int8", *flags.split())
