"""Where a run stands. With the weights and the optimizer's moments, this is all that a resume needs: the
schedule, the data order and dropout are functions of the seed and these counts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from nanotrain.common.validation import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

Metrics = dict[str, float]
Numbers = dict[str, float | None]  # None where one was not finite

_MOST_KEPT = 200
_STREAK = 10  # steps above the ceiling; noise alone puts at most one in ten there (Cantelli's inequality)


def well_above(loss: float) -> float:
    return loss + max(1, abs(loss) / 4)


@dataclass(frozen=True)
class Explosion:
    step: PositiveInt
    before: float  # the loss
    after: float


@dataclass
class Trend:
    """The course of the training loss: enough of it to tell an explosion from the noise of small batches."""

    first: float | None = None  # the loss of the first step, which is the untrained model's
    recent: list[float] = field(default_factory=list)
    level: float | None = None  # the mean over the stretch of steps with the lowest ceiling
    ceiling: float | None = None  # three deviations and at least a nat above that mean
    excused: float | None = None  # a high loss that was found to come from hard examples
    explosion: Explosion | None = None

    def add(self, step: int, loss: float) -> None:
        if not math.isfinite(loss):  # such steps are skipped, and have a rule of their own
            return
        if step == 1:
            self.first = loss
        if len(self.recent) == _MOST_KEPT - 1:  # the short stretches so far may have held only easy examples
            self.level = self.ceiling = None
        self.recent = [*self.recent, loss][-_MOST_KEPT:]
        earlier = self.recent[:-_STREAK]
        if len(earlier) < 2 * _STREAK:
            return
        stretch = np.array(earlier[len(earlier) // 2 :])
        level = float(stretch.mean())
        ceiling = max(well_above(level), level + 3 * float(stretch.std(ddof=1)))
        if self.level is None or self.ceiling is None or ceiling < self.ceiling:
            self.level, self.ceiling = level, ceiling
        if not self.explosion and min(self.recent[-_STREAK:]) > self.ceiling:
            self.explosion = Explosion(step, self.level, self.lately)

    @property
    def lately(self) -> float:
        return float(np.median(self.recent[-_STREAK:]))


def finite_or_none(metrics: Mapping[str, float | None]) -> Numbers:
    return {name: value if value is not None and math.isfinite(value) else None for name, value in metrics.items()}


@dataclass
class State:
    step: NonNegativeInt = 0
    position: NonNegativeInt = 0  # examples taken from the loader
    tokens: NonNegativeInt = 0  # of the rows
    computed_tokens: NonNegativeInt = 0  # fewer, where rows share their starts
    seconds: NonNegativeFloat = 0.0
    updates: NonNegativeInt = 0  # steps, less those skipped for a loss or gradient that was not finite
    skipped_in_a_row: NonNegativeInt = 0
    loss_scale: PositiveFloat = 65536.0  # fp16 only
    updates_at_this_scale: NonNegativeInt = 0
    initial: Numbers = field(default_factory=dict)  # measured before the first step
    latest: Numbers = field(default_factory=dict)
    best: Numbers = field(default_factory=dict)  # at `best_step`, which had the best held-out score
    best_step: PositiveInt | None = None
    metrics_bytes: NonNegativeInt = 0  # the length of metrics.jsonl at this step
    trend: Trend = field(default_factory=Trend)

    def forget_losses(self) -> None:
        """Those on other data cannot be compared with the ones to come."""
        self.initial, self.latest, self.best, self.best_step = {}, {}, {}, None
        self.trend = Trend(first=self.trend.first)

    def metrics_at(self, step: int) -> Numbers:
        """Of the last step, or else of the best."""
        return self.latest if step == self.step else self.best

    def record(self, metrics: Mapping[str, float], score: str, is_higher_better: bool) -> None:
        """`score` names the metric that decides which step is the best."""
        self.latest |= finite_or_none(metrics)
        value, best = metrics.get(score, math.nan), self.best.get(score)
        # Rewards often tie at their greatest value, and the later model is then the surer one.
        if math.isfinite(value) and (best is None or (value >= best if is_higher_better else value < best)):
            self.best, self.best_step = finite_or_none(metrics), self.step
