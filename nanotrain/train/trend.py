"""The course of the training loss: enough of it to tell an explosion from the noise of small batches."""

import math
from dataclasses import dataclass, field

import numpy as np

from nanotrain.common.validation import PositiveInt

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
