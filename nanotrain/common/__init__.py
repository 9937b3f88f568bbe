"""What every layer uses. Here are the exceptions that end a command without a traceback."""

import difflib
from collections.abc import Callable, Iterable

from nanotrain.common import console

__version__ = "0.9.0"


class UserError(Exception):
    """Something the user can put right. The message names the cause and the cure."""

    def __str__(self) -> str:
        return console.printable(super().__str__())  # in Python, a traceback shows it


class Stopped(Exception):
    """A run was saved and stopped before its end, on request."""

    def __init__(self, status: int) -> None:
        self.status = status


def did_you_mean(typed: str, known: Iterable[str], spell: Callable[[str], str] = str, cutoff: float = 0.6) -> str:
    """A sentence for a message, or nothing where no name is close."""
    close = difflib.get_close_matches(typed, list(known), 1, cutoff)
    return f"Did you mean {spell(close[0])}?" if close else ""
