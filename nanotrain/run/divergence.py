"""Warns of a loss that explodes but stays finite, and fails a run that ends worse than it began.

One step's loss says little when batches are small. So the start is only ever compared with the same examples, scored
again: the held-out ones, or else a sample of the training data.
"""

import math
from pathlib import Path
from typing import NamedTuple

from nanotrain.common import console
from nanotrain.run import plot
from nanotrain.run.task import Task
from nanotrain.train import loop
from nanotrain.train.objectives import Metrics
from nanotrain.train.state import finite_or_none
from nanotrain.train.step import Trainer
from nanotrain.train.trend import Explosion, well_above

_SUSPICIOUS_STEPS = 3
_TOLERANCE = 0.02  # as a share of the starting loss, and in nats
_CURE = "with a lower --lr or a longer --warmup, and a new --out"


class Problem(NamedTuple):
    text: str
    is_failure: bool  # else the result is at least as good as the start


def is_clearly_above(value: float, start: float) -> bool:
    return value > start + _TOLERANCE * max(1, abs(start))


class Divergence:
    """Every rank calls it, and all come to the same verdict."""

    def __init__(self, task: Task, trainer: Trainer) -> None:
        self._task, self._trainer, self._state = task, trainer, trainer.state
        self._uses_held_out = bool(task.loader.held_out)
        self._name = "eval_loss" if self._uses_held_out else "sample_loss"

    def _measure(self) -> Metrics:
        measure = loop.held_out_metrics if self._uses_held_out else loop.sample_metrics
        return measure(self._trainer, self._task.loader)

    def begin(self, folder: Path) -> None:
        state, trend = self._state, self._state.trend
        if not state.step and self._task.start:  # from scratch, all examples are as hard as those of the first step
            known, prefix = self._task.objective.at_start, self._name.removesuffix("loss")
            measured = {prefix + name: value for name, value in known.items()} if known else self._measure()
            state.initial = finite_or_none(measured)
            if "eval_loss" in measured:
                console.say(f"step 0  held-out {measured['eval_loss']:.3f}")
        elif state.step and not trend.recent:  # an earlier release saved it, without a trend
            for step, loss in self._trainer.processes.on_main(lambda: plot.read_series(folder)["loss"]):
                if step <= state.step:
                    trend.add(step, loss)
        if trend.explosion:
            self._warn(trend.explosion)

    @property
    def _start(self) -> float | None:
        """None where an earlier release did not measure it: one batch is too rough a measure of a trained model."""
        return self._state.initial.get(self._name) if self._task.start else self._state.trend.first

    def _warn(self, explosion: Explosion) -> None:
        console.say(f"warning: {_described(explosion)}. Unless it comes back soon, start again {_CURE}.")

    def step(self, metrics: Metrics, held_out: Metrics) -> None:
        loss, trend, was_known = metrics["loss"], self._state.trend, bool(self._state.trend.explosion)
        trend.add(self._state.step, loss)
        if not trend.explosion:
            self._compare_with_start(loss, held_out if self._uses_held_out else {})
        if trend.explosion and not was_known:
            self._warn(trend.explosion)

    def _compare_with_start(self, loss: float, held_out: Metrics) -> None:
        """The trend needs a healthy stretch to compare with, which a run that explodes at once never has."""
        trend, start = self._state.trend, self._start
        if start is None or (len(trend.recent) < _SUSPICIOUS_STEPS and not held_out):
            return
        lowest = loss if held_out else min(trend.recent[-_SUSPICIOUS_STEPS:])  # a held-out loss is there for free
        if not lowest > well_above(start if trend.excused is None else trend.excused):
            return
        measured = (held_out or self._measure())[self._name]
        if well_above(start) < measured < math.inf:
            trend.explosion = Explosion(self._state.step, start, measured)
        elif not held_out:
            trend.excused = lowest

    @property
    def _best(self) -> float | None:
        """The held-out loss of the best step, if that is the result."""
        return self._state.best.get("eval_loss") if self._task.keeps_best and self._uses_held_out else None

    def _ended_worse(self) -> Problem | None:
        start, best = self._start, self._best
        if start is None:
            return None
        if best is not None:
            problem = f"the held-out loss never fell below where it started: {start:.3f}, and at best {best:.3f}"
            return Problem(problem, is_clearly_above(best, start)) if best > start else None
        end = self._state.latest.get("eval_loss") if self._uses_held_out else self._measure()["sample_loss"]
        if end is None or not is_clearly_above(end, start):
            return None
        what = "held-out loss" if self._uses_held_out else "loss on a sample of the training data"
        # From scratch, the start is the loss of other examples, so the training loss must agree.
        is_sure = bool(self._task.start) or is_clearly_above(self._state.trend.lately, start)
        return Problem(f"the run ended worse than it began: its {what} went from {start:.3f} to {end:.3f}", is_sure)

    def _exploded(self) -> Problem | None:
        trend = self._state.trend
        if not trend.explosion:
            return None
        has_stayed = self._best is None and trend.lately > well_above(trend.explosion.before)
        return Problem(f"{_described(trend.explosion)}, and ended at about {trend.lately:.3f}", has_stayed)

    def verdict(self) -> list[Problem]:
        """What went wrong, if anything, once the result is chosen."""
        found = filter(None, (self._exploded(), self._ended_worse()))
        return [Problem(f"{text}. Try again {_CURE}.", is_failure) for text, is_failure in found]


def _described(explosion: Explosion) -> str:
    return f"the loss exploded from {explosion.before:.3f} to {explosion.after:.3f} by step {explosion.step:,}"
