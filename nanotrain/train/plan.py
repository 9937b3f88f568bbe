"""How long a run is, and its learning rate at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from nanotrain import console
from nanotrain.data.loader import Loader
from nanotrain.settings import Training

DECAY_FRACTION = 0.6  # of the steps after the warm-up, under wsd
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1,
    "wsd": lambda done: min(1, (1 - done) / DECAY_FRACTION),
}


@dataclass(frozen=True)
class Plan:
    steps: int
    examples: int  # the last step of a length in epochs may be short
    per_step: int
    peak_lr: float
    schedule: str
    warmup: int
    eval_every: int
    optimizer: str

    def lr(self, step: int) -> float:
        """For steps from 1. After the warm-up these are transformers' curves; within it, no step has a rate of 0."""
        if step <= self.warmup:
            return self.peak_lr * step / self.warmup
        done = (step - 1 - self.warmup) / (self.steps - self.warmup)
        return self.peak_lr * _SCHEDULES[self.schedule](done)


def make_plan(settings: Training, loader: Loader, processes: int = 1, tokens: float | None = None) -> Plan:
    """`tokens` is how many fit into --minutes."""
    assert settings.lr
    per_step, tokens = settings.batch_size * settings.grad_accum * processes, tokens or settings.tokens
    step_tokens = per_step * loader.mean_length
    if settings.steps or tokens:
        examples = per_step * (settings.steps or math.ceil((tokens or 0) / step_tokens))
    else:
        examples = max(1, round((settings.epochs or 1) * loader.epoch))
    steps = math.ceil(examples / per_step)
    warmup = math.ceil(round(settings.warmup * steps, 6)) if settings.warmup < 1 else int(settings.warmup)
    if warmup >= steps and warmup > 1:
        console.note(f"a warm-up of {warmup:,} steps would outlast the run, so it is {math.ceil(steps / 10):,}")
        warmup = math.ceil(steps / 10)
    # A forward pass costs a third of a training one, so this keeps evaluation within about 5% of the run.
    affordable = math.ceil(7 * sum(part.tokens for part in loader.held_out) / step_tokens)
    eval_every = settings.eval_every or max(math.ceil(steps / 10), affordable)
    return Plan(steps, examples, per_step, settings.lr, settings.schedule, warmup, eval_every, settings.optimizer)
