"""The checks that gpu_check.py runs, each in a process of its own: python -m bench.gpu_checks NAME DEVICE.

The yardstick is the CPU in fp32, which the test suite holds against transformers.
"""

import contextlib
import dataclasses
import importlib.util
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import nanotrain
from nanotrain import ops
from nanotrain.config.settings import Pretrain
from nanotrain.data.datasets.example import Example, Group
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.adapter import AdapterConfig
from nanotrain.formats.hf.spec import parse_spec
from nanotrain.inference.engine import Engine as Decoding
from nanotrain.inference.sampling import Completion, Sampler
from nanotrain.model.layers import linears_in
from nanotrain.ops import Batch, hardware
from nanotrain.ops.arguments import AdamWState, AdamWStep
from nanotrain.ops.cpu import library
from nanotrain.ops.cuda import checked
from nanotrain.ops.quantized import Int8
from nanotrain.run import setup
from nanotrain.train.compiling import warn_uncompiled
from nanotrain.train.machine import StepShape
from nanotrain.train.objectives.sft import SFT
from nanotrain.train.trainer import Trainer

SKIPPED = 3  # exit status
LENGTH, ROWS = 64, 6
_SHAPE = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
LLAMA = _SHAPE | {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
_PHI = _SHAPE | {"model_type": "phi", "num_attention_heads": 2, "vocab_size": 317}
_KINDS = ["sliding_attention", "full_attention"]
_WINDOWS = {"head_dim": 32, "sliding_window": 20, "layer_types": _KINDS}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [3.0] * 16}
_OTHER_LAYERS: dict[str, tuple[dict[str, Any], int]] = {  # a model with each, and the traces that its blocks take
    "gemma2": (_WINDOWS | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, 2),
    "gemma4_text": (
        _WINDOWS
        | {"num_hidden_layers": 4, "layer_types": _KINDS * 2, "num_kv_shared_layers": 2}
        | {"global_head_dim": 64, "vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 16},
        4,
    ),
    "smollm3": ({"no_rope_layers": [0, 1]}, 2),
    "phi3": ({"original_max_position_embeddings": 40, "rope_scaling": _LONG_ROPE}, 1),
    "lfm2": ({"full_attn_idxs": [1]}, 2),
    "qwen3_5_text": ({"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}, 2),
}
_TOLERANCE = {"fp32": 2e-3, "bf16": 2e-2, "fp16": 5e-3, "fp8": 6e-2}  # relative; fp32 is TF32 on a GPU


class Skipped(Exception):
    pass


def _trainer(
    on: str,
    shape: dict[str, Any] = LLAMA,
    lora: bool = False,
    rows: bool = True,
    shares: bool = False,
    base: str = "",
    keeps_casts: bool = False,
    **flags: Any,
) -> Trainer:
    settings = Pretrain(**{"device": on, "compile": False, "precision": "fp32"} | flags)  # type: ignore[arg-type]
    spec = parse_spec(shape, "the check")
    if settings.precision == "fp16":  # a CPU would refuse it
        machine = setup.machine_for(dataclasses.replace(settings, precision="fp32"))
        machine = dataclasses.replace(machine, precision="fp16")
    else:
        machine = setup.machine_for(settings)
    machine = dataclasses.replace(machine, keeps_fp8_casts=keeps_casts)
    model = model_folder.on_meta(spec).to_empty(device="cpu")
    model.recompute = bool(settings.recompute)
    model.initialize(seed=0)
    model.to(machine.device, hardware.DTYPES[settings.state_precision])
    for name, linear in linears_in(model).items() if base else ():
        model_folder.Storage(base_precision=base).put(model, f"{name}.weight", linear.weight.detach(), machine.device)
    if lora:
        config = AdapterConfig.new("", None, ["q_proj", "v_proj", "down_proj"], r=8, lora_dropout=0.1)
        config.apply(model.requires_grad_(False), spec.family, seed=0)
        for name, parameter in model.named_parameters():
            if name.endswith(".b"):  # zeros would hide what comes before them
                values = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
                parameter.detach().copy_(0.05 * values)
    step = StepShape(examples=ROWS, max_length=LENGTH, uniform=not rows)
    pass_tokens = (2 if shares else 3) * LENGTH  # so that some steps take two micro-batches
    return Trainer(model, SFT(), machine, pass_tokens, setup.optimizer_config(settings), step, shares)


def without_kernels() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(library, "selected", lambda: None)


def _examples(step: int, rows: bool) -> list[Group]:
    """Rows begin as the one before them does, for a stretch that may be empty."""
    draw = np.random.default_rng(step)
    lengths = draw.integers(2, LENGTH + 1, ROWS) if rows else [LENGTH] * ROWS
    tokens = draw.integers(40, size=(ROWS, LENGTH + 1))
    for row, common in enumerate(draw.integers(LENGTH, size=ROWS - 1) * rows, 1):
        tokens[row, :common] = tokens[row - 1, :common]
    return [
        Group.of(Example(row[: n + 1], np.arange(n + 1) > n // 2 * rows))
        for row, n in zip(tokens, lengths, strict=True)
    ]


def _step(trainer: Trainer, examples: list[Group], lr: float) -> None:
    trainer.forward_backward(trainer.prepare(examples))
    trainer.step(lr)


def _outcomes(trainer: Trainer, rows: bool, steps: int = 4) -> torch.Tensor:
    """Each step's loss and gradient norm. The rate varies, and other work comes between the steps."""
    found = []
    for step in range(steps):
        _step(trainer, _examples(step, rows), 1e-3 / (1 + step % 3))
        found.append(list(trainer.read().values()))
        if step % 7 == 3:
            found.append([trainer.evaluate(_examples(99, rows))["loss"]] * 2)
        if step == 12:
            trainer.release_graphs()
    return torch.tensor(found)


def _compare(on: str, rows: bool = True, steps: int = 4, **flags: Any) -> None:
    """The outcomes, and each weight's mean gradient."""
    maths = {name: value for name, value in flags.items() if name in ("shape", "lora", "optimizer", "shares", "base")}
    yardstick, tolerance = _trainer("cpu", rows=rows, **maths), _TOLERANCE[flags.get("precision", "fp32")]
    for linear in linears_in(yardstick.model).values():
        if isinstance(weight := linear.weight, Int8):  # a CPU would round the activations too, which a GPU does not
            del linear.weight
            linear.weight = torch.nn.Parameter(weight.expanded(), requires_grad=False)
    expected = _outcomes(yardstick, rows, steps)
    with without_kernels():
        trainer = _trainer(on, rows=rows, **flags)
        trainer.state.loss_scale = 1024.0
        found = _outcomes(trainer, rows, steps)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)
    means, wanted = (each.optimizer.moments["mean"] for each in (trainer, yardstick))
    floor = 0.01 * torch.nn.utils.get_total_norm(wanted.values())  # a key's bias has no gradient but rounding
    errors = {name: float((means[name].cpu() - mean).norm() / (mean.norm() + floor)) for name, mean in wanted.items()}
    assert all(error < 5 * tolerance for error in errors.values()), errors
    assert not ops.reference_only and trainer.machine.compiles == trainer._compiled.is_on, "the self-check failed"
    if on == "cuda" and flags.get("compile") and "fp8_backend" not in flags:
        assert trainer.graphs and trainer.graphs.hold_memory, "no CUDA graph was recorded"


def _usual(on: str) -> str:
    return hardware.choose_precision("auto", torch.device(on))


def _needs(on: str, capability: tuple[int, int]) -> None:
    if on == "cuda" and torch.cuda.get_device_capability() < capability:
        raise Skipped(f"needs compute capability {capability[0]}.{capability[1]}")


def kernels(on: str) -> None:
    """Each Triton kernel against its reference. A run would only warn, and go on without it."""
    if on != "cuda":
        raise Skipped("needs CUDA")
    for (name, kernel), precision in itertools.product(checked.KERNELS.items(), {"fp32", "fp16", _usual(on)}):
        if kernel.module != "fp8" or torch.cuda.get_device_capability() >= (8, 9):
            print(name, precision, file=sys.stderr)
            kernel.check(torch.device(on), hardware.DTYPES[precision])


def generation(on: str) -> None:
    """Prompts that share starts, in batches of three: each token must be the CPU's likeliest, to within rounding."""
    prompts = [example.rows[0].tokens[:40].tolist() for example in _examples(0, rows=True)]
    yardstick = _trainer("cpu", lora=True).model
    for precision in {"fp32", _usual(on)}:
        completions = [Completion(prompt, 12, (), Sampler()) for prompt in prompts]
        Decoding(_trainer(on, lora=True, precision=precision).model, 320, most_sequences=3).run(completions)
        for prompt, completion in zip(prompts, completions, strict=True):
            logits = yardstick.logits(Batch.unscored([*prompt, *completion.tokens[:-1]]))[-12:]
            assert (logits.amax(1) - logits[range(12), completion.tokens]).max() < _TOLERANCE[precision]


def quantised(on: str) -> None:
    for base in ("int8", "int4"):
        _compare(on, precision=_usual(on), lora=True, base=base)


def parity(on: str) -> None:
    for shape in (LLAMA, LLAMA | {"model_type": "qwen3", "head_dim": 32}, _PHI):
        for precision in {"fp32", _usual(on)}:
            _compare(on, rows=False, shape=shape, precision=precision)


def other_layers(on: str) -> None:
    """Windows, caps, borrowed keys and the recurrent mixers: on rows and, where they can be, on forests."""
    for model_type, (keys, _) in _OTHER_LAYERS.items():
        shape = LLAMA | keys | {"model_type": model_type}
        _compare(on, shape=shape, precision=_usual(on), recompute=True)
        if model_type not in ("phi3", "qwen3_5_text"):
            _compare(on, shape=shape, precision=_usual(on), shares=True)


def packing(on: str) -> None:
    """fp32 takes the masked attention, and 16 bits the variable-length kernel where the card has it."""
    for precision in {"fp32", _usual(on)}:
        _compare(on, precision=precision)
        _compare(on, precision=precision, lora=True, recompute=True)


def shared_starts(on: str) -> None:
    """The same two kinds of attention, on a forest."""
    for precision in {"fp32", _usual(on)}:
        _compare(on, precision=precision, shares=True)
        _compare(on, precision=precision, shares=True, lora=True, recompute=True)


def fp16(on: str) -> None:
    _compare(on, precision="fp16")
    with without_kernels():
        trainer = _trainer(on, precision="fp16")
        trainer.state.loss_scale = 2.0**28
        outcomes = _outcomes(trainer, True, 20)
    assert not outcomes[0].isfinite().all() and outcomes[-1].isfinite().all(), outcomes
    assert 0 < trainer.state.updates < 20 and not trainer.state.skipped_in_a_row, trainer.state


def optimizers(on: str) -> None:
    _compare(on, optimizer="muon")
    _compare(on, precision=_usual(on).replace("fp32", "bf16"), state_precision="bf16")
    weight, grad, mean, square = (torch.full((1 << 16,), x, dtype=torch.bfloat16, device=on) for x in (1, 1, 0, 0))
    lr, *scalars = (torch.tensor(value, device=on) for value in (2e-4, 1.0, 1, True))
    ops.adamw_bf16(weight, AdamWState(grad, mean, square), AdamWStep(lr, 0.9, 0.95, 1e-8, 0, *scalars), 0)
    assert abs(weight.double().mean() - (1 - 2e-4)) < 2e-5, "plain rounding would lose this update"


def no_waiting(on: str) -> None:
    if on != "cuda":
        raise Skipped("needs CUDA")
    for precision, shares in itertools.product(("fp16", _usual(on)), (False, True)):
        trainer = _trainer(on, lora=True, shares=shares, precision=precision)
        _step(trainer, _examples(0, True), 1e-3)
        trainer.read()
        torch.cuda.set_sync_debug_mode("error")
        _step(trainer, _examples(1, True), 1e-3)
        torch.cuda.set_sync_debug_mode("default")


def fp8_torch(on: str) -> None:
    _needs(on, (8, 9))
    _compare(on, precision="fp8")
    _compare(on, precision="fp8", lora=True, recompute=True)


def fp8_te(on: str) -> None:
    _needs(on, (8, 9))
    if not importlib.util.find_spec("transformer_engine"):
        raise Skipped("Transformer Engine is not installed")
    _compare(on, precision="fp8", fp8_backend="te", lora=True, recompute=True, compile=True)
    _compare(on, precision="fp8", fp8_backend="te", fp8_scaling="delayed", recompute=True)


@contextlib.contextmanager
def compiling(on: str, kinds: int = 1) -> Iterator[None]:
    """One trace each of a kind of block, the last norm and the head must serve all layers and steps."""
    if not hardware.compiles(torch.device(on)):
        raise Skipped("only CUDA is compiled")
    from torch._dynamo.utils import counters

    counters.clear()
    yield
    assert not warn_uncompiled.cache_info().currsize, "compiling failed"
    assert counters["stats"]["unique_graphs"] == kinds + 2, dict(counters["stats"])


def cuda_graphs(on: str) -> None:
    with compiling(on):
        _compare(on, rows=False, steps=20, precision=_usual(on), compile=True)


def compiled_blocks(on: str) -> None:
    with compiling(on):
        shape = LLAMA | {"num_hidden_layers": 4}
        _compare(on, steps=20, shape=shape, precision=_usual(on), compile=True, lora=True, recompute=True)


def compiled_forest(on: str) -> None:
    """In 16 bits this is FlexAttention."""
    with compiling(on):
        _compare(on, steps=20, precision=_usual(on), compile=True, lora=True, shares=True)


def compiled_other_layers(on: str) -> None:
    for model_type, (keys, kinds) in _OTHER_LAYERS.items():
        with compiling(on, kinds):
            shape, shares = LLAMA | keys | {"model_type": model_type}, model_type not in ("phi3", "qwen3_5_text")
            _compare(on, steps=3, shape=shape, precision=_usual(on), compile=True, shares=shares)


def compiled_fp8(on: str) -> None:
    _needs(on, (8, 9))
    with compiling(on):
        _compare(on, precision="fp8", compile=True, state_precision="bf16", keeps_casts=True)


def compiled_fp16(on: str) -> None:
    with compiling(on):
        _compare(on, steps=20, precision="fp16", compile=True, optimizer="muon", shape=_PHI)


def compiled_int4(on: str) -> None:
    with compiling(on):
        _compare(on, steps=20, precision=_usual(on), compile=True, lora=True, base="int4")


def resume(on: str) -> None:
    """Whole runs: pretraining that is stopped and resumed, LoRA on its result, and generating."""
    texts = [{"text": f"{n} and {n + 1} make {2 * n + 1}."} for n in range(600)]
    with tempfile.TemporaryDirectory() as scratch:
        (shape := Path(scratch, "shape.json")).write_text(json.dumps(LLAMA))
        shared: dict[str, Any] = {"device": on, "compile": False, "steps": 12, "seq_len": LENGTH}
        whole = nanotrain.pretrain(texts, model=shape, out=f"{scratch}/whole", **shared)
        assert not nanotrain.pretrain(texts, model=shape, out=f"{scratch}/a", stop_after_minutes=1e-9, **shared).final
        resumed = nanotrain.pretrain(texts, model=shape, out=f"{scratch}/a", **shared)
        assert whole.summary and resumed.summary
        torch.testing.assert_close(resumed.summary["final_loss"], whole.summary["final_loss"], rtol=2e-3, atol=0)
        for base in ("auto", "int8", "int4"):
            flags: dict[str, Any] = shared | {
                "lora": True,
                "lr": 3e-3,
                "base_precision": base,
                "out": f"{scratch}/{base}",
            }
            tuned = nanotrain.finetune(texts, model=whole.out, **flags)
            assert tuned.summary and tuned.summary["best_eval_loss"] < tuned.summary["initial_eval_loss"], base
        assert nanotrain.generate(tuned, "7 and", device=on, max_new_tokens=4)


def objectives(on: str) -> None:
    """Whole runs, compiled where that is the default: DPO learns a preference, and GRPO a reward."""
    texts = [{"text": f"{n}: {'yes' if n % 2 else 'no'}"} for n in range(600)]
    pairs = [{"prompt": f"{n}:", "chosen": " yes", "rejected": " no"} for n in range(100)]

    def says_yes(completions: list[str]) -> list[bool]:
        return ["yes" in text for text in completions]

    with tempfile.TemporaryDirectory() as scratch:
        (shape := Path(scratch, "shape.json")).write_text(json.dumps(LLAMA))
        base = nanotrain.pretrain(texts, model=shape, out=scratch, device=on, compile=False, steps=40, seq_len=LENGTH)
        flags: dict[str, Any] = {"model": base.out, "device": on, "lora": True, "lr": 2e-3, "steps": 10}
        flags |= {"template": "none", "seq_len": LENGTH}
        preferred = nanotrain.finetune(pairs, out=f"{scratch}/dpo", eval_fraction=0.05, **flags).summary
        assert preferred and preferred["final_eval_pair_accuracy"] == 1, preferred
        steps: list[nanotrain.Step] = []
        nanotrain.finetune(
            pairs, reward=says_yes, max_new_tokens=4, on_step=steps.append, out=f"{scratch}/grpo", **flags
        )
        assert (steps[-1].reward or 0) > (steps[0].reward or 0) + 0.2, steps
        assert not warn_uncompiled.cache_info().currsize, "compiling failed"


_COMPILED = (compiled_forest, cuda_graphs, compiled_blocks, compiled_int4, compiled_fp8, compiled_fp16, fp8_te)
_OTHERS = (resume, generation, parity, packing, shared_starts, quantised, fp16, optimizers, fp8_torch, no_waiting)
_ALL = (kernels, compiled_other_layers, *_COMPILED, other_layers, objectives, *_OTHERS)
CHECKS: dict[str, Callable[[str], None]] = {check.__name__: check for check in _ALL}

if __name__ == "__main__":
    try:
        CHECKS[sys.argv[1]](sys.argv[2])
    except Skipped as reason:
        print(reason)
        sys.exit(SKIPPED)
