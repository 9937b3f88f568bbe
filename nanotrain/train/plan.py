"""How long a run is, and its learning rate at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from nanotrain.common import console
from nanotrain.data import Loader

DECAY_FRACTION = 0.6  # of the steps after the warm-up, under wsd
_SLACK = 1.1  # for held-out losses, checkpoints, and a machine that slows down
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
    log_every: int = 1

    def lr(self, step: int) -> float:
        """For steps from 1. After the warm-up these are transformers' curves; within it, no step has a rate of 0."""
        if step <= self.warmup:
            return self.peak_lr * step / self.warmup
        done = (step - 1 - self.warmup) / (self.steps - self.warmup)
        return self.peak_lr * _SCHEDULES[self.schedule](done)


class Throughput(NamedTuple):
    """For a run whose length is --minutes."""

    seconds_per_token: float
    overhead: float  # seconds of the command that are not steps
    least_share: float = 0.5  # of the time, which the steps get all the same

    def tokens_in(self, seconds: float) -> float:
        return max(seconds - self.overhead, seconds * self.least_share) / self.seconds_per_token / _SLACK


def count_examples(loader: Loader, per_step: int, steps: int | None, tokens: float | None, epochs: float | None) -> int:
    """Of a run with one of these lengths. With none, it is one epoch."""
    if tokens:
        steps = math.ceil(tokens / (per_step * loader.mean_length))
    return per_step * steps if steps else max(1, round((epochs or 1) * loader.epoch))


def make_plan(
    loader: Loader,
    examples: int,
    per_step: int,
    lr: float,
    schedule: str,
    warmup: float,
    eval_every: int | None,
    scoring_cost: float = 1 / 3,
) -> Plan:
    """`warmup` is a fraction of the run if below 1, else steps. `scoring_cost` is the objective's."""
    steps = math.ceil(examples / per_step)
    warmup = math.ceil(round(warmup * steps, 6)) if warmup < 1 else int(warmup)
    if warmup >= steps and warmup > 1:
        console.note(f"a warm-up of {warmup:,} steps would outlast the run, so it is {math.ceil(steps / 10):,}")
        warmup = math.ceil(steps / 10)
    scoring = scoring_cost * sum(part.tokens for part in loader.held_out) / (per_step * loader.mean_length)  # in steps
    eval_every = eval_every or math.ceil(max(steps / 10, 21 * scoring))  # so it takes under 5% of the run
    return Plan(steps, examples, per_step, peak_lr=lr, schedule=schedule, warmup=warmup, eval_every=eval_every)
