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
from tiny import config_of, example, load_ours, random_model, trainer_for

from bench import gpu_checks
from bench.shapes import SHAPES
from nanotrain.common import UserError
from nanotrain.config.settings import Pretrain
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.adapter import AdapterConfig
from nanotrain.formats.hf.spec import parse_spec
from nanotrain.ops import cuda, hardware
from nanotrain.run import setup
from nanotrain.train.compiling import warn_uncompiled
from nanotrain.train.machine import Machine, StepShape, why_no_sharing
from nanotrain.train.optimizer import OptimizerConfig

META = torch.device("meta")


@pytest.fixture
def compiling(monkeypatch):
    """Traces forward and backward as on a GPU, and leaves out only the code generation."""
    monkeypatch.setattr(hardware, "compiles", lambda device: True)
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **more: real(f, backend="aot_eager", **more))
    torch.compiler.reset()
    warn_uncompiled.cache_clear()


@pytest.mark.parametrize(
    "name",
    [
        "parity",
        "other_layers",
        "packing",
        "shared_starts",
        "quantised",
        "generation",
        "fp16",
        "optimizers",
        "fp8_torch",
        "resume",
        "objectives",
    ],
)
def test_the_gpu_checks_hold_on_the_cpu(name):
    gpu_checks.CHECKS[name]("cpu")


TRACED = ["cuda_graphs", *(name for name in gpu_checks.CHECKS if "compiled" in name)]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if "other_layers" in name else name for name in TRACED]
)
@pytest.mark.one_in(3)
def test_whole_graphs_are_traced_once_for_all_batches(compiling, name):
    gpu_checks.CHECKS[name]("cpu")


@pytest.mark.parametrize("has_teacher", [False, True])
@pytest.mark.one_in(2)
def test_a_compiled_run_is_the_uncompiled_one(tmp_path, finetuning, compiling, has_teacher):
    arguments = [*finetuning, "--seq-len", 128, "--precision", "fp32", "--eval-fraction", 0.2, "--template", "none"]
    arguments += ["--lr", 1e-3]  # at the fixture's rate the loss doubles here, which magnifies rounding tenfold
    if has_teacher:
        run("finetune", *arguments, "--no-compile", "--out", tmp_path / "teacher")
        arguments += ["--teacher", tmp_path / "teacher"]
    run("finetune", *arguments, "--no-compile", "--out", tmp_path / "plain")
    with gpu_checks.without_kernels():
        run("finetune", *arguments, "--out", tmp_path / "compiled")
    assert not warn_uncompiled.cache_info().currsize
    assert_close_metrics(tmp_path / "compiled", tmp_path / "plain", 1e-4)


def test_a_failure_to_compile_warns_and_the_run_goes_on(tmp_path, pretraining, compiling, monkeypatch, capsys):
    def broken(graph, inputs):
        raise RuntimeError("no triton")

    monkeypatch.setattr(torch, "compile", lambda f, **options: torch._dynamo.optimize(broken)(f))
    with gpu_checks.without_kernels():
        run("pretrain", *pretraining, "--out", tmp_path / "out")
    assert capsys.readouterr().err.count("goes on uncompiled") == 1 and summary(tmp_path / "out")["steps"] == 6


@pytest.mark.parametrize(
    "precision,options",
    [
        ("bf16", ""),
        ("fp16", ""),
        ("bf16", "muon"),
        ("bf16", "bf16-state"),
        ("fp8", ""),  # the meta device enforces CUDA's layouts and multiples of 16
        ("fp8", "lora"),
        ("bf16", "lora varlen"),
        ("bf16", "lora varlen compiled"),
        ("fp8", "lora shares"),
        ("bf16", "lora varlen shares"),
        ("bf16", "lora varlen compiled shares"),
    ],
)
def test_a_whole_step_runs_on_the_meta_device(monkeypatch, precision, options):
    """There, reading a value raises, and so does an operand that was left on the CPU."""
    spec = SHAPES["qwen2-19m"].spec.changed(num_hidden_layers=2)
    monkeypatch.setattr("nanotrain.train.compiling.compiled", lambda function, switch, **options: function)
    if "varlen" in options:
        monkeypatch.setattr(cuda.attention, "has_varlen", lambda qkv, heads: True)
    model = model_folder.on_meta(spec).to(torch.bfloat16 if "bf16-state" in options else torch.float32)
    model.recompute = "lora" in options
    if "lora" in options:
        config = AdapterConfig.new("", None, ["v_proj"], lora_dropout=0.1, trainable_token_indices=[5])
        config.apply(model.requires_grad_(False), spec.family, seed=0)
    step, machine = StepShape(examples=3, max_length=40, uniform=False), {"device": META, "precision": precision}
    config = OptimizerConfig(muon="muon" in options)
    trainer = trainer_for(model, 50, config, step, "shares" in options, **machine, compiles="compiled" in options)
    for _ in range(2):
        trainer.launch([example(torch.arange(n), 3) for n in (20, 8, 38)], 1e-3)
    assert trainer.state.tokens == 2 * 63
    with pytest.raises(NotImplementedError, match="meta"):
        trainer.read()


@pytest.mark.parametrize("variant", ["gemma2", "gemma4", "phi3", "ministral3", "gpt2", "lfm2", "qwen3_5"])
def test_no_family_reads_the_device_in_a_step(monkeypatch, variant):
    monkeypatch.setattr(cuda.attention, "has_varlen", lambda qkv, heads: True)
    model = model_folder.on_meta(parse_spec(config_of(variant).to_dict(), variant)).to(META)
    shares = not why_no_sharing(model, Machine(device=META), 40)
    trainer = trainer_for(model, 100, shares=shares, device=META, precision="bf16")
    trainer.launch([example(torch.arange(n), 3) for n in (20, 8, 38)], 1e-3)
    assert trainer.state.computed_tokens == (63 if variant == "qwen3_5" else 37)


def test_bf16_state_follows_fp32_at_a_rate_that_plain_rounding_would_lose(tmp_path):
    random_model("llama").bfloat16().save_pretrained(tmp_path)
    rows, changes = list(map(example, torch.randint(301, (2, 12)))), []
    for name in ("fp32", "bf16"):
        model = load_ours(tmp_path)[0].to(hardware.DTYPES[name])
        trainer = trainer_for(model, 100)
        losses = [trainer.take(rows, 1e-5)["loss"] for _ in range(40)]
        changes.append(losses[-1] - losses[0])
    assert changes[1] == pytest.approx(changes[0], rel=0.1)


def test_bf16_state_is_saved_as_it_is_and_resumes_exactly(tmp_path, pretraining, capsys):
    arguments = [*pretraining, "--state-precision", "bf16"]
    run("pretrain", *arguments, "--out", tmp_path / "whole")
    run("pretrain", *arguments, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    other = [*pretraining, "--state-precision", "fp32"]
    assert "--state-precision" in refused(capsys, "pretrain", *other, "--out", tmp_path / "out")
    run("pretrain", *arguments, "--out", tmp_path / "out")
    found, expected = weights(tmp_path / "out/final"), weights(tmp_path / "whole/final")
    assert all(found[name].dtype == torch.bfloat16 and torch.equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize("name,parameters", [("llama2-7b", 6_738_415_616), ("llama3-8b", 8_030_261_248)])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_the_large_shapes_are_estimated_to_fit_80_gb_in_one_pass(monkeypatch, name, parameters, precision):
    shape, card = SHAPES[name], Machine(device=torch.device("cuda"), precision=precision, compiles=True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(cuda.attention, "_IS_BUILT_WITH_FLASH", True)
    step = StepShape(examples=shape.windows, max_length=shape.length, uniform=True)
    estimate = setup.estimate_for(Pretrain(state_precision="bf16"), card, shape.on_meta(), shape.length, 84e9, step)
    assert estimate.trained == parameters and not estimate.recompute
    assert estimate.pass_tokens(step, shape.length, 84e9) == 2048
    assert estimate.using_spare_memory(2048, 84e9).machine.keeps_fp8_casts == (precision == "fp8" and parameters < 8e9)


@pytest.mark.parametrize("capability,best", [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_precision_follows_the_card(monkeypatch, capability, best):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")
    assert hardware.choose_precision("auto", torch.device("cuda")) == best
    with pytest.raises(UserError, match=rf"capability 8\.9 .* Use --precision {best}"):
        hardware.choose_precision("fp8", torch.device("cuda"))


@pytest.mark.slow
def test_the_check_needs_no_datasets_and_carries_on_past_a_failure(tmp_path):
    for name in ("datasets", "transformer_engine"):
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


@pytest.mark.parametrize("variant", ["llama3", "gemma2", "gemma3", "gemma4"])
def test_on_a_card_without_bf16_gemma_runs_in_fp32(tmp_path, monkeypatch, variant):
    config_of(variant).save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    card = Machine(device=torch.device("cuda"), precision="fp16")
    assert setup.fitted_to(card, Pretrain(), model_folder.read_spec(tmp_path, variant)).precision == (
        "fp16" if variant == "llama3" else "fp32"
    )
