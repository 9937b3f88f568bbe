"""Progress for a person, metrics.jsonl and loss.png for later, and each logged line for whoever listens."""

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanotrain.common import console
from nanotrain.run import plot
from nanotrain.train.state import Metrics, State, finite_or_none

Listener = Callable[[dict[str, Any]], object]  # gets each line of metrics.jsonl

_SECONDS_BETWEEN_LINES = 10  # where no bar can be drawn
_SECONDS_BETWEEN_PLOTS, _MOST_TIME_PLOTTING = 60, 0.005


class Report:
    """Without a folder it writes nothing, as on all ranks but the main one."""

    def __init__(
        self, folder: Path | None, state: State, steps: int, score: str, rows: int, listeners: Sequence[Listener] = ()
    ) -> None:
        self.score, self._rows = score, rows  # the metric to show, and the rows that are held out
        self.folder, self.state, self.steps, self.listeners = folder, state, steps, listeners
        if folder:
            with (folder / "metrics.jsonl").open("ab") as file:
                file.truncate(min(state.metrics_bytes, file.tell()))  # steps after the checkpoint come again
        self.bar = console.progress("Training", steps, initial=state.step, unit="step")
        self._first_step, self._started, self._last_line = state.step, time.monotonic(), -math.inf
        self._next_plot = self._started + _SECONDS_BETWEEN_PLOTS
        self._tokens, self._seconds = state.tokens, 0.0  # since the last logged step
        self._skipped = state.step - state.updates

    def step(self, metrics: Metrics, held_out: Metrics, seconds: float, logs: bool) -> None:
        state, loss, now = self.state, metrics["loss"], time.monotonic()
        if newly_skipped := state.step - state.updates - self._skipped:
            which = f"{newly_skipped} step(s) up to {state.step:,} were"
            which = which if math.isfinite(loss) else f"step {state.step:,} is"
            console.say(f"warning: {which} skipped: the loss or gradient is not finite.")
            self._skipped += newly_skipped
        self._seconds += seconds
        rate = (state.tokens - self._tokens) / max(self._seconds, 1e-9)
        if logs:
            line = {"step": state.step, "tokens": state.tokens, "loss": loss, "lr": metrics["lr"], **metrics}
            self._log(finite_or_none({**line, "tokens_per_s": round(rate, 1), "eval_loss": None, **held_out}))

        scores = f"{self.score} {metrics[self.score]:.3f}"
        self.bar.set_postfix_str(f"{scores}, {rate:,.0f} tokens/s", refresh=False)
        self.bar.update(state.step - self.bar.n)
        if held_out or (not console.is_live() and now - self._last_line >= _SECONDS_BETWEEN_LINES):
            left = (now - self._started) / (state.step - self._first_step) * (self.steps - state.step)
            scores += f"  held-out {held_out[f'eval_{self.score}']:.3f}" if held_out else ""
            for name in (name for name in held_out if name.endswith("accuracy")):
                scores += f"  {name.removeprefix('eval_').replace('_', ' ')} {held_out[name]:.1%}"
                scores += f" ({held_out[name] * self._rows:,.0f} of {self._rows:,})"
            time_left = tqdm.format_interval(left)
            console.say(f"step {state.step:,}/{self.steps:,}  {scores}  {rate:,.0f} tokens/s  {time_left} left")
            self._last_line = now

    def _log(self, line: dict[str, Any]) -> None:
        self._tokens, self._seconds = self.state.tokens, 0.0
        if not self.folder:
            return
        with (self.folder / "metrics.jsonl").open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
            self.state.metrics_bytes = file.tell()
        for listener in self.listeners:
            listener(dict(line))
        if (now := time.monotonic()) >= self._next_plot:
            plot.draw(self.folder)
            self._next_plot = now + max(_SECONDS_BETWEEN_PLOTS, (time.monotonic() - now) / _MOST_TIME_PLOTTING)
