"""Our training step, ready to call."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from bench.shapes import LR, Shape
from nanotrain.config.settings import Finetune, Training
from nanotrain.data.corpus.corpus import Tokenized
from nanotrain.data.corpus.token_file import TokenFile
from nanotrain.data.corpus.windows import window_loader
from nanotrain.data.datasets.loader import Loader
from nanotrain.data.sources import Source
from nanotrain.formats.hf import hub, model_folder
from nanotrain.model.decoder import Decoder
from nanotrain.ops.hardware import DTYPES
from nanotrain.run import loop, setup
from nanotrain.train.machine import StepShape, free_memory
from nanotrain.train.memory import MemoryEstimate
from nanotrain.train.objectives.sft import SFT
from nanotrain.train.plan import make_plan
from nanotrain.train.trainer import Trainer

Step = Callable[[], float]  # returns the loss


def _random_model(shape: Shape, storage: model_folder.Storage, device: torch.device) -> Decoder:
    model, generator = model_folder.on_meta(shape.spec), torch.Generator(device).manual_seed(0)
    for name, like in list(model.named_parameters()):
        values = torch.empty(like.shape, dtype=DTYPES[shape.stored_as], device=device)
        model.initialize_tensor(name, values, generator)
        storage.put(model, name, values, device)
    return model


def launches(trainer: Trainer, loader: Loader, settings: Training, lr: float) -> Iterator[None]:
    assert settings.steps
    examples = settings.steps * settings.batch_size
    plan = make_plan(loader, examples, settings.batch_size, lr, settings.schedule, settings.warmup, None)
    return loop.steps(trainer, SFT(), loader, plan)


def stepper(trainer: Trainer, loader: Loader, settings: Training, lr: float) -> Step:
    steps = launches(trainer, loader, settings, lr)

    def step() -> float:
        next(steps)
        return trainer.read()["loss"]

    return step


def random_windows(shape: Shape, scratch: Path) -> Loader:
    vocabulary, path = shape.spec.config.vocab_size, scratch / "random.bin"
    np.random.default_rng(0).integers(min(vocabulary, 1 << 16), size=1 << 20, dtype=np.uint16).tofile(path)
    tokens = Tokenized(Source(path.name, (path,)), [TokenFile(path)], 1 << 20)
    return window_loader([tokens], [], shape.length, vocabulary, eval_fraction=0, seed=0)


def trainer_for(
    shape: Shape, settings: Finetune, loader: Loader, weights: str | None = None
) -> tuple[Trainer, MemoryEstimate]:
    """Rows that vary in length share their starts, as they do in a fine-tune."""
    machine, uniform = setup.machine_for(settings), loader.mean_length == shape.length
    step = StepShape(examples=shape.windows, max_length=shape.length, uniform=uniform)
    free, storage = free_memory(machine.device), setup.storage_for(settings, machine)
    estimate = setup.estimate_for(settings, machine, shape.on_meta(), shape.length, free, step)
    pass_tokens = settings.pass_tokens or estimate.pass_tokens(step, float(loader.mean_length), free)
    estimate = estimate.using_spare_memory(pass_tokens, free)
    if weights:
        model = model_folder.load_model(hub.fetch(weights), shape.spec, machine.device, storage)
    else:
        model = _random_model(shape, storage, machine.device)
    model.recompute = estimate.recompute
    config = setup.optimizer_config(settings)
    return Trainer(shape.add_lora(model), SFT(), estimate.machine, pass_tokens, config, step, not uniform), estimate


def ours(shape: Shape, settings: Finetune, weights: str | None, scratch: Path) -> tuple[Step, MemoryEstimate, int]:
    """The loop's own step: loader, forward, backward, clipping and optimizer. Also its memory, and its pass size."""
    loader = random_windows(shape, scratch)
    trainer, estimate = trainer_for(shape, settings, loader, weights)
    return stepper(trainer, loader, settings, LR), estimate, trainer.pass_tokens
