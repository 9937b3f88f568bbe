"""The one loop."""

import contextlib
import math
import time

from nanotrain import console
from nanotrain.data.loader import Loader
from nanotrain.errors import Stopped, UserError
from nanotrain.settings import Training
from nanotrain.train.checkpoints import Checkpoints, steps_in
from nanotrain.train.interrupts import StopRequests
from nanotrain.train.plan import Plan
from nanotrain.train.report import Report, finite_or_none
from nanotrain.train.step import Outcome, Trainer

MOST_SKIPPED_IN_A_ROW = 5


def take_step(trainer: Trainer, loader: Loader, plan: Plan) -> Outcome:
    state = trainer.state
    positions = range(state.position, min(state.position + plan.per_step, plan.examples))
    return trainer.step([loader.at(position) for position in positions], plan.lr(state.step + 1))


def _diverged(what: str, checkpoints: Checkpoints) -> UserError:
    state, steps = checkpoints.trainer.state, steps_in(checkpoints.folder)
    proven = [step for step in steps if step < state.step - state.skipped_in_a_row] or steps  # a finite step followed
    cure = "Start a run with a lower --lr or --precision fp32, and a new --out"
    if not proven:
        return UserError(f"{what}. {cure}.")
    good = checkpoints.path(proven[-1])
    return UserError(f"{what}. The last good checkpoint is {good}. {cure}; that checkpoint can be its --model.")


def train(
    trainer: Trainer, loader: Loader, plan: Plan, checkpoints: Checkpoints, settings: Training, deadline: float | None
) -> None:
    """Runs to the plan's last step, which is saved, or saves and raises Stopped."""
    state, saved_at = trainer.state, time.monotonic()
    report = Report(checkpoints.folder.parent / "metrics.jsonl", state, plan.steps, settings.log_every)
    with contextlib.closing(report), StopRequests(deadline) as stop:
        while state.step < plan.steps:
            started, updates = time.perf_counter(), state.updates
            outcome = take_step(trainer, loader, plan)
            seconds, is_last = time.perf_counter() - started, state.step == plan.steps
            state.loss = finite_or_none(outcome.loss)
            if state.updates == updates:
                console.say(f"warning: step {state.step:,} is skipped: its loss or gradient is not finite.")

            eval_loss = None
            if loader.held_out and (is_last or state.step % plan.eval_every == 0):
                eval_loss = trainer.held_out_loss(loader.held_out_examples())
                state.eval_loss = finite_or_none(eval_loss)
                if eval_loss < (math.inf if state.best_eval_loss is None else state.best_eval_loss):
                    state.best_eval_loss, state.best_step = eval_loss, state.step
            state.seconds += time.perf_counter() - started
            report.step(outcome, plan.lr(state.step), seconds, eval_loss)

            if state.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW or (is_last and state.skipped_in_a_row > 1):
                raise _diverged(
                    f"the loss or gradient was not finite {state.skipped_in_a_row} steps in a row", checkpoints
                )
            if is_last and (not state.updates or not math.isfinite(eval_loss or 0)):
                raise _diverged("the run ended without a finite loss", checkpoints)
            status = stop.status
            is_due = time.monotonic() - saved_at + seconds > 60 * settings.save_minutes or (
                settings.save_every and state.step % settings.save_every == 0
            )
            if (
                is_last
                or status is not None
                or state.best_step == state.step
                or (is_due and not state.skipped_in_a_row)
            ):
                report.sync()
                checkpoints.save()
                saved_at = time.monotonic()
            if status is not None and not is_last:
                console.say(f"Stopped and saved at step {state.step:,}. Run the same command again to go on.")
                raise Stopped(status)
