"""Times the step before a run whose length is --minutes."""

import dataclasses
import time
from typing import NamedTuple

from nanotrain.data import Loader
from nanotrain.train.loop import launched_steps
from nanotrain.train.objectives import OnPolicy
from nanotrain.train.objectives.dpo import DPO
from nanotrain.train.plan import Plan
from nanotrain.train.state import State
from nanotrain.train.step import Trainer

_LONGEST_TRIAL = 10  # seconds
_FINISHING = 3  # seconds, to draw and write the results
_SLACK = 1.1  # for held-out losses, checkpoints, and a machine that slows down
_WITH_REFERENCE = 1.5  # DPO's forward pass before training


class Throughput(NamedTuple):
    seconds_per_token: float
    overhead: float  # seconds of the command that are not steps

    def tokens_in(self, seconds: float) -> float:
        return max(seconds - self.overhead, seconds / 2) / self.seconds_per_token / _SLACK


def measure(trainer: Trainer, loader: Loader, plan: Plan, budget: float, command_started: float) -> Throughput:
    """Takes real steps at a learning rate of 0, for 3% of `budget` seconds, and leaves the trainer as it was."""
    steps = launched_steps(trainer, loader, dataclasses.replace(plan, steps=1 << 60, examples=1 << 60, peak_lr=0.0))
    for _ in range(3 if trainer.engine.machine.compiles else 1):  # these compile, record graphs and take memory
        next(steps)
    trainer.read()
    started, before = time.monotonic(), dataclasses.replace(trainer.state)
    for _ in steps:
        trainer.read()
        seconds = time.monotonic() - started
        if any(trainer.processes.gather(seconds > min(_LONGEST_TRIAL, 0.03 * budget))):
            break
    objective, tokens = trainer.engine.objective, float(trainer.state.tokens - before.tokens)
    if isinstance(objective, OnPolicy):  # a plan counts the loader's tokens, which are those of the prompts
        tokens = float((trainer.state.position - before.position) * loader.mean_length)
    per_token = seconds / tokens * (_WITH_REFERENCE if isinstance(objective, DPO) else 1)
    trainer.state = State()
    trainer.optimizer.reset()
    # The held-out loss at the end, and before a fine-tune: a forward pass costs up to half of a training one.
    scoring = sum(part.tokens for part in loader.held_out) * per_token / objective.groups_per_example
    return Throughput(per_token, time.monotonic() - command_started + scoring + _FINISHING)
