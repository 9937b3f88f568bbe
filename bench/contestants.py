"""A training step, ready to call: ours, and the one that people write with transformers and peft."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from bench.shapes import LORA, LR, Shape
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


def with_transformers(shape: Shape, precision: str, device: torch.device, autocast: bool, compiled: bool) -> Step:
    """With `autocast` the weights are fp32; without, they have the precision's dtype."""
    import peft
    import transformers

    dtype, keys = DTYPES[precision], shape.spec.json | {"use_cache": False}
    config = transformers.AutoConfig.for_model(**keys)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32 if autocast else dtype)
    if shape.lora_targets:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=list(shape.lora_targets), **LORA))
    model.to(device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=LR, fused=True)
    forward = torch.compile(model) if compiled else model

    def step() -> float:
        ids = torch.randint(config.vocab_size, (shape.windows, shape.length), device=device)
        with torch.autocast(device.type, dtype, enabled=autocast):
            loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
