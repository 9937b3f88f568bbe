"""Finds the rows and turns that their file marks as not to be learned."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from nanotrain.common import UserError, console
from nanotrain.data.read.row import Row, plain_name

_YES = {"1", "true", "yes", "y", "good", "up", "thumbsup", "like", "liked", "positive", "correct", "accepted", "👍"}
_YES |= {"approved", "chosen", "desirable", "helpful", "upvote", "pass", "passed", "wahr", "vrai", "verdadero"}
_PLAINLY_NO = {"false", "bad", "down", "thumbsdown", "dislike", "disliked", "wrong", "incorrect", "rejected", "👎"}
_PLAINLY_NO |= {"notgood", "undesirable", "unhelpful", "nothelpful", "downvote", "falsch", "faux", "falso"}
_NO = _PLAINLY_NO | {"0", "-1", "no", "n", "negative", "fail", "failed"}
_UNRATED = {"", "none", "nan", "neutral"}

# Names are matched without their separators, so is_correct, isCorrect and is-correct are one.
_SWITCH = re.compile(
    r"(do|is|should)?train(ing|able|onturn)?|learn|(compute|calculate|step|message)?loss(weight|mask|scale)?s?"
    r"|(sample)?weights?"
)
_SAYS_GOOD = re.compile(
    rf"{_SWITCH.pattern}|thumbs?(up)?|ktotag|keep|include|is(correct|helpful)"
    r"|(is)?(good|accepted|approved|desirable|liked|upvoted|chosen)"
)
_SAYS_BAD = re.compile(
    r"thumbs?down|skip|is(test|val(idation)?|eval)|h[eo]ldout|"
    r"(is)?(masked|bad|wrong|incorrect|undesirable|disliked|downvoted|rejected|ignored?|excluded?)"
)
_MAY_JUDGE = re.compile(r"(user|human)?(label|rating|feedback|vote|score|reward|quality|verdict|correct|helpful)")
# These are as often about something else, so they never drop a row unasked.
_MIGHT_JUDGE = re.compile(r"labels|correctness|(review)?status|reaction|preference|(is)?(valid|passed)|flagged|deleted")


@functools.lru_cache(1024)
def bare_name(name: str) -> str:
    """The last part of a.b, without separators."""
    return re.sub(r"[\W_]", "", name.rpartition(".")[2]).lower()


def _word(value: Any) -> str:
    text = "" if isinstance(value, list | dict) else plain_name(str(value)[:40])
    return re.sub(r"^\+|\.0*$|(?<=[a-z])[_-]|[\U0001f3fb-\U0001f3ff\ufe0f]", "", text)  # also an emoji's skin tone


def _flat(fields: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """With the keys of an object as feedback.rating."""
    flat = {name: fields[name] for name in sorted(names)}
    objects = {name: value for name, value in flat.items() if isinstance(value, dict)}
    return flat | {f"{name}.{plain_name(str(key))}": item for name in objects for key, item in objects[name].items()}


def _is_bad(name: str, word: str) -> bool:
    if _SAYS_BAD.fullmatch(name := bare_name(name)):
        return word in ("1", "true", "yes", "y")
    return word in _NO if _SAYS_GOOD.fullmatch(name) else word in _PLAINLY_NO and bool(_MAY_JUDGE.fullmatch(name))


def is_yes_or_no(value: Any) -> bool:
    return not isinstance(value, list | dict) and _word(value) in _YES | _NO | _UNRATED


def is_switched_off(turn: dict[str, Any], is_response: bool, where: str) -> bool:
    """A switch that is not plainly on or off, for the whole turn, is an error."""
    is_off = False
    for name, value in _flat(turn, turn).items():
        word, bare = _word(value), bare_name(name)
        if bare.endswith(("traindetail", "trainingdetail")):  # Axolotl's, for parts of a turn
            is_unclear = bool(value)
        elif "." not in name and _SWITCH.fullmatch(bare):
            is_unclear = value != "" and word not in _YES | _NO
        else:
            may_be_off = (
                word in _YES | _NO if bare == "mask" else word in _NO - _PLAINLY_NO and _MAY_JUDGE.fullmatch(bare)
            )
            is_unclear = bool(may_be_off) and is_response and "." not in name and "weight" not in turn
        if is_unclear:
            raise UserError(
                f"{where}: a turn has the {name:.60} {value!r:.20}, which may switch it off. In its place, give the "
                "whole turn a weight: 0 to leave it unscored, or 1 to learn it."
            )
        is_off |= _is_bad(name, word)
    return is_off


@functools.lru_cache(1024)
def _may_mark(name: str) -> bool:
    return any(names.fullmatch(bare_name(name)) for names in (_SAYS_GOOD, _SAYS_BAD, _MAY_JUDGE, _MIGHT_JUDGE))


class Marks:
    """Of one source. `column` is the one that the user named, or "none". No other column drops a row: the command
    stops at one that says an answer is bad, or that may judge the answers and holds just yes and no."""

    def __init__(self, source: str, column: str | None, asks: bool = True) -> None:
        """Without `asks`, a column that says an answer is bad drops its row, as it did when an earlier run began."""
        self._source, self._asks, self.column = source, asks, column and plain_name(column)
        self._is_missing = bool(column) and self.column != "none"
        self._words: dict[str, set[str]] = defaultdict(set)  # that each column which may mark rows has held

    def is_good(self, row: Row) -> bool | None:
        """By the column that was named. None for a row that is not rated."""
        column, fields = self.column or "", _flat(row.fields, row.fields)
        self._is_missing &= column not in fields
        word = _word(fields.get(column))
        is_weight = _SWITCH.fullmatch(bare_name(column)) and word.replace(".", "").isdigit()
        if word not in _YES | _NO | _UNRATED and not is_weight:
            raise UserError(f"{row.where}: {column} is '{word}', and should be true or false, or 1 or 0.")
        is_reversed = _SAYS_BAD.fullmatch(bare_name(column)) or bare_name(column) in ("flagged", "deleted")
        return None if word in _UNRATED else word not in (_YES if is_reversed else _NO)

    def against(self, row: Row, unused: set[str], answer: str | None) -> str | None:
        """The column that marks the row as bad, if one does. A text has no `answer`, and its label is its class."""
        if self.column and self.column != "none":
            return self.column if self.is_good(row) is False else None
        if self.column or answer is None:
            return None
        is_pair = "chosen" in row.fields and "rejected" in row.fields  # whose answers may be yes and no
        for name, value in _flat(row.fields, unused - {"chosen", "rejected"} if is_pair else unused).items():
            if isinstance(value, list) and _SWITCH.fullmatch(bare_name(name)) and _NO & set(map(_word, value)):
                raise UserError(
                    f"{row.where}: {name:.60} switches parts of the row off, and is not read. Give each such turn a "
                    "weight of 0 and remove the list, or write FILE#marks=none to learn every response."
                )
            if not _may_mark(name) or (word := _word(value)) in _UNRATED:
                continue
            if "." not in name and _is_bad(name, word):
                if self._asks:
                    raise self._doubt(name, [word])
                return name
            self._words[name].add(word if word in _YES | _NO else "other")
        return None

    def _doubt(self, name: str, words: Collection[str]) -> UserError:
        source, column = console.quoted(f"{self._source}#marks={name}"), console.quoted(name.partition(".")[0])
        return UserError(
            f"{self._source}: the column {name} holds {' and '.join(sorted(words))}, which may mark rows as not to be "
            f"learned. Write {source} to learn only the others, or add --ignore-columns {column} for all. With the "
            "former, finetune --objective kto also learns to avoid the bad ones."
        )

    def check_clear(self) -> None:
        """After the last row, since a 0 among grades is no mark."""
        if self._is_missing:
            raise UserError(f"no row of {self._source} has the column {self.column}. Name another in #marks, or none.")
        for name, words in sorted(self._words.items()):
            if self._asks and "other" not in words and words & _YES and words & _NO:
                raise self._doubt(name, words)
