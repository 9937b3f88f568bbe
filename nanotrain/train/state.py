"""Where a run stands. With the weights and the optimizer's moments, this is all that a resume needs: the
schedule, the data order and dropout are functions of the seed and these counts."""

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
