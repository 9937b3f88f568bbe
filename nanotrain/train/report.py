"""Progress for a person, and metrics.jsonl for programs."""

import json
import math
import os
import time
from pathlib import Path

from tqdm import tqdm

from nanotrain import console
from nanotrain.train.state import State
from nanotrain.train.step import Outcome

_SECONDS_BETWEEN_LINES = 10  # where no bar can be drawn


def finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


class Report:
    def __init__(self, path: Path, state: State, steps: int, log_every: int) -> None:
        self.state, self.steps, self.log_every = state, steps, log_every
        self._file = path.open("ab")
        self._file.truncate(min(state.metrics_bytes, self._file.tell()))  # steps after the checkpoint come again
        self._file.seek(0, os.SEEK_END)
        self._bar = console.progress("Training", steps, initial=state.step, unit="step")
        self._first_step, self._started, self._last_line = state.step, time.monotonic(), -math.inf
        self._tokens, self._seconds = state.tokens, 0.0  # since the last logged step

    def step(self, outcome: Outcome, lr: float, seconds: float, eval_loss: float | None) -> None:
        state, now = self.state, time.monotonic()
        self._seconds += seconds
        rate = (state.tokens - self._tokens) / self._seconds
        if state.step % self.log_every == 0 or state.step == self.steps or eval_loss is not None:
            values = {"loss": outcome.loss, "lr": lr, "grad_norm": outcome.grad_norm, "tokens_per_s": round(rate, 1)}
            line = {"step": state.step, "tokens": state.tokens, **values, "eval_loss": eval_loss}
            self._file.write(json.dumps({key: finite_or_none(value) for key, value in line.items()}).encode() + b"\n")
            self._file.flush()
            state.metrics_bytes = self._file.tell()
            self._tokens, self._seconds = state.tokens, 0.0

        self._bar.set_postfix_str(f"loss {outcome.loss:.3f}, {rate:,.0f} tokens/s", refresh=False)
        self._bar.update()
        if eval_loss is not None or (not console.is_live() and now - self._last_line >= _SECONDS_BETWEEN_LINES):
            left = (now - self._started) / (state.step - self._first_step) * (self.steps - state.step)
            held_out = "" if eval_loss is None else f"  held-out {eval_loss:.3f}"
            console.say(
                f"step {state.step:,}/{self.steps:,}  loss {outcome.loss:.3f}{held_out}  {rate:,.0f} tokens/s  "
                f"{tqdm.format_interval(left)} left"
            )
            self._last_line = now

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._bar.close()
        self._file.close()
