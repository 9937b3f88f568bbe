"""The one loop."""

import contextlib
import math
import time
from collections.abc import Iterator

from nanotrain import console
from nanotrain.data.loader import Loader
from nanotrain.errors import Stopped, UserError
from nanotrain.settings import Training
from nanotrain.train.checkpoints import Checkpoints, steps_in
from nanotrain.train.interrupts import StopRequests
from nanotrain.train.plan import Plan
from nanotrain.train.report import Report, finite_or_none
from nanotrain.train.step import Load, Trainer

MOST_SKIPPED_IN_A_ROW = 5


def launched_steps(trainer: Trainer, loader: Loader, plan: Plan) -> Iterator[None]:
    """Launches a step for each item. While a GPU works on it, the next one's batches are read and sent."""

    def prepared() -> Load:
        first = trainer.state.position
        own = trainer.world.share(range(first, min(first + plan.per_step, plan.examples)))
        return trainer.prepare([loader.at(position) for position in own])

    ahead = None
    while trainer.state.step < plan.steps:
        trainer.launch(ahead or prepared(), plan.lr(trainer.state.step + 1))
        ahead = prepared() if trainer.engine.device.type != "cpu" and trainer.state.step < plan.steps else None
        yield


def _evaluate(trainer: Trainer, loader: Loader) -> float:
    state, loss = trainer.state, trainer.held_out_loss(loader)
    state.eval_loss = finite_or_none(loss)
    if loss < (math.inf if state.best_eval_loss is None else state.best_eval_loss):
        state.best_eval_loss, state.best_step = loss, state.step
    return loss


def _check_converging(checkpoints: Checkpoints, is_last: bool, eval_loss: float | None) -> None:
    state = checkpoints.trainer.state
    if state.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW or (is_last and state.skipped_in_a_row > 1):
        what = f"the loss or gradient was not finite {state.skipped_in_a_row} steps in a row"
    elif is_last and (not state.updates or not math.isfinite(eval_loss or 0)):
        what = "the run ended without a finite loss"
    else:
        return
    steps = steps_in(checkpoints.folder)
    proven = [step for step in steps if step < state.step - state.skipped_in_a_row] or steps  # a finite step followed
    cure = "Start a run with a lower --lr or --precision fp32, and a new --out"
    if not proven:
        raise UserError(f"{what}. {cure}.")
    good = checkpoints.path(proven[-1])
    raise UserError(f"{what}. The last good checkpoint is {good}. {cure}; that checkpoint can be its --model.")


def train(
    loader: Loader, plan: Plan, checkpoints: Checkpoints, report: Report, settings: Training, deadline: float | None
) -> None:
    """Runs to the plan's last step, which is saved, or saves and raises Stopped."""
    trainer, state = checkpoints.trainer, checkpoints.trainer.state
    skipped = state.step - state.updates
    saved_at = read_at = stepped_at = time.monotonic()
    with contextlib.closing(report), StopRequests(deadline) as stop:
        for _ in launched_steps(trainer, loader, plan):
            now, is_last = time.monotonic(), state.step == plan.steps
            is_late = 2 * now - stepped_at - saved_at > 60 * settings.save_minutes  # it would be, after one more step
            status, is_late_anywhere = map(max, trainer.world.gather(stop.status, is_late))
            evaluates = bool(loader.held_out) and (is_last or state.step % plan.eval_every == 0)
            must_save = is_last or status != stop.NONE
            is_due = is_late_anywhere or (settings.save_every and state.step % settings.save_every == 0)
            stepped_at = now
            logs = is_last or evaluates or state.step % settings.log_every == 0
            if not (logs or must_save or is_due or trainer.engine.device.type == "cpu"):
                continue

            outcome, seconds = trainer.read(), time.monotonic() - read_at
            state.loss = finite_or_none(outcome.loss)
            if (newly := state.step - state.updates - skipped) > 0:
                which = (
                    f"step {state.step:,} is" if state.loss is None else f"{newly} step(s) up to {state.step:,} were"
                )
                console.say(f"warning: {which} skipped: the loss or gradient is not finite.")
                skipped += newly
            eval_loss = _evaluate(trainer, loader) if evaluates else None
            state.seconds += time.monotonic() - read_at
            report.step(outcome, plan.lr(state.step), seconds, eval_loss, logs)
            _check_converging(checkpoints, is_last, eval_loss)
            if must_save or state.best_step == state.step or (is_due and not state.skipped_in_a_row):
                report.sync()
                checkpoints.save()
                saved_at = time.monotonic()
            if must_save and not is_last:
                console.say(f"Stopped and saved at step {state.step:,}. Run the same command again to go on.")
                raise Stopped(status)
            read_at = stepped_at = time.monotonic()
