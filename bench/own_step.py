"""Our training step, ready to call."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from bench.shapes import Shape
from nanotrain import hub
from nanotrain.data.corpus import Tokenized
from nanotrain.data.sources import Source
from nanotrain.data.token_file import TokenFile
from nanotrain.data.windows import window_loader
from nanotrain.model import folder
from nanotrain.model.decoder import Decoder
from nanotrain.ops.shapes import Extent
from nanotrain.settings import Finetune
from nanotrain.train.hardware import DTYPES
from nanotrain.train.loop import launched_steps
from nanotrain.train.machine import Machine
from nanotrain.train.memory import Footprint
from nanotrain.train.plan import make_plan
from nanotrain.train.step import Trainer

Step = Callable[[], float]  # returns the loss


def _random_model(shape: Shape, storage: folder.Storage, device: torch.device) -> Decoder:
    model, generator = folder.on_meta(shape.spec), torch.Generator(device).manual_seed(0)
    for name, like in list(model.named_parameters()):
        values = torch.full(like.shape, float(not name.endswith("bias")), dtype=DTYPES[shape.stored_as], device=device)
        storage.put(model, name, values.normal_(std=0.02, generator=generator) if like.dim() == 2 else values, device)
    return model


def ours(shape: Shape, settings: Finetune, weights: str | None, scratch: Path) -> tuple[Step, Footprint, int]:
    """The loop's own step: loader, forward, backward, clipping and optimizer. Also its memory, and its pass size."""
    vocabulary, path = shape.spec.config.vocab_size, scratch / "random.bin"
    np.random.default_rng(0).integers(min(vocabulary, 1 << 16), size=1 << 20, dtype=np.uint16).tofile(path)
    tokens = Tokenized(Source(path.name, (path,)), [TokenFile(path)], 1 << 20)
    loader = window_loader([tokens], [], shape.length, vocabulary, eval_fraction=0, seed=0)

    machine, frozen = Machine(settings), bool(shape.lora_targets)
    room = machine.room()
    footprint = machine.footprint(shape.on_meta(), shape.length, room)
    settings.recompute = footprint.recompute
    pass_tokens = settings.pass_tokens or machine.usual_pass(footprint, shape.length, shape.windows, shape.length, room)
    quantized = None if settings.base_precision == "auto" else settings.base_precision
    storage = folder.Storage(machine.dtype if frozen else machine.state_dtype, frozen, quantized)
    if weights:
        model = folder.load_model(hub.fetch(weights), shape.spec, machine.device, storage)
    else:
        model = _random_model(shape, storage, machine.device)
    engine = machine.engine(shape.add_lora(model), pass_tokens, Extent(shape.length, True), shape.windows)
    trainer = Trainer(engine, settings)
    steps = launched_steps(trainer, loader, make_plan(settings, loader))
    return lambda: next(steps) or trainer.read().loss, footprint, pass_tokens
