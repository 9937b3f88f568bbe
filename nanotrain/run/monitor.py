"""Decides, step by step, when a run saves and when it stops."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

from nanotrain.common import Stopped, UserError, console
from nanotrain.config import run_record
from nanotrain.run.checkpoints import Checkpoints

MOST_SKIPPED_IN_A_ROW = 5
_HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none


class StopRequests:
    """SIGINT, SIGTERM, SIGHUP, Ctrl-Break on Windows, or a time limit.

    A first signal only asks, so the step is finished and saved. A second one exits at once.
    """

    NONE = -1

    def __init__(self, deadline: float | None) -> None:
        self._deadline = deadline
        self._signal = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator["StopRequests"]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if sys.platform == "win32":
            numbers.append(signal.SIGBREAK)
        if _HANG_UP and signal.getsignal(_HANG_UP) == signal.SIG_DFL:  # not under nohup
            numbers.append(_HANG_UP)
        with contextlib.ExitStack() as stack:
            for number in numbers if threading.current_thread() is threading.main_thread() else ():
                stack.callback(signal.signal, number, signal.signal(number, self._handle))
            yield self

    def _handle(self, number: int, frame: object) -> None:
        if self._signal and number != _HANG_UP:  # a closing terminal can send that twice
            os._exit(128 + number)
        self._signal = number
        with contextlib.suppress(OSError):
            os.write(2, b"\nSaving after this step. A second signal exits at once.\n")

    @property
    def status(self) -> int:
        """The exit status, once a stop is due, or NONE."""
        if self._signal:
            return 128 + self._signal
        return 0 if self._deadline and time.monotonic() >= self._deadline else self.NONE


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
        if state.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW or (is_last and state.skipped_in_a_row > 1):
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

    def after_user_error(self, is_step_whole: bool) -> str:
        """Saves the last step if it can, and returns how to go on."""
        checkpoints, saved = self._checkpoints, run_record.saved_steps(self._checkpoints.out)
        if is_step_whole and self._state.step and self._state.step not in saved:
            checkpoints.trainer.processes.barrier()  # all have looked before the main one writes
            checkpoints.save()
            saved.append(self._state.step)
        kept = f"The run is saved at step {max(saved):,}. " if saved else ""
        return f"{kept}Repair it, and run {self._command} to go on."

    def save_if_due(self, is_last: bool) -> None:
        state, must_stop = self._state, self._status != self._stop.NONE
        if is_last or must_stop or state.best_step == state.step or (self._save_is_due and not state.skipped_in_a_row):
            self._checkpoints.save()
            self._saved_at = time.monotonic()
        if must_stop and not is_last:
            console.say(f"Stopped and saved at step {state.step:,}. Run {self._command} to go on.")
            raise Stopped(self._status)
        self._stepped_at = time.monotonic()
