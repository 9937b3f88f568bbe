"""Finds the rows and turns that their file marks as not to be learned."""

import re
from collections import Counter, defaultdict
from typing import Any

from nanotrain.common import UserError
from nanotrain.data.readers.row import Row, plain_name

_YES = {"1", "true", "yes", "y", "good", "up", "thumbs_up", "like", "liked", "positive", "correct", "accepted", "👍"}
_PLAINLY_NO = {"false", "bad", "down", "thumbs_down", "dislike", "disliked", "wrong", "incorrect", "rejected", "👎"}
_NO = _PLAINLY_NO | {"0", "-1", "no", "n", "negative"}

_SWITCHES = r"train(ing|able|_on_turn)?|learn|loss(_weight|_mask)?|weight"
_SAYS_GOOD = re.compile(rf"{_SWITCHES}|thumbs?(_up)?|kto_tag|is_correct|(is_)?(good|accepted|approved|desirable|liked)")
_SAYS_BAD = re.compile(r"masked|thumbs?_down|is_rejected|(is_)?(bad|wrong|incorrect|undesirable|disliked)")
_MAY_JUDGE = re.compile(r"(user_|human_)?(label|rating|feedback|vote|score|reward|quality|verdict|correct|helpful)")
_MOST_CLASSES = 10


def _word(value: Any) -> str:
    return re.sub(r"^\+|\.0*$", "", plain_name(str(value)[:40])).replace("s-", "s_")


def is_switched_off(turn: dict[str, Any], where: str) -> bool:
    is_off = False
    for name, value in turn.items():
        word = _word(value)
        if name.endswith(("train_detail", "training_detail")) and value:
            raise UserError(f"{where}: {name} scores a part of a turn, and only whole turns can be. Remove it.")
        if re.fullmatch(_SWITCHES, name) and word not in _YES | _NO:
            raise UserError(f"{where}: a turn has the {name} {value!r:.20}. Use 0 or 1, or false or true.")
        is_off |= _is_bad(name, word)
    return is_off


def _is_bad(name: str, word: str) -> bool:
    if _SAYS_BAD.fullmatch(name):
        return word in ("1", "true", "yes", "y")
    return word in _NO if _SAYS_GOOD.fullmatch(name) else word in _PLAINLY_NO and bool(_MAY_JUDGE.fullmatch(name))


class Marks:
    """Of one source. `column` is the one that the user named, or "none"."""

    def __init__(self, column: str | None) -> None:
        self._column = column and plain_name(column)
        self._words: dict[str, Counter[str]] = defaultdict(Counter)  # of columns such as label, which may be a class
        self._answers: dict[str, set[tuple[str, str]]] = defaultdict(set)  # the first few, each with its word

    def against(self, row: Row, unused: set[str], answer: str) -> str | None:
        """The column that marks the row's answer as bad, if one does."""
        if self._column == "none":
            return None
        if self._column:
            if (word := _word(row.fields.get(self._column))) not in _YES | _NO:
                raise UserError(f"{row.where}: {self._column} is '{word}', and should be true or false, or 1 or 0.")
            return self._column if word in _NO else None
        words = {name: _word(row.fields[name]) for name in sorted(unused) if row.fields[name] not in (None, "")}
        for name in filter(_MAY_JUDGE.fullmatch, words):
            self._words[name][words[name] if words[name] in _YES | _NO else "other"] += 1
            if len(self._answers[name]) <= _MOST_CLASSES:
                self._answers[name].add((answer, words[name]))
        return next((name for name, word in words.items() if _is_bad(name, word)), None)

    def check_clear(self, source: str) -> None:
        """A label of 0 or 1 may judge the answers. One that follows from a few recurring answers is their class."""
        for name, words in self._words.items():
            pairs = self._answers[name]
            is_class = len(dict(pairs)) == len(pairs) <= min(_MOST_CLASSES, words.total() / 2)
            may_judge = "other" not in words and words.keys() & _YES and words.keys() & _NO - _PLAINLY_NO
            if (words.keys() & _PLAINLY_NO) if is_class else may_judge:
                raise UserError(
                    f"{source}: the column {name} holds {' and '.join(sorted(words))}, which may mark answers as "
                    f"bad. Write {source}#marks={name} to learn only the good ones, or {source}#marks=none for all."
                )
