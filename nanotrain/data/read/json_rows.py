"""JSON: one value a line, values one after another, an array, or a table in any of pandas' layouts."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from nanotrain.common import UserError
from nanotrain.data.read.row import DEEPEST_JSON, LARGEST_ROW, Row, Usable, lines_of, plain_name, row_of

_READ_WHOLE = 8 << 20  # characters; a longer file is streamed
_JSON_LINES = re.compile(r'\s*(\{.*\}|\[.*\]|".*") *,?\s*\n\s*\ufeff?[{["]')
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1e]*")
_NAN = re.compile(r'NaN(?:(?<=\w": NaN)|(?<=\w":NaN))')  # as a value: Python writes it, and ijson refuses it
_TOO_DEEP = f"it is nested deeper than the limit of {DEEPEST_JSON} levels"


class _Number(float):
    """Remembers its spelling: as text, 1.50 stays 1.50."""

    def __init__(self, spelled: str) -> None:
        self.spelled = spelled

    def __str__(self) -> str:
        return self.spelled


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return result


DECODER = json.JSONDecoder(parse_float=_Number, object_pairs_hook=_object)


def shallow(value: Any) -> Any:
    """The value, unless it is nested too deeply for the code that walks it."""
    level = [value]
    for _ in range(DEEPEST_JSON + 1):
        nested = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not nested:
            return value
        level = [item for container in nested for item in container]
    raise ValueError(_TOO_DEEP)


def _invalid(where: str, error: Exception) -> UserError:
    cause = _TOO_DEEP if isinstance(error, RecursionError) else getattr(error, "msg", str(error)).removesuffix(" at")
    cure = "Look there for a comment, a ``` line, a comma too few or many, or a quote or bracket that is never closed."
    return UserError(f"{where}: not valid JSON ({' '.join(cause.split())}). {cure}")


def _values(texts: Iterable[str], name: str) -> Iterator[tuple[Any, str]]:
    """No value may span two of the `texts`."""
    line = 1
    for text in texts:
        start = end = 0
        while (at := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            line, start = line + text.count("\n", start, at), at
            try:
                value, end = DECODER.raw_decode(text, start)
                yield shallow(value), f"{name}, line {line}"
            except (ValueError, RecursionError) as error:
                line += text[start : getattr(error, "pos", start)].count("\n", 0, len(text.rstrip()) - start)
                raise _invalid(f"{name}, line {line}", error) from None
        line += text.count("\n", start)


def _streamed(text: TextIO, name: str) -> Iterator[tuple[Any, str]]:
    """The items of an array, at the top or under "data" or "rows", one at a time. Any other value comes whole."""
    import ijson

    def pieces(rest: str = "", unbroken: int = 0) -> Iterator[bytes]:
        while chunk := rest + text.read(1 << 20):
            if (unbroken := 0 if '"' in chunk else unbroken + len(chunk)) > LARGEST_ROW:
                raise ValueError(f"a text is longer than the limit of {LARGEST_ROW:,} characters")
            end = chunk.rfind(",") + 1 or len(chunk)  # splits no NaN
            yield _NAN.sub("null", chunk[:end]).encode()
            rest = chunk[end:]

    def built(event: str, value: Any) -> Any:
        if event == "start_map":
            return _object([(key, built(*take())) for _, key in iter(take, ("end_map", None))])
        if event == "start_array":
            return [built(*item) for item in iter(take, ("end_array", None))]
        return _Number(str(value)) if event == "number" and not isinstance(value, int) else value

    def values(event: str, value: Any) -> Iterator[Any]:
        if event == "start_array":
            yield from (built(*item) for item in iter(take, ("end_array", None)))
        elif event == "start_map" and not count:
            fields: dict[str, Any] = {}
            for _, key in iter(take, ("end_map", None)):
                if (first := take())[0] == "start_array" and key in ("data", "rows") and "columns" not in fields:
                    yield from values(*first)
                else:
                    fields[key] = built(*first)
            yield from [] if count else [fields]
        else:
            yield built(event, value)

    events = ijson.basic_parse(ijson.from_iter(pieces()), multiple_values=True)
    take, count = events.__next__, 0
    try:
        for count, value in enumerate((value for event in events for value in values(*event)), 1):
            yield shallow(value), f"{name}, item {count}"
    except (ijson.JSONError, ValueError, RecursionError) as error:
        raise _invalid(f"{name}, item {count + 1}", error) from None


def _names_in_first(value: Any) -> set[str]:
    return set(map(plain_name, value[0])) if type(value) is list and value and type(value[0]) is dict else set()


def is_conversation(value: Any) -> bool:
    return bool((names := _names_in_first(value)) & {"role", "from"} and names & {"content", "value", "parts"})


def _table_in(value: dict[str, Any], usable: Usable, where: str) -> list[Any] | None:
    """The rows of an object that is a whole table: by column, by row, or wrapped."""
    parts = list(value.values())
    if usable(list(map(plain_name, value))):
        is_index = type(parts[0]) is dict and (len(parts[0]) > 1 or "".join(parts[0]).isdigit())
        if is_index and all(type(part) is dict and part.keys() == parts[0].keys() for part in parts):
            return [{name: column[index] for name, column in value.items()} for index in parts[0]]
        if all(type(part) is list and len(part) == len(parts[0]) for part in parts) and not _names_in_first(parts[0]):
            return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
        return None
    if type(names := value.get("columns")) is list and type(rows := value.get("data")) is list:
        return [dict(zip(map(str, names), row, strict=False)) if type(row) is list else row for row in rows]
    if parts and all(usable(_names_in_first([part])) for part in parts):
        return parts
    lists = [name for name, part in value.items() if _names_in_first(part) and not is_conversation(part)]
    if len(lists := [name for name in lists if usable(_names_in_first(value[name]))] or lists[:1]) > 1:
        raise UserError(f"{where}: there are several lists of rows ({', '.join(lists)}). Save each in its own file.")
    return value[lists[0]] if lists else None


def _row(value: Any, where: str) -> Row:
    """A list of cells has the columns 0, 1 and so on, as in pandas."""
    if isinstance(value, str) or is_conversation(value):
        return Row({"text" if isinstance(value, str) else "messages": value}, where)
    if not isinstance(value, dict | list):
        raise UserError(f"{where}: a row must be a JSON object, and this is {json.dumps(value):.40}. Repair it.")
    return row_of(value.items() if isinstance(value, dict) else enumerate(value), where)


def json_rows(text: TextIO, name: str, usable: Usable) -> Iterator[Row]:
    head = text.read(_READ_WHOLE).removeprefix("\ufeff")
    if text.read(1) and text.seek(0) == 0:
        values = _values(lines_of(text, name), name) if _JSON_LINES.match(head) else _streamed(text, name)
    else:
        values = _values([re.sub(r",(\s*\]\s*)\Z", r"\1", head)], name)  # a comma may follow the last row
    first = list(islice(values, 2))
    for value, where in chain(first, values):
        rows = _table_in(value, usable, where) if len(first) == 1 and type(value) is dict else None
        if type(value) is list and not is_conversation(value) and (len(first) == 1 or _names_in_first(value)):
            rows = value
        if rows is None:
            yield _row(value, where)
        yield from (_row(row, f"{name}, item {number}") for number, row in enumerate(rows or [], 1))
