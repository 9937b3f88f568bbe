"""Where a run stands. With the weights and the optimizer's moments, this is all that a resume needs: the
schedule, the data order and dropout are functions of the seed and these counts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from nanotrain.common.validation import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from nanotrain.train.trend import Trend

Numbers = dict[str, float | None]  # None where one was not finite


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
    best: Numbers = field(default_factory=dict)  # at `best_step`, which had the lowest held-out loss, or highest reward
    best_step: PositiveInt | None = None
    metrics_bytes: NonNegativeInt = 0  # the length of metrics.jsonl at this step
    trend: Trend = field(default_factory=Trend)

    def forget_losses(self) -> None:
        """Those on other data cannot be compared with the ones to come."""
        self.initial, self.latest, self.best, self.best_step = {}, {}, {}, None
        self.trend = Trend(first=self.trend.first)

    def record(self, metrics: Mapping[str, float]) -> None:
        self.latest |= finite_or_none(metrics)
        lowest, highest = self.best.get("eval_loss"), self.best.get("eval_reward")
        is_lower = metrics.get("eval_loss", math.inf) < (math.inf if lowest is None else lowest)
        # Rewards often tie at their greatest value, and the later model is then the surer one.
        is_as_high = metrics.get("eval_reward", math.nan) >= (-math.inf if highest is None else highest)
        if is_lower or is_as_high:
            self.best, self.best_step = finite_or_none(metrics), self.step
