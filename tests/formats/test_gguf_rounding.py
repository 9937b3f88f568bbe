"""q4_1: its fit, its eight-bit matrices, and what the export says that they cost."""

import math
import re
import shutil

import gguf
import pytest
import torch
from commands import refused, run, summary, write_examples
from tiny import VARIANTS, load_theirs, random_model

import nanotrain
from nanotrain.formats.gguf import rounding
from nanotrain.formats.gguf.architectures import ARCHITECTURES
from nanotrain.formats.gguf.tensors import named_tensors
from nanotrain.formats.hf import calibration
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.model.layers import linears_in
from nanotrain.ops import Batch
from nanotrain.run import stored_rows

Q4_1 = gguf.GGMLQuantizationType.Q4_1


def losses(capsys, *flags):
    capsys.readouterr()
    run("export", "--gguf", *flags)
    printed = capsys.readouterr().err
    return *map(float, re.search(r"Loss +(\S+) before rounding, (\S+) in", printed).groups()), printed


def with_the_files_weights(model, path):
    """transformers' model, by the gguf package's own reading and names."""
    stored = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(path).tensors}
    names, heads = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), model.config.num_attention_heads
    for name, parameter in model.named_parameters():
        values = stored[names.get_name(name, (".weight",))]
        if "q_proj" in name or "k_proj" in name:
            values = values.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)
        parameter.data = values.clone()
    return model


@torch.no_grad()
def loss_on(model, rows):
    total = 0
    for row in rows:
        ids = torch.tensor(row.tokens.tolist())[None]
        total += model(ids, labels=ids.masked_fill(~torch.tensor(row.scored.tolist()), -100)).loss.item() * row.targets
    return total / sum(row.targets for row in rows)


@pytest.mark.parametrize("dtype", ["q4_1", "q8_0"])
def test_the_cost_is_that_of_the_files_weights_on_the_held_out_rows(tmp_path, finetuning, capsys, dtype):
    out = tmp_path / "run"
    run("finetune", *finetuning, "--template", "none", "--eval-fraction", 0.3, "--precision", "fp32", "--out", out)
    finetuning[3].unlink()  # the run has kept what it needs
    before, after, printed = losses(capsys, "--model", out, "--dtype", dtype)
    rows = stored_rows.export_rows_of(Pretrained(str(out))).held_out
    assert len(rows) == summary(out)["eval_rows"] == 7 and "on 7 held-out rows" in printed
    assert before == pytest.approx(summary(out)["best_eval_loss"], abs=2e-3)  # merged into fp16
    run("export", "--model", out, "--merge")
    theirs = with_the_files_weights(load_theirs(out / "merged"), out / f"run-{dtype}.gguf")
    assert after == pytest.approx(loss_on(theirs, rows), abs=1e-3) and after != before


@torch.no_grad()
def test_the_fit_beats_plain_rounding_and_repeats(tmp_path, base_model):
    first, second = (nanotrain.export(base_model, gguf=True, dtype="q4_1", out=tmp_path / name) for name in "ab")
    assert first.read_bytes() == second.read_bytes()
    exact, plain = load_theirs(base_model), load_theirs(base_model)
    for name, parameter in plain.named_parameters():
        kind = Q4_1 if name.endswith("proj.weight") else gguf.GGMLQuantizationType.Q8_0
        if parameter.dim() == 2:
            parameter.data = torch.from_numpy(gguf.dequantize(gguf.quantize(parameter.data.numpy(), kind), kind))
    ids = torch.tensor(
        [row.tokens.tolist() for row in stored_rows.export_rows_of(Pretrained(str(base_model))).held_out]
    )

    def divergence(model):
        theirs, ours = (each(ids).logits.log_softmax(2) for each in (exact, model))
        return (theirs.exp() * (theirs - ours)).sum(2).mean()

    assert divergence(with_the_files_weights(load_theirs(base_model), first)) < divergence(plain)


def test_the_matrix_that_four_bits_would_hurt_most_gets_eight(tmp_path, base_model):
    folder = shutil.copytree(base_model.parent, tmp_path / "run") / "final"
    model = load_theirs(folder)
    mlp = model.model.layers[1].mlp  # it computes the same, but an outlier stretches the range of each group
    mlp.down_proj.weight.data[:, ::32] *= 50
    mlp.up_proj.weight.data[::32] /= 50
    model.save_pretrained(folder)
    path = nanotrain.export(folder, gguf=True, dtype="q4_1")
    matrices = [t for t in gguf.GGUFReader(path).tensors if t.name.startswith("blk.") and len(t.shape) == 2]
    finer = [t for t in matrices if t.tensor_type != Q4_1]
    assert "blk.1.ffn_down.weight" in [t.name for t in finer]
    assert sum(t.n_elements for t in finer) <= sum(t.n_elements for t in matrices) / 8


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_is_fitted_and_takes_the_files_weights_back(tmp_path, variant):
    random_model(variant).save_pretrained(tmp_path)
    start = Pretrained(str(tmp_path))
    model = start.load(torch.device("cpu"), Storage())
    statistics = calibration.collect(model, [list(range(1, 20))], variant, with_gradients=True)
    assert len(statistics.inputs) == len(statistics.gradients) == len(linears_in(model))
    assert all(values.sum() > 0 for values in [*statistics.inputs.values(), *statistics.gradients.values()])
    tensors = named_tensors(model, ARCHITECTURES[start.spec.model_type])
    stored = rounding.rounded(tensors, "q4_1", statistics)
    exact = {name: tensor.values() for name, tensor in tensors.items()}
    rounding.put_into_model(tensors, stored)
    for name, tensor in tensors.items():
        assert (stored[name].values() - exact[name]).norm() <= 0.2 * exact[name].norm(), name
        torch.testing.assert_close(tensor.values(), stored[name].values(), atol=1e-3, rtol=1e-3)
    assert model.logits(Batch.unscored([1, 2, 3])).isfinite().all()


def test_a_model_from_elsewhere_is_checked_on_rows_that_are_given(tmp_path, base_model, capsys):
    model, data = shutil.copytree(base_model, tmp_path / "model"), write_examples(tmp_path / "a.jsonl")
    assert "--dtype" in refused(capsys, "export", "--model", model, "--gguf", "--data", data)
    assert "absent" in refused(capsys, "export", "--model", model, "--gguf", "--dtype", "q4_1", "--data", "absent.csv")
    before, after, printed = losses(capsys, "--model", model, "--dtype", "q4_1", "--data", data)
    assert "built-in" in printed and " 24 rows" in printed and math.isfinite(after)
    assert before == pytest.approx(nanotrain.evaluate(model, data, precision="fp32")["loss"], abs=1e-4)


def test_a_classifier_is_checked_on_a_file_with_other_columns(tmp_path, base_model, saved, capsys):
    rows = [{"prompt": f"The {who} {did}", "response": who} for who in ("cat", "dog") for did in ("sat", "ran")]
    done = nanotrain.finetune(rows, model=base_model, steps=1, out=tmp_path / "Mod\u00e8le")
    flags = ["--model", done.final, "--dtype", "q8_0", "--prompt-column", "said", "--response-column", "who"]
    assert "--data" in refused(capsys, "export", "--gguf", *flags)
    *_, printed = losses(capsys, *flags, "--data", saved("a.csv", "said,who\nThe cat sat,cat\nA dog,dog"))
    assert "1 prompt" in printed and "0.0% (0 of 2;" in printed
    assert "-st -p TEXT" in printed and "ollama run modele-final-q8_0 TEXT" in printed


def test_a_runs_rows_are_not_given_to_a_model_with_another_tokenizer(tmp_path, base_model, pretraining):
    run("pretrain", *pretraining, "--vocab-size", 270, "--out", tmp_path / "run")
    assert stored_rows.export_rows_of(Pretrained(str(tmp_path / "run"))).training
    assert not stored_rows.export_rows_of(Pretrained(str(shutil.copytree(base_model, tmp_path / "run/other")))).training


def test_damaged_rows_are_named_and_not_used(tmp_path, finetuning, capsys):
    run("finetune", *finetuning, "--eval-fraction", 0.3, "--out", tmp_path / "run")
    path = tmp_path / "run" / stored_rows.EXPORT_ROWS.name
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    run("export", "--model", tmp_path / "run", "--gguf", "--dtype", "q4_1")
    printed = capsys.readouterr().err
    assert str(path) in printed and "--data" in printed
