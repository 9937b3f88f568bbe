"""What a GPU would run, on the CPU and on the meta device. bench/gpu_check.py runs the same checks on a real one."""

import importlib.util
import os
import subprocess
import sys
import types

import modal
import pytest
import torch
from commands import assert_close_metrics, refused, run, summary, weights
from shared_data import ROOT
from tiny import example, load_ours, random_model, trainer_for

from bench import gpu_checks
from bench.shapes import SHAPES
from nanotrain.model import folder
from nanotrain.model.adapter import AdapterConfig
from nanotrain.ops import backend, device, reference
from nanotrain.ops.shapes import AdamWStep, Extent, Heads
from nanotrain.settings import Pretrain
from nanotrain.train import engine, hardware, machine

META = torch.device("meta")


@pytest.fixture
def compiling(monkeypatch):
    """Traces forward and backward as on a GPU, and leaves out only the code generation."""
    monkeypatch.setattr(hardware, "compiles", lambda device: True)
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, mode=None, **options: real(f, backend="aot_eager", **options))
    torch.compiler.reset()
    device.warn_uncompiled.cache_clear()


@pytest.mark.parametrize("name", ["parity", "packing", "fp16", "optimizers", "fp8_torch", "resume"])
def test_the_gpu_checks_hold_on_the_cpu(name):
    gpu_checks.CHECKS[name]("cpu")


@pytest.mark.parametrize("name", ["cuda_graphs", "compiled_blocks", "compiled_fp8"])
def test_whole_graphs_are_traced_once_for_all_batches(compiling, name):
    gpu_checks.CHECKS[name]("cpu")


def test_a_compiled_run_is_the_uncompiled_one(tmp_path, finetuning, compiling):
    arguments = [*finetuning, "--seq-len", 128, "--precision", "fp32", "--eval-fraction", 0.2, "--template", "none"]
    run("finetune", *arguments, "--no-compile", "--out", tmp_path / "plain")
    with backend.use("reference"):
        run("finetune", *arguments, "--out", tmp_path / "compiled")
    assert not device.warn_uncompiled.cache_info().currsize
    assert_close_metrics(tmp_path / "compiled", tmp_path / "plain", 1e-4)


def test_a_failure_to_compile_warns_and_the_run_goes_on(tmp_path, pretraining, compiling, monkeypatch, capsys):
    def broken(graph, inputs):
        raise RuntimeError("no triton")

    monkeypatch.setattr(torch, "compile", lambda f, **options: torch._dynamo.optimize(broken)(f))
    with backend.use("reference"):
        run("pretrain", *pretraining, "--out", tmp_path / "out")
    assert capsys.readouterr().err.count("goes on uncompiled") == 1 and summary(tmp_path / "out")["steps"] == 6


@pytest.mark.parametrize(
    "dtype,flags,arrangement",
    [
        (torch.bfloat16, {}, {}),
        (torch.float16, {}, {}),
        (torch.bfloat16, {"optimizer": "muon"}, {}),
        (torch.bfloat16, {"state_precision": "bf16"}, {}),
        (torch.bfloat16, {}, {"fp8": True}),  # the meta device enforces CUDA's layouts and multiples of 16
        (torch.bfloat16, {"lora": True}, {"fp8": True}),
        (torch.bfloat16, {"lora": True, "varlen": True}, {}),
        (torch.bfloat16, {"lora": True, "varlen": True}, {"compile_for": Extent(40, False), "most_examples": 3}),
    ],
)
def test_a_whole_step_runs_on_the_meta_device(monkeypatch, dtype, flags, arrangement):
    """There, reading a value raises, and so does an operand that was left on the CPU."""
    flags, spec = dict(flags), SHAPES["qwen2-19m"].spec.changed(num_hidden_layers=2)
    monkeypatch.setattr(engine, "compiled", lambda function, **options: function)
    if flags.pop("varlen", False):
        monkeypatch.setattr(device, "has_varlen", lambda qkv, heads: True)
    model = folder.on_meta(spec).to(hardware.DTYPES[flags.get("state_precision", "fp32")])
    model.compute_dtype, model.recompute = dtype, "lora" in flags
    if flags.pop("lora", False):
        config = AdapterConfig.new("", None, ["v_proj"], lora_dropout=0.1, trainable_token_indices=[5])
        config.apply(model.requires_grad_(False), spec.family, seed=0)
    trainer = trainer_for(model, 50, Pretrain(**flags), META, **arrangement)
    for _ in range(2):
        trainer.launch(trainer.prepare([example(torch.arange(n), 3) for n in (20, 8, 38)]), 1e-3)
    assert trainer.state.tokens == 2 * 63
    with pytest.raises(NotImplementedError, match="meta"):
        trainer.read()


@pytest.mark.parametrize("lengths", [[5, 1, 9], [6, 6]])
def test_attention_without_host_reads_is_the_reference(lengths):
    heads, qkv = Heads(4, 2, 8), torch.randn(sum(lengths), 64)
    boundaries, positions = torch.tensor([0, *lengths]).cumsum(0).int(), torch.cat(list(map(torch.arange, lengths)))
    found = device.attention(qkv, positions, boundaries, Extent(max(lengths), len(set(lengths)) == 1), heads)
    torch.testing.assert_close(found, reference.attention(qkv, boundaries, heads))


def test_fused_adamw_is_the_reference_and_skips_a_step():
    fused = [torch.randn(50), torch.zeros(50), torch.zeros(50)]
    plain = [tensor.clone() for tensor in fused]
    for number, applies in ((1, True), (1, False), (2, True)):
        grad = torch.randn(50) if applies else torch.full((50,), torch.nan)
        step = AdamWStep(0.1, 0.9, 0.95, 1e-8, 0.1, *map(torch.tensor, (0.3, number, applies)))
        reference.adamw(plain[0], grad, *plain[1:], step)
        device.fused_adamw([fused[0]], [grad], [fused[1]], [fused[2]], step)
    torch.testing.assert_close(fused, plain)


def test_bf16_state_follows_fp32_at_a_rate_that_plain_rounding_would_lose(tmp_path):
    random_model("llama").bfloat16().save_pretrained(tmp_path)
    rows, changes = list(map(example, torch.randint(301, (2, 12)))), []
    for name in ("fp32", "bf16"):
        model = load_ours(tmp_path)[0].to(hardware.DTYPES[name])
        trainer = trainer_for(model, 100, Pretrain(state_precision=name))
        losses = [trainer.step(rows, 1e-5).loss for _ in range(40)]  # a fiftieth of the gap between bf16 values at 0.1
        changes.append(losses[-1] - losses[0])
    assert changes[1] == pytest.approx(changes[0], rel=0.1)


def test_bf16_state_is_saved_as_it_is_and_resumes_exactly(tmp_path, pretraining, capsys):
    arguments = [*pretraining, "--state-precision", "bf16"]
    run("pretrain", *arguments, "--out", tmp_path / "whole")
    run("pretrain", *arguments, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    assert "--state-precision" in refused(capsys, "pretrain", *pretraining, "--out", tmp_path / "out")
    run("pretrain", *arguments, "--out", tmp_path / "out")
    found, expected = weights(tmp_path / "out/final"), weights(tmp_path / "whole/final")
    assert all(found[name].dtype == torch.bfloat16 and torch.equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize("name,parameters", [("llama2-7b", 6_738_415_616), ("llama3-8b", 8_030_261_248)])
def test_the_large_shapes_are_estimated_to_fit_80_gb_in_one_pass(name, parameters):
    shape, card = SHAPES[name], machine.Machine(Pretrain(precision="bf16", state_precision="bf16", device="cpu"))
    card.device = META
    footprint = card.footprint(shape.on_meta(), shape.length, 84e9)
    assert footprint.trained == parameters and not footprint.recompute
    assert card.usual_pass(footprint, shape.length, shape.windows, shape.length, 84e9) == 2048


@pytest.mark.parametrize("capability,best", [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_precision_follows_the_card(monkeypatch, capability, best):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")
    assert hardware.choose_precision(Pretrain(), torch.device("cuda")) == best
    with pytest.raises(hardware.UserError, match=rf"capability 8\.9 .* Use --precision {best}"):
        hardware.choose_precision(Pretrain(precision="fp8"), torch.device("cuda"))


def test_the_check_needs_no_tyro_or_datasets_and_carries_on_past_a_failure(tmp_path):
    for name in ("tyro", "datasets", "transformer_engine"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('broken')")
    flags = ["--device", "cpu", "--only", "fp8_te", "resume", "benchmark", "--out", tmp_path / "report.md"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert subprocess.run([sys.executable, ROOT / "bench/gpu_check.py", *flags], env=environment).returncode == 1
    report = (tmp_path / "report.md").read_text()
    assert "| fp8_te | FAILED" in report and "Transformer Engine cannot be loaded" in report
    assert "| resume | passed" in report and "| --shape llama-465k --batch-size 2 | nanotrain" in report


def test_the_modal_launcher_builds_offline(monkeypatch):
    spec = importlib.util.spec_from_file_location("modal_run", ROOT / "examples/modal_run.py")
    spec.loader.exec_module(launcher := importlib.util.module_from_spec(spec))
    assert isinstance(launcher.train, modal.Function) and launcher.app.name == "nanotrain"
    started = []
    monkeypatch.setattr(
        launcher.subprocess, "run", lambda command, **options: started.append((command, options["cwd"]))
    )
    monkeypatch.setattr(launcher, "volume", types.SimpleNamespace(commit=lambda: started.append("committed")))
    launcher.train.local("pretrain --data 'my books'")
    assert started == [(["nanotrain", "pretrain", "--data", "my books"], "/volume"), "committed"]
