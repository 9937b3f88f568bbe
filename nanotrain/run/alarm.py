"""The one alarm: a run fails if it ends clearly worse than it began, or than it once was.

One step's loss says little when batches are small. So the start is only ever compared with the same examples, scored
again: the held-out ones, or else a sample of the training data.
"""

import math
from pathlib import Path

from nanotrain.common import console
from nanotrain.run import plot
from nanotrain.run.job import Job
from nanotrain.train.objectives.objective import Problem
from nanotrain.train.state import Explosion, Metrics, finite_or_none, well_above
from nanotrain.train.trainer import Trainer

SAMPLE_EXAMPLES = 16
_SUSPICIOUS_STEPS = 3
_TOLERANCE = 0.02  # as a share of the starting score, and at least that much
_CURE = "with a lower --lr or a longer --warmup, and a new --out"
_RETRY = f"Try again {_CURE}."
_MEMORIZED = "The training loss did not rise, so the text was memorized or is unlike the held-out one. Add text."


def _is_clearly_above(value: float, start: float) -> bool:
    return value > start + _TOLERANCE * max(1, abs(start))


def _described(explosion: Explosion) -> str:
    return f"the loss exploded from {explosion.before:.3f} to {explosion.after:.3f} by step {explosion.step:,}"


class Alarm:
    """Every rank calls it, and all come to the same verdict."""

    def __init__(self, job: Job, trainer: Trainer, keeps_best: bool) -> None:
        self._objective, self._loader, self._trainer, self._state = (
            job.objective,
            job.data.loader,
            trainer,
            trainer.state,
        )
        self._is_from_scratch = not job.blueprint.start
        self._result_is_best = keeps_best and bool(self._loader.held_out)
        self._follows_loss = job.objective.score == "loss"  # a reward's training loss says nothing
        self._prefix = "eval_" if self._loader.held_out else "sample_"
        self._score = self._prefix + job.objective.score

    def measure(self) -> Metrics:
        """On the held-out examples, or else on the run's first, which are a random sample."""
        loader = self._loader
        examples = loader.held_out_examples() or list(map(loader.at, range(min(SAMPLE_EXAMPLES, loader.epoch))))
        return {self._prefix + name: value for name, value in self._objective.evaluate(self._trainer, examples).items()}

    def begin(self, folder: Path) -> None:
        state, trend, objective = self._state, self._state.trend, self._objective
        # From scratch, all examples are as hard as those of the first step.
        if not state.step and not self._is_from_scratch and (self._loader.held_out or self._follows_loss):
            known = {self._prefix + name: value for name, value in (objective.at_start or {}).items()}
            state.initial = finite_or_none(measured := known or self.measure())
            if self._loader.held_out:
                console.say(f"step 0  held-out {objective.score} {measured[self._score]:.3f}")
                if state.initial[self._score] is None:
                    console.say(f"warning: the held-out rows have no finite {objective.score} to choose a result by.")
        elif state.step and self._follows_loss and not trend.recent:
            for step, loss in self._trainer.processes.on_main(lambda: plot.read_series(folder)["loss"]):
                if step <= state.step:
                    trend.add(step, loss)
        self._warn()

    @property
    def _start(self) -> float | None:
        """None where it was not measured: one batch is too rough a measure of a trained model."""
        return self._state.trend.first if self._is_from_scratch else self._state.initial.get(self._score)

    def _warn(self) -> None:
        if explosion := self._state.trend.explosion:
            console.say(f"warning: {_described(explosion)}. Unless it comes back soon, start again {_CURE}.")

    def step(self, metrics: Metrics, held_out: Metrics) -> None:
        self._objective.after_step(self._state, metrics)
        trend, was_known = self._state.trend, self._state.trend.explosion
        if self._follows_loss:
            trend.add(self._state.step, metrics["loss"])
            if not trend.explosion:
                self._compare_with_start(metrics["loss"], held_out)
            if not was_known:
                self._warn()

    def _compare_with_start(self, loss: float, held_out: Metrics) -> None:
        """The trend needs a healthy stretch to compare with, which a run that explodes at once never has."""
        trend, start = self._state.trend, self._start
        if start is None or (len(trend.recent) < _SUSPICIOUS_STEPS and not held_out):
            return
        lowest = loss if held_out else min(trend.recent[-_SUSPICIOUS_STEPS:])  # a held-out loss is there for free
        if not lowest > well_above(start if trend.excused is None else trend.excused):
            return
        measured = (held_out or self.measure())[self._score]
        if well_above(start) < measured < math.inf:
            trend.explosion = Explosion(self._state.step, start, measured)
        elif not held_out:
            trend.excused = lowest

    def _ended_worse(self, result_step: int) -> Problem | None:
        state, start, name = self._state, self._start, self._objective.score
        if start is None:
            return None
        result = state.metrics_at(result_step)
        if result_step != state.best_step and (result.get("eval_accuracy") or 0) > (
            state.initial.get("eval_accuracy") or 0
        ):
            return None
        if self._result_is_best and (best := result.get(self._score)) is not None:
            sign = -1 if self._objective.is_higher_better else 1
            text = f"the held-out {name} never got better than it started: {start:.3f}, and at best {best:.3f}"
            is_sure = _is_clearly_above(sign * best, sign * start)
            return Problem(f"{text}. {_RETRY}", is_sure) if sign * best >= sign * start else None
        end = state.latest.get(self._score) if self._loader.held_out else self.measure()[self._score]
        if end is None or not _is_clearly_above(end, start):
            return None
        what = "held-out loss" if self._loader.held_out else "loss on a sample of the training data"
        # From scratch, the start is the loss of other examples, so the training loss must agree.
        is_sure = not self._is_from_scratch or _is_clearly_above(state.trend.lately, start)
        text = f"the run ended worse than it began: its {what} went from {start:.3f} to {end:.3f}"
        return Problem(f"{text}. {_RETRY if is_sure or not self._loader.held_out else _MEMORIZED}", is_sure)

    def _exploded(self) -> Problem | None:
        trend = self._state.trend
        if not trend.explosion:
            return None
        has_stayed = not self._result_is_best and trend.lately > well_above(trend.explosion.before)
        return Problem(f"{_described(trend.explosion)}, and ended at about {trend.lately:.3f}. {_RETRY}", has_stayed)

    def verdict(self, result_step: int) -> list[Problem]:
        """What went wrong, if anything, once the result is chosen."""
        own = filter(None, (self._exploded(), self._ended_worse(result_step)))
        return [*self._objective.problems(self._state), *own]
