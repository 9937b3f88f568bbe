"""A training step, ready to call: ours, and the one that people write with transformers and peft."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from bench.shapes import LORA, LR, Shape
from nanotrain.data.corpus import Tokenized
from nanotrain.data.sources import Source
from nanotrain.data.token_file import TokenFile
from nanotrain.data.windows import window_loader
from nanotrain.model import folder
from nanotrain.settings import Pretrain
from nanotrain.train import hardware, memory
from nanotrain.train.loop import take_step
from nanotrain.train.plan import make_plan
from nanotrain.train.step import Trainer

Step = Callable[[], float]  # returns the loss


def ours(shape: Shape, precision: str, device: torch.device, pass_tokens: int | None, scratch: Path) -> Step:
    """The loop's own step: loader, forward, backward, clipping and optimizer."""
    dtype, vocabulary, path = hardware.DTYPES[precision], shape.spec.config.vocab_size, scratch / "random.bin"
    np.random.default_rng(0).integers(vocabulary, size=1 << 20, dtype=np.uint16).tofile(path)
    tokens = Tokenized(Source(path.name, (path,)), [TokenFile(path)], 1 << 20)
    loader = window_loader([tokens], [], shape.length, vocabulary, eval_fraction=0, seed=0)

    model = folder.on_meta(shape.spec)
    stored_as = {name: hardware.DTYPES[shape.stored_as] for name, _ in model.named_parameters()}
    folder.allocate(model, stored_as, device, dtype if shape.lora_targets else None)
    model.initialize(seed=0)
    shape.add_lora(model).compute_dtype = dtype
    hardware.keep_freed_memory()

    settings = Pretrain(batch_size=shape.windows, seq_len=shape.length, steps=10**6, lr=LR, warmup=0)
    usual = memory.footprint_of(model, dtype, recompute=False).usual_pass(shape.length, shape.tokens)
    trainer, plan = Trainer(model, settings, pass_tokens or usual), make_plan(settings, loader)
    return lambda: take_step(trainer, loader, plan).loss


def with_transformers(shape: Shape, precision: str, device: torch.device, autocast: bool, compiled: bool) -> Step:
    """With `autocast` the weights are fp32; without, they have the precision's dtype."""
    import peft
    import transformers

    dtype, keys = hardware.DTYPES[precision], shape.spec.json | {"use_cache": False}
    config = transformers.AutoConfig.for_model(**keys)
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
