"""Progress for a person, metrics.jsonl and loss.png for later, and each logged line for whoever listens."""

import json
import math
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanotrain import console
from nanotrain.train import plot
from nanotrain.train.state import State
from nanotrain.train.step import Outcome

Listener = Callable[[dict[str, Any]], object]  # gets each line of metrics.jsonl

_SECONDS_BETWEEN_LINES = 10  # where no bar can be drawn
_SECONDS_BETWEEN_PLOTS, _MOST_TIME_PLOTTING = 60, 0.005


def finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


class Report:
    """Without a folder it writes nothing, as on the ranks that do not lead."""

    def __init__(self, folder: Path | None, state: State, steps: int, listeners: Sequence[Listener] = ()) -> None:
        self.folder, self.state, self.steps, self.listeners = folder, state, steps, listeners
        self._file = folder and (folder / "metrics.jsonl").open("ab")
        if self._file:
            self._file.truncate(min(state.metrics_bytes, self._file.tell()))  # steps after the checkpoint come again
            self._file.seek(0, os.SEEK_END)
        self._bar = console.progress("Training", steps, initial=state.step, unit="step")
        self._first_step, self._started, self._last_line = state.step, time.monotonic(), -math.inf
        self._next_plot = self._started + _SECONDS_BETWEEN_PLOTS
        self._tokens, self._seconds = state.tokens, 0.0  # since the last logged step

    def step(self, outcome: Outcome, lr: float, seconds: float, eval_loss: float | None, logs: bool) -> None:
        state, now = self.state, time.monotonic()
        self._seconds += seconds
        rate = (state.tokens - self._tokens) / max(self._seconds, 1e-9)
        if logs:
            values = {"loss": outcome.loss, "lr": lr, "grad_norm": outcome.grad_norm, "tokens_per_s": round(rate, 1)}
            line = {"step": state.step, "tokens": state.tokens, **values, "eval_loss": eval_loss}
            self._log({key: finite_or_none(value) for key, value in line.items()})

        self._bar.set_postfix_str(f"loss {outcome.loss:.3f}, {rate:,.0f} tokens/s", refresh=False)
        self._bar.update(state.step - self._bar.n)
        if eval_loss is not None or (not console.is_live() and now - self._last_line >= _SECONDS_BETWEEN_LINES):
            left = (now - self._started) / (state.step - self._first_step) * (self.steps - state.step)
            held_out = "" if eval_loss is None else f"  held-out {eval_loss:.3f}"
            console.say(
                f"step {state.step:,}/{self.steps:,}  loss {outcome.loss:.3f}{held_out}  {rate:,.0f} tokens/s  "
                f"{tqdm.format_interval(left)} left"
            )
            self._last_line = now

    def _log(self, line: dict[str, Any]) -> None:
        self._tokens, self._seconds = self.state.tokens, 0.0
        if not self._file or not self.folder:
            return
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        self.state.metrics_bytes = self._file.tell()
        for listener in self.listeners:
            listener(dict(line))
        if (now := time.monotonic()) >= self._next_plot:
            plot.draw(self.folder)
            self._next_plot = now + max(_SECONDS_BETWEEN_PLOTS, (time.monotonic() - now) / _MOST_TIME_PLOTTING)

    def sync(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._bar.close()
        if self._file:
            self._file.close()
