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
from nanotrain.config.defaults import Choices
from nanotrain.config.settings import Pretrain
from nanotrain.data.example import Example
from nanotrain.formats import model_folder
from nanotrain.formats.adapter import AdapterConfig
from nanotrain.formats.spec import parse_spec
from nanotrain.ops import hardware
from nanotrain.ops.arguments import AdamWState, AdamWStep
from nanotrain.ops.cpu import library
from nanotrain.run import setup
from nanotrain.train.engine import Engine, StepShape, warn_uncompiled
from nanotrain.train.objectives.sft import SFT
from nanotrain.train.step import Trainer

SKIPPED = 3  # exit status
LENGTH, ROWS = 64, 6
_SHAPE = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_LLAMA = _SHAPE | {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
_TOLERANCE = {"fp32": 2e-3, "bf16": 2e-2, "fp16": 5e-3, "fp8": 6e-2}  # relative; fp32 is TF32 on a GPU


class Skipped(Exception):
    pass


def _trainer(
    on: str, shape: dict[str, Any] = _LLAMA, lora: bool = False, rows: bool = True, shares: bool = False, **flags: Any
) -> Trainer:
    settings = Pretrain(**{"device": on, "compile": False, "precision": "fp32"} | flags)  # type: ignore[arg-type]
    spec = parse_spec(shape, "the check")
    if settings.precision == "fp16":  # a CPU would refuse it
        machine = setup.machine_for(dataclasses.replace(settings, precision="fp32"))
        machine = dataclasses.replace(machine, precision="fp16")
    else:
        machine = setup.machine_for(settings)
    model = model_folder.on_meta(spec).to_empty(device="cpu")
    model.recompute = bool(settings.recompute)
    model.initialize(seed=0)
    model.to(machine.device, hardware.DTYPES[settings.state_precision])
    if lora:
        config = AdapterConfig.new("", None, ["q_proj", "down_proj"], r=8, lora_dropout=0.1)
        config.apply(model.requires_grad_(False), spec.family, seed=0)
    step = StepShape(examples=ROWS, max_length=LENGTH, uniform=not rows)
    engine = Engine(model, SFT(), machine, 3 * LENGTH, step, shares)
    return Trainer(engine, setup.optimizer_config(settings, Choices(seq_len=LENGTH, lr=1e-3)))


def without_kernels() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(library, "selected", lambda: None)


def _examples(step: int, rows: bool) -> list[Example]:
    """Rows begin as the one before them does, for a stretch that may be empty."""
    draw = np.random.default_rng(step)
    lengths = draw.integers(2, LENGTH + 1, ROWS) if rows else [LENGTH] * ROWS
    tokens = draw.integers(40, size=(ROWS, LENGTH + 1))
    for row, common in enumerate(draw.integers(LENGTH, size=ROWS - 1) * rows, 1):
        tokens[row, :common] = tokens[row - 1, :common]
    return [Example(row[: n + 1], np.arange(n + 1) > n // 2 * rows) for row, n in zip(tokens, lengths, strict=True)]


def _outcomes(trainer: Trainer, rows: bool, steps: int = 4) -> torch.Tensor:
    return torch.tensor([list(trainer.step(_examples(step, rows), 1e-3).values()) for step in range(steps)])


def _compare(on: str, rows: bool = True, steps: int = 4, **flags: Any) -> None:
    """Losses and gradient norms of some steps."""
    maths = {name: value for name, value in flags.items() if name in ("shape", "lora", "optimizer", "shares")}
    expected = _outcomes(_trainer("cpu", rows=rows, **maths), rows, steps)
    with without_kernels():
        trainer = _trainer(on, rows=rows, **flags)
        trainer.state.loss_scale = 1024.0
        found = _outcomes(trainer, rows, steps)
    torch.testing.assert_close(found, expected, rtol=_TOLERANCE[flags.get("precision", "fp32")], atol=0)


def _usual(on: str) -> str:
    return hardware.choose_precision("auto", torch.device(on))


def _needs(on: str, capability: tuple[int, int]) -> None:
    if on == "cuda" and torch.cuda.get_device_capability() < capability:
        raise Skipped(f"needs compute capability {capability[0]}.{capability[1]}")


def parity(on: str) -> None:
    others = [
        _LLAMA | {"model_type": "qwen3", "head_dim": 32},
        _SHAPE | {"model_type": "phi", "num_attention_heads": 2},
    ]
    for shape in (_LLAMA, *others):
        for precision in {"fp32", _usual(on)}:
            _compare(on, rows=False, shape=shape, precision=precision)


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
        trainer.step(_examples(0, True), 1e-3)
        torch.cuda.set_sync_debug_mode("error")
        trainer.launch(trainer.prepare(_examples(1, True)), 1e-3)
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
def _compiling(on: str, graphs: int) -> Iterator[None]:
    if not hardware.compiles(torch.device(on)):
        raise Skipped("only CUDA is compiled")
    from torch._dynamo.utils import counters

    counters.clear()
    yield
    assert not warn_uncompiled.cache_info().currsize, "compiling failed"
    assert counters["stats"]["unique_graphs"] == graphs, dict(counters["stats"])
    assert not counters["inductor"]["cudagraph_skips"], "CUDA graphs were skipped"


def cuda_graphs(on: str) -> None:
    with _compiling(on, graphs=1):
        _compare(on, rows=False, steps=20, precision=_usual(on), compile=True)


def compiled_blocks(on: str) -> None:
    with _compiling(on, graphs=4):  # the first block, all others, the last norm, and the head
        shape = _LLAMA | {"num_hidden_layers": 4}
        _compare(on, steps=20, shape=shape, precision=_usual(on), compile=True, lora=True, recompute=True)


def compiled_forest(on: str) -> None:
    """In 16 bits this is FlexAttention."""
    with _compiling(on, graphs=1):
        _compare(on, steps=20, precision=_usual(on), compile=True, lora=True, shares=True)


def compiled_fp8(on: str) -> None:
    _needs(on, (8, 9))
    with _compiling(on, graphs=1):
        _compare(on, precision="fp8", compile=True)


def resume(on: str) -> None:
    """Whole runs: pretraining that is stopped and resumed, LoRA on its result, and generating."""
    texts = [{"text": f"{n} and {n + 1} make {2 * n + 1}."} for n in range(600)]
    with tempfile.TemporaryDirectory() as scratch:
        (shape := Path(scratch, "shape.json")).write_text(json.dumps(_LLAMA))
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


_COMPILED = (compiled_blocks, compiled_forest, cuda_graphs, compiled_fp8, fp8_te)
_OTHERS = (resume, parity, packing, shared_starts, fp16, optimizers, fp8_torch, no_waiting)
CHECKS: dict[str, Callable[[str], None]] = {check.__name__: check for check in (*_COMPILED, *_OTHERS)}

if __name__ == "__main__":
    try:
        CHECKS[sys.argv[1]](sys.argv[2])
    except Skipped as reason:
        print(reason)
        sys.exit(SKIPPED)
