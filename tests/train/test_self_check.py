"""Faults are planted in a GPU's fast path, as it runs on a CPU with a stand-in for CUDA graphs."""

import pytest
import torch
from commands import run, weights
from cuda_graph import Recording, on_a_card
from tiny import CPU, config_of

import nanotrain
from bench import gpu_checks
from nanotrain import ops
from nanotrain.config.settings import Pretrain
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.spec import parse_spec
from nanotrain.ops import cuda, hardware
from nanotrain.run import setup
from nanotrain.train import apple, graphs, memory, self_check
from nanotrain.train.machine import Machine, StepShape


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(hardware, "compiles", lambda device: True)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(ops, "_replacements", lambda tensor: {} if ops.reference_only else cuda.OPS)
    monkeypatch.setattr(self_check, "is_needed", lambda device: True)
    with on_a_card(monkeypatch, 1e9):
        yield
    ops.use_reference_only(False)


def leave_stale(monkeypatch, is_stale):
    """Such inputs keep the values that their graph was recorded with."""
    arrays, first = graphs._Inputs._arrays, {}

    def send(self, inputs):
        old = first.setdefault(self, arrays(inputs))
        sent = [
            was if is_stale(index, now) else now
            for index, (was, now) in enumerate(zip(old, arrays(inputs), strict=True))
        ]
        for start, array in zip(self.starts, sent, strict=False):
            self.buffer.numpy()[start : start + array.nbytes] = array.reshape(-1).view("uint8")

    monkeypatch.setattr(graphs._Inputs, "send", send)


def stale_tokens(monkeypatch):
    leave_stale(monkeypatch, lambda index, array: index == 0 and array.ndim)


def frozen_rate(monkeypatch):
    leave_stale(monkeypatch, lambda index, array: index == 0 and not array.ndim)


def rows_see_each_other(monkeypatch):
    def attention(qkv, segments, *rest):
        ends = torch.full_like(segments.ends, len(qkv))
        return cuda.attention.attention(qkv, segments._replace(ends=ends, uniform=False), *rest)

    monkeypatch.setitem(cuda.OPS, "attention", attention)


def wrong_when_compiled(monkeypatch):
    def compile(function, **options):
        if type(getattr(function, "__self__", None)).__name__ != "Norm":
            return function
        return lambda stream, branches, dtype: function(stream, [2 * x for x in branches], dtype)

    monkeypatch.setattr(torch, "compile", compile)


def second_moment_is_lost(monkeypatch):
    def adamw(weights, states, step):
        cuda.adamw.adamw(weights, [state._replace(square=state.square.clone()) for state in states], step)

    monkeypatch.setitem(cuda.OPS, "adamw", adamw)


def capture_fails(monkeypatch):
    def graph(*arguments, **options):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "graph", graph)


FAULTS = {  # and what the run must give up
    stale_tokens: ["CUDA graphs"],
    frozen_rate: ["CUDA graphs"],
    wrong_when_compiled: ["CUDA graphs", "compiled blocks"],
    rows_see_each_other: ["CUDA graphs", "compiled blocks", "the GPU's own ops"],
    second_moment_is_lost: ["CUDA graphs", "compiled blocks", "the GPU's own ops"],
    capture_fails: [],
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("command", ["finetune", pytest.param("pretrain", marks=pytest.mark.slow)])
def test_a_planted_fault_is_caught_and_the_run_ends_with_the_references_weights(
    tmp_path, pretraining, finetuning, card, monkeypatch, capsys, fault, command
):
    """Both begin with matrices of zeros, behind which a fault could hide."""
    arguments = [*pretraining] if command == "pretrain" else [*finetuning, "--seq-len", 128]
    # AdamW magnifies the rounding of a gradient near 0, which Muon does not.
    arguments += [
        "--precision",
        "fp32",
        "--lr",
        1e-3,
        "--optimizer",
        "adamw" if fault is second_moment_is_lost else "muon",
    ]
    ops.use_reference_only(True)
    run(command, *arguments, "--no-compile", "--out", tmp_path / "reference")
    ops.use_reference_only(False)
    capsys.readouterr()
    fault(monkeypatch)
    run(command, *arguments, "--out", tmp_path / "out")
    warnings = [line for line in capsys.readouterr().err.splitlines() if "self-check" in line or "CUDA graph" in line]
    assert len(warnings) == max(1, len(FAULTS[fault]))
    assert all(f"failed with {path}:" in line for path, line in zip(FAULTS[fault], warnings, strict=False))
    found, expected = weights(tmp_path / "out/final"), weights(tmp_path / "reference/final")
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    "flags",
    [
        {"lora": True, "shares": True},
        {"precision": "bf16", "state_precision": "bf16"},
        {"rows": False, "optimizer": "muon", "precision": "fp16"},
        {"lora": True, "base": "int4", "recompute": True},
        {"precision": "fp8", "state_precision": "bf16", "keeps_casts": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.one_in(3)
def test_the_check_passes_a_sound_path_and_changes_no_bit(card, monkeypatch, capsys, flags, steps_before):
    """A resumed run has moments to keep, too."""
    monkeypatch.setattr(self_check, "_KEPT_IN_MEMORY", 1000)

    def train(is_checked):
        trainer = gpu_checks._trainer("cpu", compile=True, **flags)
        for step in range(steps_before + 3):
            trainer._is_unchecked = is_checked and step == steps_before
            gpu_checks._step(trainer, gpu_checks._examples(step, flags.get("rows", True)), 1e-3 / (1 + step))
            metrics = trainer.read()
        assert trainer.path == "CUDA graphs" and Recording.replays
        return metrics, trainer.parameters, trainer.optimizer.moments, vars(trainer.state) | {"trend": None}

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)
    assert "warning" not in capsys.readouterr().err


def test_a_users_loop_is_checked_without_calling_their_loss(base_model, card, monkeypatch, capsys):
    rows_see_each_other(monkeypatch)
    calls, rows = [], [{"text": "One, two and three."}, {"text": "Then four came, and five."}]
    trainer = nanotrain.Trainer(base_model, lora=True, precision="fp32")
    together = trainer.forward_backward(rows, loss=lambda logprobs, rows: calls.append(1) or -logprobs[1].mean())
    assert calls == [1] and "failed with the GPU's own ops" in capsys.readouterr().err
    assert together.loss == pytest.approx(trainer.forward_backward(rows[1:]).loss, rel=1e-5)


def test_a_run_with_a_teacher_keeps_its_graphs(tmp_path, finetuning, base_model, card, capsys):
    run(
        "finetune",
        *finetuning,
        "--seq-len",
        128,
        "--template",
        "none",
        "--teacher",
        base_model,
        "--out",
        tmp_path / "o",
    )
    assert "self-check" not in capsys.readouterr().err and Recording.replays


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interrupted_check_leaves_no_trace_and_is_taken_again(card, monkeypatch, error):
    def interrupted(*arguments):
        raise error

    trainer, rows = gpu_checks._trainer("cpu", compile=True, lora=True), gpu_checks._examples(0, True)
    before = {name: weight.clone() for name, weight in trainer.parameters.items()}
    monkeypatch.setitem(cuda.OPS, "adamw", interrupted)
    with pytest.raises(error):
        gpu_checks._step(trainer, rows, 1e-3)
    torch.testing.assert_close(trainer.parameters, before, rtol=0, atol=0)
    assert trainer._is_unchecked and not trainer.has_gradients and (trainer.state.step, trainer.state.updates) == (0, 0)
    assert not any(moment.any() for moment in trainer.optimizer.moments["mean"].values())


def test_a_check_that_cannot_run_says_so_and_the_run_goes_on(card, monkeypatch, capsys):
    def too_large(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(
        ops, "_replacements", lambda tensor: {"attention": too_large} if ops.reference_only else cuda.OPS
    )
    trainer = gpu_checks._trainer("cpu", compile=True)
    gpu_checks._step(trainer, gpu_checks._examples(0, True), 1e-3)
    assert "is not checked" in capsys.readouterr().err and trainer.path == "CUDA graphs"
    assert trainer.read()["loss"] > 0 and trainer.state.updates == 1


def test_an_overflow_in_fp16_does_not_excuse_a_fault(card, monkeypatch, capsys):
    monkeypatch.setattr(self_check, "_LOSS_SCALE", 2.0**30)
    rows_see_each_other(monkeypatch)
    gpu_checks._step(gpu_checks._trainer("cpu", precision="fp16"), gpu_checks._examples(0, True), 1e-3)
    assert "failed with the GPU's own ops" in capsys.readouterr().err


def test_a_graph_that_cannot_be_recorded_again_leaves_the_step_whole(card, monkeypatch):
    def train(fails):
        trainer = gpu_checks._trainer("cpu", compile=True)
        for step in range(3):
            if step == 1 and fails:
                trainer.release_graphs()
                capture_fails(monkeypatch)
            gpu_checks._step(trainer, gpu_checks._examples(step, True), 1e-3)
        assert bool(trainer.graphs) != fails
        return trainer.parameters

    torch.testing.assert_close(train(False), train(True), rtol=0, atol=1e-6)


def test_graphs_can_be_left_out_alone(card):
    assert gpu_checks._trainer("cpu", compile=True, cuda_graphs=False).path == "compiled blocks"


@pytest.mark.parametrize("switch", ["TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"])
def test_torchs_switches_turn_off_compiling_and_graphs(monkeypatch, switch):
    assert hardware.compiles(torch.device("cuda"))
    monkeypatch.setenv(switch, "1")
    assert not hardware.compiles(torch.device("cuda"))


def test_a_build_without_flash_attention_takes_masks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    for is_built in (True, False):
        monkeypatch.setattr(cuda.attention, "_IS_BUILT_WITH_FLASH", is_built)
        assert cuda.attention.has_flash(torch.device("cuda"), torch.bfloat16) == is_built


@pytest.mark.parametrize("variant", ["llama3", "gemma4", "qwen3_5"])
@pytest.mark.parametrize("seconds,error,is_taken", [(0.5, 1, True), (1, 1, False), (0.5, 1.2, False)])
@pytest.mark.one_in(2)
def test_auto_takes_apples_gpu_where_it_is_right_and_quicker(monkeypatch, capsys, variant, seconds, error, is_taken):
    trial, devices = apple._trial, iter([(seconds, error), (1, 1)])

    def timed(model, batch):
        (outcome, _), (seconds, factor) = trial(model, batch), next(devices)
        return outcome._replace(gradients={name: x * factor for name, x in outcome.gradients.items()}), seconds

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(apple, "GPU", torch.device("cpu:0"))
    monkeypatch.setattr(apple, "_trial", timed)
    machine = setup.fitted_to(Machine(device=CPU), Pretrain(), parse_spec(config_of(variant).to_dict(), variant))
    assert (machine.device is apple.GPU) == is_taken
    assert ("failed the self-check" in capsys.readouterr().err) == (error != 1)


def test_apples_gpu_is_charged_for_attentions_scores_and_explained_when_full():
    model, step = (
        model_folder.on_meta(parse_spec(gpu_checks.LLAMA, "")),
        StepShape(examples=2, max_length=4096, uniform=True),
    )
    peaks = [
        setup.estimate_for(Pretrain(), Machine(device=torch.device(name)), model, 4096, None, step).peak(8192)
        for name in ("mps", "cuda")
    ]
    assert peaks[0] - peaks[1] >= 2 * 2 * 4 * 4096**2 * 4  # layers, windows, heads, scores, bytes
    with (
        pytest.raises(nanotrain.UserError, match="--pass-tokens 4096"),
        memory.explaining_a_full_gpu(4096, 8192, False),
    ):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")
