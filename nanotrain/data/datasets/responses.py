"""What kind of responses some rows have: labels, JSON or prose."""

import json
from collections.abc import Iterable
from typing import Any, NoReturn

from nanotrain.data.chat.thoughts import without_reasoning
from nanotrain.data.read.json_rows import shallow

MOST_LABELS, LONGEST_LABEL = 2000, 100  # the latter in characters
_SHORT_RESPONSE = 5  # words on average


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is no JSON")


def parsed_json(text: str) -> Any:
    """The object or array that the text is, or None."""
    try:
        return shallow(json.loads(text, parse_constant=_refuse)) if text.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


class Responses:
    """Counts each row's last response, in bounded memory."""

    def __init__(self) -> None:
        self.count = self._json = self._words = 0
        self._distinct: set[str] | None = set()  # None once they cannot be labels

    def add(self, text: str) -> None:
        text = without_reasoning(text)
        if not text:
            return
        self.count += 1
        self._words += max(len(text.split()), len(text) // 10)  # not every script has spaces
        self._json += parsed_json(text) is not None
        if self._distinct is not None:
            self._distinct.add(text)
            if len(text) > LONGEST_LABEL or len(self._distinct) > MOST_LABELS:
                self._distinct = None

    @classmethod
    def joined(cls, parts: Iterable["Responses"]) -> "Responses":
        whole = cls()
        for part in parts:
            whole.count += part.count
            whole._json += part._json
            whole._words += part._words
            if whole._distinct is None or part._distinct is None:
                whole._distinct = None
            else:
                whole._distinct |= part._distinct
        return whole

    @property
    def are_short(self) -> bool:
        """Whether they may well be hit exactly."""
        return 0 < self._words <= _SHORT_RESPONSE * self.count

    @property
    def distinct(self) -> tuple[str, ...]:
        """Empty once they cannot be labels."""
        return tuple(sorted(self._distinct or ()))

    @property
    def labels(self) -> tuple[str, ...]:
        """The distinct responses, if they are short and few, and stand in two rows each on average."""
        return self.distinct if len(self.distinct) <= min(MOST_LABELS, self.count / 2) else ()

    @property
    def are_exact(self) -> bool:
        """Whether a prompt has one right answer, as with labels and JSON."""
        return bool(self.labels) or 2 * self._json > self.count
