"""Where a run stands. With the weights and the optimizer's moments, this is all that a resume needs: the
schedule, the data order and dropout are functions of the seed and these counts."""

import math
import typing
from dataclasses import dataclass


@dataclass
class State:
    step: int = 0
    position: int = 0  # examples taken from the loader
    tokens: int = 0
    seconds: float = 0.0
    updates: int = 0  # steps, less those skipped for a loss or gradient that was not finite
    skipped_in_a_row: int = 0
    loss_scale: float = 65536.0  # fp16 only
    updates_at_this_scale: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    initial_eval_loss: float | None = None
    best_eval_loss: float | None = None
    best_step: int | None = None
    metrics_bytes: int = 0  # the length of metrics.jsonl at this step

    @classmethod
    def from_json(cls, values: object) -> "State | None":
        """None for values that no run could have written."""
        kinds = typing.get_type_hints(cls)
        if not isinstance(values, dict) or values.keys() != kinds.keys():
            return None
        for name, value in values.items():
            if not isinstance(value, kinds[name]) or not 0 <= (value or 0) < (math.inf if "loss" in name else 2**62):
                return None
        return cls(**values)
