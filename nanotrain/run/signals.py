"""Requests to stop: SIGINT, SIGTERM, SIGHUP, Ctrl-Break on Windows, or a time limit."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

_HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none


class StopRequests:
    """A first signal only asks, so the step is finished and saved. A second one exits at once."""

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
