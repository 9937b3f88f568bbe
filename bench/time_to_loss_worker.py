"""One run of time_to_loss.py: ours, or a plain transformers loop."""

import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from bench import own_step, timing
from nanotrain.config import defaults
from nanotrain.config.settings import Pretrain
from nanotrain.data.corpus.corpus import Corpus, tokenizer_of_token_files
from nanotrain.data.corpus.windows import window_loader
from nanotrain.data.datasets.example import Example, Group
from nanotrain.data.datasets.loader import Loader
from nanotrain.data.read.row import Tally
from nanotrain.data.sources import find_sources
from nanotrain.formats.hf.shape import recipe_shape
from nanotrain.formats.hf.spec import Spec
from nanotrain.model.decoder import Decoder
from nanotrain.ops import hardware
from nanotrain.run import setup
from nanotrain.train.machine import StepShape
from nanotrain.train.objectives.sft import SFT
from nanotrain.train.optimizer import rescale_for_muon
from nanotrain.train.trainer import Trainer

Score = Callable[[list[Example]], float]  # nats on some windows


def _ours(spec: Spec, loader: Loader, settings: Pretrain) -> tuple[own_step.Step, Score]:
    machine, model, length = setup.machine_for(settings), Decoder(spec.config), spec.max_length
    model.initialize(settings.seed)
    rescale_for_muon(model)
    settings = defaults.for_pretraining(settings, length, spec.config.hidden_size, from_scratch=True)
    step = StepShape(examples=settings.batch_size, max_length=length, uniform=True)
    pass_tokens = setup.estimate_for(settings, machine, model, length, None).pass_tokens(step, length, None)
    trainer = Trainer(model.to(machine.device), SFT(), machine, pass_tokens, setup.optimizer_config(settings), step)

    def score(windows: list[Example]) -> float:
        return trainer.evaluate(map(Group.of, windows))["loss"] * sum(window.targets for window in windows)

    return own_step.stepper(trainer, loader, settings, settings.lr or 0), score


def _transformers(spec: Spec, loader: Loader, settings: Pretrain) -> tuple[own_step.Step, Score]:
    import transformers

    assert settings.steps and settings.lr
    torch.manual_seed(settings.seed)
    device, steps, size = hardware.choose_device(settings.device), settings.steps, settings.batch_size
    config = transformers.AutoConfig.for_model(**spec.json | {"use_cache": False})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, settings.lr, betas=(0.9, 0.95), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, math.ceil(0.05 * steps), steps)
    in_bf16 = hardware.choose_precision(settings.precision, device) == "bf16"

    def nats(windows: list[Example]) -> torch.Tensor:
        ids = torch.from_numpy(np.stack([window.tokens for window in windows]).astype(np.int64)).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
            logits = model(ids[:, :-1]).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="sum")

    def train() -> Iterator[float]:
        for step in range(steps):
            loss = nats([loader.at(step * size + index).rows[0] for index in range(size)]) / (size * spec.max_length)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            yield loss.item()

    return train().__next__, torch.no_grad()(lambda windows: sum(nats([window]).item() for window in windows))


def answers(task: dict[str, Any]) -> Iterator[Any]:
    """The seconds of each "step", and the held-out bits a byte for each "score"."""
    sources, spec = find_sources([task["data"]]), recipe_shape(task["shape"])
    tokenizer, length = tokenizer_of_token_files(sources), spec.max_length
    assert tokenizer
    corpus = Corpus(Path(task["data"]), None, False)
    parts = [corpus.tokenized(source, tokenizer, None, Tally()) for source in sources]
    loader = window_loader(parts, [], length, tokenizer.size, eval_fraction=0, seed=task["seed"])
    text = Path(task["held_out"]).read_text(encoding="utf-8")
    ids = np.array([tokenizer.end, *tokenizer.encode([text], [True])[0]])
    cuts = (ids[first : first + length + 1] for first in range(0, len(ids) - 1, length))
    windows = [Example(cut, np.ones(len(cut), bool)) for cut in cuts]

    flags = {"steps": task["steps"], "batch_size": task["batch_size"], "seed": task["seed"]}
    if task["baseline_lr"]:
        step, score = _transformers(spec, loader, Pretrain(**flags, lr=task["baseline_lr"]))
    else:
        step, score = _ours(spec, loader, Pretrain(**flags, optimizer="muon", **defaults.MUON_FROM_SCRATCH))
    yield {"step_tokens": task["batch_size"] * length}
    for request in sys.stdin:
        if request == "step\n":
            yield timing.seconds_of(step)
        else:
            yield score(windows) / math.log(2) / len(text.encode()) if request == "score\n" else {}


if __name__ == "__main__":
    timing.serve(answers)
