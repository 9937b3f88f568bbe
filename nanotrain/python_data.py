"""Rows, choices, schemas and functions that a program gives, turned into the files and names that the commands take."""

import contextlib
import decimal
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from nanotrain.common import UserError

Name: TypeAlias = str | os.PathLike[str]


class Table(Protocol):
    """A DataFrame of pandas or Polars, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


Data: TypeAlias = Name | Iterable[Name] | Iterable[Mapping[str, Any]] | Table


def rows_of(data: Any, name: str) -> Any:
    """A table's rows. Anything else stays as it is."""
    if hasattr(data, "itertuples"):  # pandas, whose missing values are NaN, NA or NaT
        if not data.columns.is_unique:
            raise UserError(f"two columns of {name} have the same name. Rename one.")
        with_gaps = [column for column in data.select_dtypes("floating") if data[column].hasnans]
        data = data.astype(data[with_gaps].convert_dtypes().dtypes.to_dict())  # a gap made floats of whole numbers
        cells = data.astype(object).where(data.notna(), None).itertuples(index=False, name=None)
        return (dict(zip(map(str, data.columns), row, strict=True)) for row in cells)
    if hasattr(data, "features") or hasattr(data, "to_pylist"):  # `datasets` or Arrow
        from nanotrain.data.read.arrow_rows import class_names, with_class_names

        names = class_names(getattr(data, "features", None), getattr(data, "schema", None))
        data = data.to_pylist() if hasattr(data, "to_pylist") else data
        return (with_class_names(row, names) for row in data) if names else data
    if hasattr(data, "iter_rows"):  # Polars
        return data.iter_rows(named=True)
    return data


def _as_file(name: str, text: str, stack: contextlib.ExitStack) -> dict[str, Path]:
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="given-in-python-")), name)
    path.write_text(text, encoding="utf-8", errors="replace")
    return {name: path}


def with_files(given: Mapping[str, Any], stack: contextlib.ExitStack) -> Mapping[str, Any]:
    """In place of a schema as a dict or a pydantic model, and of choices as a list."""
    schema: Any = given.get("schema")
    if isinstance(schema := schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema, Mapping):
        given = {**given, **_as_file("schema", as_json(schema, "schema"), stack)}
    choices = given.get("choices")
    if isinstance(choices, str | os.PathLike) or not isinstance(choices, Iterable):
        return given
    lines = list(map(str, choices))
    if any(len(line.splitlines()) != 1 for line in lines):
        raise UserError("each of the choices must be one line of text.")
    if len(set(lines)) < 2:
        raise UserError(f"choices is {lines!r:.60}. Give two or more that differ.")
    return {**given, **_as_file("choices", "\n".join(lines), stack)}


def with_named_functions(given: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """The keywords with a name in place of each reward or loss that is a function, and the functions by those names."""
    functions: dict[str, Any] = {}

    def named(item: Any, place: int = 1) -> Any:
        if isinstance(item, list | tuple):
            return [named(inner, place) for place, inner in enumerate(item, 1)]
        if not callable(item):
            return item
        inner = getattr(item, "func", item)  # of a functools.partial
        spec = "python:" + re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__))
        spec += f"_{place}" if spec in functions else ""
        functions[spec] = item
        return spec

    return {name: named(value) if name in ("reward", "loss") else value for name, value in given.items()}, functions


@contextlib.contextmanager
def _without_file_options(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if f"{path}#" not in str(error):
            raise
        raise UserError(
            f"{error}\nRows from Python take no #options: select them first, or give ignore_columns=."
        ) from None


def as_sources(data: Data | None, name: str, stack: contextlib.ExitStack) -> Name | list[Any] | None:
    """Rows pass through a file, so that they are read, checked and recognised on resume as any others are."""
    if data is None or isinstance(data, str | os.PathLike):
        return data
    data = rows_of(data, name)
    if not isinstance(data, Iterable):
        raise UserError(f"{name} is {data!r:.60}. Give a path, a list of paths, or rows as dicts.")
    if isinstance(data, Mapping):
        raise UserError(f"{name} is a mapping with the keys {list(data)!r:.80}. Give rows, such as one split's.")
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rows-given-in-python-")), "rows.jsonl")
    stack.enter_context(_without_file_options(path))
    names, count = [], 0
    with path.open("w", encoding="ascii", newline="\n") as file:
        for count, item in enumerate(data, 1):
            if not isinstance(item, Mapping):
                names.append(item)
                continue
            file.write(as_json(item, f"row {count} of {name}") + "\n")
    if not count or 0 < len(names) < count:
        raise UserError(f"{name} is empty, or mixes rows with other things. Give either paths, or rows as dicts.")
    if any(isinstance(item, str) and (len(item) > 1000 or "\n" in item) for item in names):
        raise UserError(f'the strings in {name} are taken for paths. Give each text as a row: {{"text": ...}}.')
    return names or path


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # arrays and numpy's numbers
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    if type(value).__name__ == "NAType":  # pandas'
        return None
    raise TypeError(f"it holds a {type(value).__name__}")


def as_json(row: Mapping[str, Any], where: str) -> str:
    try:
        return json.dumps(dict(row), default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{where} cannot be written as JSON ({error}).") from None
