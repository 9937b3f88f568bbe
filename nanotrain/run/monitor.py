"""Decides, step by step, when a run logs, saves and stops."""

import time

from nanotrain.common import Stopped, console
from nanotrain.config.settings import Training
from nanotrain.run.checkpoints import Checkpoints
from nanotrain.run.report import Report
from nanotrain.run.signals import StopRequests
from nanotrain.train.step import Metrics


class RunMonitor:
    def __init__(self, report: Report, checkpoints: Checkpoints, stop: StopRequests, settings: Training) -> None:
        self._report, self._checkpoints, self._stop = report, checkpoints, stop
        self._log_every, self._save_every = settings.log_every, settings.save_every
        self._save_seconds = 60 * settings.save_minutes
        self._state = checkpoints.trainer.state
        self._saved_at = self._stepped_at = time.monotonic()
        self._status, self._save_is_due = stop.NONE, False

    def poll(self) -> bool:
        now, step = time.monotonic(), self._state.step
        next_step_ends = now + (now - self._stepped_at)
        is_late = next_step_ends - self._saved_at > self._save_seconds
        statuses, are_late = self._checkpoints.trainer.processes.gather_each(self._stop.status, is_late)
        self._status, self._stepped_at = max(statuses), now
        self._save_is_due = any(are_late) or (self._save_every > 0 and step % self._save_every == 0)
        return self._save_is_due or self._status != self._stop.NONE or step % self._log_every == 0

    def report(self, metrics: Metrics, held_out: Metrics, seconds: float) -> None:
        step = self._state.step
        logs = bool(held_out) or step == self._report.steps or step % self._log_every == 0
        self._report.step(metrics, held_out, seconds, logs)

    def save_if_due(self) -> None:
        state = self._state
        is_last, must_stop = state.step == self._report.steps, self._status != self._stop.NONE
        if is_last or must_stop or state.best_step == state.step or (self._save_is_due and not state.skipped_in_a_row):
            self._report.sync()
            self._checkpoints.save()
            self._saved_at = time.monotonic()
        if must_stop and not is_last:
            console.say(f"Stopped and saved at step {state.step:,}. Run the same command again to go on.")
            raise Stopped(self._status)
        self._stepped_at = time.monotonic()
