"""JSON as a stream: one value a line, an array, values one after another, or a table wrapped in an object."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from nanotrain.common import UserError
from nanotrain.data.readers.row import DEEPEST_JSON, LARGEST_ROW, Row, by_plain_name, too_large

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1e]*")


class _Number(float):
    """Remembers its spelling: as text, 1.50 stays 1.50."""

    def __init__(self, spelled: str) -> None:
        self.spelled = spelled

    def __str__(self) -> str:
        return self.spelled


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("an object has the same key twice")
    return result


_DECODER = json.JSONDecoder(parse_float=_Number, object_pairs_hook=_object)


def _too_deep(where: str) -> UserError:
    return UserError(f"{where}: JSON is nested deeper than the limit of {DEEPEST_JSON} levels. Flatten it.")


def _check_depth(value: Any, where: str) -> None:
    level = [value]
    for _ in range(DEEPEST_JSON + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise _too_deep(where)


def parse_cell(text: str, what: str, where: str) -> Any:
    """JSON inside a string, as tool arguments and the lists in CSV cells are."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise _too_deep(where) from None
    except ValueError as error:
        raise UserError(f"{where}: {what} should hold JSON, and does not ({error}). Repair it.") from None
    _check_depth(value, where)
    return value


class _Scanner:
    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self.chunks, self.name = chunks, name
        self.text, self.at, self.line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def _read_more(self) -> bool:
        """At least doubles what is pending, so a long value is parsed only a few times."""
        parts = [self.text[self.at :]]
        for chunk in self.chunks:
            parts.append(chunk)
            if sum(map(len, parts)) >= min(2 * len(parts[0]), LARGEST_ROW + 1):
                break
        self.text, self.at = "".join(parts), 0
        return len(parts) > 1

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The first character of the next value or bracket, or "" at the end."""
        while True:
            self.advance(_BETWEEN_VALUES.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
                break
            except RecursionError:
                raise _too_deep(self.where) from None
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, min(error.pos, len(self.text.rstrip())))
                if error.msg.startswith("Unterminated") or error.pos >= len(self.text) - 16:
                    if len(self.text) - self.at > LARGEST_ROW:
                        raise too_large(self.where) from None
                    if self._read_more():
                        continue
                seen_at = f", noticed on line {line}" if line != self.line else ""
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                found = self.text[error.pos : error.pos + 20].partition("\n")[0]
                cause += f" at {found!r}" if found else ""
                raise UserError(f"{self.where}: not valid JSON ({cause}{seen_at}). Repair that row.") from None
            except ValueError as error:
                raise UserError(f"{self.where}: {error}. Repair that row.") from None
        if end - self.at > LARGEST_ROW:
            raise too_large(self.where)
        _check_depth(value, self.where)
        self.advance(end)
        return value


def _values(scanner: _Scanner) -> Iterator[tuple[Any, str]]:
    """Top-level values, with the items of a top-level array in its place."""
    while first := scanner.peek():
        where = scanner.where
        if first != "[":
            yield scanner.value(), where
            continue
        scanner.advance(scanner.at + 1)
        turns, number = list[Any](), 0
        while (first := scanner.peek()) != "]":
            if not first:
                raise UserError(f"{where}: the array that starts here is never closed. The file is cut short.")
            number += 1
            item_where, item = f"{scanner.where} (item {number})", scanner.value()
            if _is_turn(item) and len(turns) == number - 1:
                turns.append(item)
            else:
                yield from ((early, where) for early in turns)
                turns = []
                yield item, item_where
        scanner.advance(scanner.at + 1)
        if turns:
            yield turns, where


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def _unwrapped(fields: dict[str, Any], usable: Callable[[Collection[str]], bool], where: str) -> list[Any] | None:
    """The rows of an object that is a whole table: {"data": [rows]}, {id: row}, or columns as lists or by index."""
    values = list(fields.values())
    if usable(fields):
        if all(isinstance(v, dict) and v and all(map(str.isdigit, v)) and v.keys() == values[0].keys() for v in values):
            return [{name: column[index] for name, column in fields.items()} for index in values[0]]
        if all(isinstance(v, list) and v and isinstance(v[0], str) and len(v) == len(values[0]) for v in values):
            return [dict(zip(fields, cells, strict=True)) for cells in zip(*values, strict=True)]
        return None
    if values and all(isinstance(value, dict) and usable(by_plain_name(value.items(), where)) for value in values):
        return values
    tables = [name for name, value in fields.items() if isinstance(value, list) and value and type(value[0]) is dict]
    if len(tables) > 1 and all(usable(by_plain_name(fields[name][0].items(), where)) for name in tables):
        raise UserError(f"{where}: there are several lists of rows ({', '.join(tables)}). Save each in its own file.")
    return fields[tables[0]] if len(tables) == 1 and not _is_turn(fields[tables[0]][0]) else None


def _row(value: Any, where: str) -> Row:
    if isinstance(value, str):
        return Row({"text": value}, where)
    if isinstance(value, list) and value and all(map(_is_turn, value)):
        return Row({"messages": value}, where)
    if not isinstance(value, dict):
        raise UserError(f"{where}: a row must be a JSON object, and this is {json.dumps(value):.40}. Repair it.")
    return Row(by_plain_name(value.items(), where), where)


def json_rows(chunks: Iterator[str], name: str, usable: Callable[[Collection[str]], bool]) -> Iterator[Row]:
    scanner = _Scanner(chunks, name)
    may_be_a_table = scanner.peek() == "{"
    for value, where in _values(scanner):
        row = _row(value, where)
        table = _unwrapped(row.fields, usable, where) if may_be_a_table and not scanner.peek() else None
        may_be_a_table = False
        if table is None:
            yield row
        else:
            yield from (_row(item, f"{name}, item {number}") for number, item in enumerate(table, 1))
