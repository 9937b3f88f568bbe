"""Decides, step by step, when a run saves and when it stops."""

import math
import time

from nanotrain.common import Stopped, UserError, console
from nanotrain.config import run_record
from nanotrain.run.checkpoints import Checkpoints
from nanotrain.run.signals import StopRequests

_MOST_SKIPPED_IN_A_ROW = 5


class Monitor:
    def __init__(
        self, checkpoints: Checkpoints, stop: StopRequests, save_every: int, save_minutes: float, overwrites: bool
    ) -> None:
        self._command = "the same command without --overwrite" if overwrites else "the same command again"
        self._checkpoints, self._stop, self._state = checkpoints, stop, checkpoints.trainer.state
        self._save_every, self._save_seconds = save_every, 60 * save_minutes
        self._saved_at = self._stepped_at = time.monotonic()
        self._status, self._save_is_due = stop.NONE, False

    def poll(self) -> bool:
        """Whether any rank wants to save or to stop after the step that was just launched."""
        now = time.monotonic()
        next_step_ends = now + (now - self._stepped_at)
        is_late = next_step_ends - self._saved_at > self._save_seconds
        statuses, are_late = self._checkpoints.trainer.processes.gather_each(self._stop.status, is_late)
        self._status, self._stepped_at = max(statuses), now
        self._save_is_due = any(are_late) or (self._save_every > 0 and self._state.step % self._save_every == 0)
        return self._save_is_due or self._status != self._stop.NONE

    def check_converging(self, is_last: bool, eval_loss: float) -> None:
        state, out = self._state, self._checkpoints.out
        if state.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW or (is_last and state.skipped_in_a_row > 1):
            what = f"the loss or gradient was not finite {state.skipped_in_a_row} steps in a row"
        elif is_last and not (state.updates and math.isfinite(eval_loss)):
            what = "the run ended without a finite loss"
        else:
            return
        cure, saved = "Start a run with a lower --lr or --precision fp32, and a new --out", run_record.saved_steps(out)
        if not saved:
            raise UserError(f"{what}. {cure}.")
        proven = [step for step in saved if step < state.step - state.skipped_in_a_row]  # a finite step followed
        good = run_record.checkpoint_path(out, max(proven or saved))
        raise UserError(f"{what}. The last good checkpoint is {good}. {cure}; that checkpoint can be its --model.")

    def after_reward_error(self, is_step_whole: bool) -> str:
        """Saves the last step if it can, and returns how to go on."""
        checkpoints, saved = self._checkpoints, run_record.saved_steps(self._checkpoints.out)
        if is_step_whole and self._state.step and self._state.step not in saved:
            checkpoints.trainer.processes.barrier()  # all have looked before the main one writes
            checkpoints.save()
            saved.append(self._state.step)
        kept = f"The run is saved at step {max(saved):,}. " if saved else ""
        return f"{kept}Repair the reward, and run {self._command} to go on."

    def save_if_due(self, is_last: bool) -> None:
        state, must_stop = self._state, self._status != self._stop.NONE
        if is_last or must_stop or state.best_step == state.step or (self._save_is_due and not state.skipped_in_a_row):
            self._checkpoints.save()
            self._saved_at = time.monotonic()
        if must_stop and not is_last:
            console.say(f"Stopped and saved at step {state.step:,}. Run {self._command} to go on.")
            raise Stopped(self._status)
        self._stepped_at = time.monotonic()
