"""The one loop. It knows steps and named numbers; a Monitor reports them, saves and stops."""

import math
import time
from collections.abc import Iterator
from typing import Protocol

from nanotrain.data.loader import Loader
from nanotrain.train.plan import Plan
from nanotrain.train.state import State
from nanotrain.train.step import Metrics, StepBatch, Trainer, evaluate

MOST_SKIPPED_IN_A_ROW = 5


class Diverged(Exception):
    """Training cannot go on. The message says what was not finite."""


class Monitor(Protocol):
    def poll(self) -> bool:
        """Called when a step has been launched. Whether the host must wait for it."""

    def report(self, metrics: Metrics, held_out: Metrics, seconds: float) -> None:
        """Called for each step that was waited for. `seconds` is the time in steps since the last call."""

    def save_if_due(self) -> None:
        """Called after `report`, unless the run has diverged. It raises to stop the run."""


def launched_steps(trainer: Trainer, loader: Loader, plan: Plan) -> Iterator[None]:
    """Launches a step for each item. While a GPU works on it, the next one's batches are read and sent."""

    def prepared() -> StepBatch:
        first = trainer.state.position
        own = trainer.processes.share(range(first, min(first + plan.per_step, plan.examples)))
        return trainer.prepare([loader.at(position) for position in own])

    reads_ahead, ahead = trainer.engine.machine.device.type != "cpu", None
    while trainer.state.step < plan.steps:
        trainer.launch(ahead or prepared(), plan.lr(trainer.state.step + 1))
        ahead = prepared() if reads_ahead and trainer.state.step < plan.steps else None
        yield


def held_out_metrics(trainer: Trainer, loader: Loader) -> Metrics:
    processes = trainer.processes
    means, _ = evaluate(trainer.engine, loader.held_out_examples(processes.rank, processes.size))
    return {f"eval_{name}": value for name, value in means.items()}


def _check_converging(state: State, is_last: bool, held_out: Metrics) -> None:
    if state.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW or (is_last and state.skipped_in_a_row > 1):
        raise Diverged(f"the loss or gradient was not finite {state.skipped_in_a_row} steps in a row")
    if is_last and not (state.updates and math.isfinite(held_out.get("eval_loss", 0))):
        raise Diverged("the run ended without a finite loss")


def train(trainer: Trainer, loader: Loader, plan: Plan, monitor: Monitor) -> None:
    """Runs to the plan's last step."""
    state, started = trainer.state, time.monotonic()
    for _ in launched_steps(trainer, loader, plan):
        is_last = state.step == plan.steps
        evaluates = bool(loader.held_out) and (is_last or state.step % plan.eval_every == 0)
        if not (monitor.poll() or is_last or evaluates or trainer.engine.machine.device.type == "cpu"):
            continue
        metrics = trainer.read() | {"lr": plan.lr(state.step)}
        seconds = time.monotonic() - started
        held_out = held_out_metrics(trainer, loader) if evaluates else {}
        state.record(metrics | held_out)
        state.seconds += time.monotonic() - started
        monitor.report(metrics, held_out, seconds)
        _check_converging(state, is_last, held_out)
        monitor.save_if_due()
        started = time.monotonic()
