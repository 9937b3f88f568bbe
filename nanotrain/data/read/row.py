"""What every reader yields, and the limits that all of them share."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TextIO

from nanotrain.common import UserError

LARGEST_ROW = 64 << 20  # characters
DEEPEST_JSON = 100
NUMBERED = "column_"  # starts the name of a column that has none
NO_COLUMN = "\0"  # a name that no file gives a column
FORMULA = re.compile(
    r"[\t\r]|\s*[=+@\uff1d\uff0b\uff0d\uff20-]"
)  # a cell that starts so is written after an apostrophe

Tally = Counter[str]  # all that was skipped, cut or assumed, by a description that follows its count
Usable = Callable[[Collection[str]], bool]  # whether a row with these columns can be trained on


class Row(NamedTuple):
    fields: dict[str, Any]
    where: str  # "file, line 3"
    is_plain: bool = False  # from a text file, which has no columns to choose from
    continues: bool = False  # plain text only: the next row holds more of the same document
    given: tuple[tuple[Any, Any], ...] = ()  # the fields under the names that they had, where those are known

    def as_given(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for number, (name, value) in enumerate(self.given or self.fields.items()):
            found[f"Unnamed: {number}" if str(name) in found else str(name)] = value
        return found

    def lacks(self, wanted: str, cure: str) -> UserError:
        found = ", ".join(name for name in self.fields if name not in ("", NO_COLUMN)) or "none"
        return UserError(f"{self.where}: expected {wanted}; the columns found are: {found:.400}. {cure}.")


@functools.lru_cache(1024)
def plain_name(name: str) -> str:
    """A column, key or role, however it was spaced or capitalised."""
    return "_".join(name.replace("\ufeff", "").lower().split())


def row_of(pairs: Iterable[tuple[Any, Any]], where: str) -> Row:
    given = tuple(pairs)
    return Row(by_plain_name(given, where), where, given=given)


def by_plain_name(pairs: Iterable[tuple[Any, Any]], where: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.get(key := plain_name(str(name))) is None:
            fields[key] = value
        elif key and value is not None:
            raise UserError(f"{where}: two columns are called '{key:.60}'. Rename one.")
    return fields


def too_large(where: str) -> UserError:
    cure = "Look for a quote or bracket that is never closed, or split the row."
    return UserError(f"{where}: a row is longer than the limit of {LARGEST_ROW:,} characters. {cure}")


def lines_of(text: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LARGEST_ROW + 1), ""), 1):
        if len(line) > LARGEST_ROW:
            raise too_large(f"{name}, line {number}")
        yield line
