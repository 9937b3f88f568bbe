"""What a person sees. It goes to standard error, which leaves standard output to results."""

import io
import os
import re
import shlex
import sys
import time
from typing import Any, Self

from tqdm import tqdm

from nanotrain.common import ranks

# Control characters, and those that reverse the direction of the text around them.
_DRIVES_TERMINAL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")
_SECONDS_BETWEEN_LINES = 30
_GREEN, _PLAIN = "\ufde0", "\ufde1"  # noncharacters, which stand for our own colours until the text is clean


def printable(text: str) -> str:
    """Keeps a model's or a file's control characters from driving the terminal."""
    return _DRIVES_TERMINAL.sub("\ufffd", text)


def use_utf8() -> None:
    """Windows gives pipes and files a local code page, in which most text cannot be written."""
    for stream in (sys.stdin, sys.stdout, sys.stderr) if sys.platform == "win32" else ():
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty() and "PYTHONIOENCODING" not in os.environ:
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def quoted(word: object) -> str:
    """For a command that the user may type. cmd.exe knows no single quotes."""
    if sys.platform != "win32":
        return shlex.quote(str(word))
    return str(word) if re.fullmatch(r"[\w.:/\\-]+", str(word)) else '"' + str(word).replace('"', '""') + '"'


def green(text: str) -> str:
    return f"{_GREEN}{text}{_PLAIN}" if sys.stderr.isatty() else text


def say(text: str = "") -> None:
    """A run must outlive whatever reads its messages: Ctrl-C ends `tee` first, and a terminal can go away."""
    try:
        if ranks.is_main() or text.startswith("error: "):
            tqdm.write(printable(text).replace(_GREEN, "\x1b[32m").replace(_PLAIN, "\x1b[0m"), file=sys.stderr)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def note(text: str) -> None:
    say(f"note: {text}.")


def summary_of(error: Exception) -> str:
    """One line, of a message that may hold pages of generated code."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"


def table(rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    for name, value in rows.items():
        say(f"{name:<{width}}  " + value.replace("\n", "\n" + " " * (width + 2)))


def listing(lines: list[str], most: int = 20) -> str:
    rest = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    return "\n".join(lines[:most] + rest)


def is_live() -> bool:
    """Whether a bar can redraw itself: in a terminal or a notebook, not in a log file."""
    return ranks.is_main() and (sys.stderr.isatty() or "ipykernel" in sys.modules)


def progress(description: str, total: float | None, **options: Any) -> "tqdm[Any]":
    description = printable(description)
    return tqdm(desc=description, total=total, disable=not is_live(), dynamic_ncols=True, leave=False, **options)


class Meter:
    """A bar for rows or, where none can be drawn, a line now and then."""

    def __init__(self, description: str, total: int, done: int = 0) -> None:
        self._bar = progress(description, total, initial=done, unit=" rows")
        self._description, self._total, self._done, self._said_at = description, total, done, time.monotonic()

    def update(self, rows: int) -> None:
        self._bar.update(rows)
        self._done += rows
        if not is_live() and time.monotonic() - self._said_at > _SECONDS_BETWEEN_LINES:
            say(f"{self._description}: {self._done:,} of {self._total:,} rows")
            self._said_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()
