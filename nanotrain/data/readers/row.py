"""What every reader yields, and the limits that all of them share."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from nanotrain.common import UserError

LARGEST_ROW = 64 << 20  # characters
DEEPEST_JSON = 100

Tally = Counter[str]  # all that was skipped, cut or assumed, by a description that follows its count


class Row(NamedTuple):
    fields: dict[str, Any]
    where: str  # "file, line 3"
    is_plain: bool = False  # from a text file, which has no columns to choose from
    continues: bool = False  # plain text only: the next row holds more of the same document


def plain_name(name: object) -> str:
    """A column, key or role, however it was spaced or capitalised."""
    return "_".join(str(name).replace("\ufeff", "").lower().split())


def by_plain_name(pairs: Iterable[tuple[Any, Any]], where: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        key = plain_name(name)
        if fields.get(key) is not None and value is not None and key:
            raise UserError(f"{where}: two columns are called '{key:.60}'. Rename one.")
        if fields.get(key) is None:
            fields[key] = value
    return fields


def too_large(where: str) -> UserError:
    return UserError(
        f"{where}: a row is longer than the limit of {LARGEST_ROW:,} characters. Look for a quote or bracket that "
        "is never closed, or split the row."
    )
