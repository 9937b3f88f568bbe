"""Rows with their answers, as JSON lines or CSV. Until it is whole, the file lies in a folder beside its place."""

import base64
import contextlib
import csv
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, files, validation
from nanotrain.config import migrations
from nanotrain.data.read.row import FORMULA, Row, plain_name

VERSION = 2
NOT_RESUMED = "evaluate"  # as a job: whatever comes next writes over its rows
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if isinstance(value, str | int | float | None) else str(value)


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    value = _plain(value)
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def as_csv(table: Iterable[Iterable[Any]], delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(map(_cell, line) for line in table)
    return text.getvalue()


def check_place(out: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    if out.suffix.lower() not in (".jsonl", *_DELIMITERS) or out.is_dir():
        raise UserError(f"--out is {out}, and must name a file that ends in .jsonl, .csv or .tsv.")
    if out.exists() and any(map(out.samefile, inputs)):
        raise UserError(f"{out} is the data itself, or the choices. Choose another --out.")
    if os.path.lexists(out) and not overwrite:
        raise UserError(f"{out} exists already. Choose another --out, or add --overwrite.")


class Header:
    """The columns of all rows, and then those that are added."""

    def __init__(self, added: Sequence[str]) -> None:
        self._added, self._found = added, dict[str, None]()

    def add(self, row: Row) -> None:
        self._found |= dict.fromkeys(row.as_given())
        for name in self._added:
            if plain_name(name) in row.fields:
                raise UserError(f"{row.where} has a column {name}, which --out would write over. Rename it.")

    @property
    def names(self) -> list[str]:
        return [*self._found, *self._added]


@dataclass(frozen=True)
class Progress:
    job: str  # a fingerprint of all that decides the rows
    seed: validation.NonNegativeInt
    rows: validation.NonNegativeInt = 0
    size: validation.NonNegativeInt = 0  # of the file with those rows, in bytes
    cut: validation.NonNegativeInt = 0  # answers among them that hit their limit
    lacks: tuple[str, ...] = ()  # columns that came after the job began


class AnswerFile:
    def __init__(self, out: Path, folder: Path, names: Sequence[str], progress: Progress) -> None:
        self._delimiter, self._names = (
            _DELIMITERS.get(out.suffix.lower()),
            [n for n in names if n not in progress.lacks],
        )
        self._folder, self.progress = folder, progress
        with (folder / "rows").open("ab") as file:
            file.truncate(progress.size)  # what came after the last record is written again

    def _text(self, rows: Sequence[Mapping[str, Any]]) -> str:
        if not self._delimiter:
            rows = [{name: row[name] for name in row if name not in self.progress.lacks} for row in rows]
            return "".join(json.dumps(_plain(row), ensure_ascii=False) + "\n" for row in rows)
        table = [[row.get(name) for name in self._names] for row in rows]
        return as_csv(table if self.progress.size else [self._names, *table], self._delimiter)

    def append(self, rows: Sequence[Mapping[str, Any]], cut: int = 0) -> None:
        """Once it returns, the rows outlast a crash."""
        done = self.progress
        with (self._folder / "rows").open("ab") as file:
            file.write(self._text(rows).encode(errors="backslashreplace"))
            size = file.tell()
        files.sync(self._folder / "rows")
        self.progress = replace(done, rows=done.rows + len(rows), size=size, cut=done.cut + cut)
        files.write_json(self._folder / "progress.json", {"version": VERSION, **asdict(self.progress)})


def _stored_progress(folder: Path) -> Progress | None:
    path, rows = folder / "progress.json", folder / "rows"
    if not path.is_file() or not rows.is_file():
        return None
    record = files.read_json(path)
    files.check_version(path, record.get("version"), VERSION)
    migrations.progress_json(record, record["version"])
    progress = validation.parsed(record, Progress, path, "Add --overwrite to start again.")
    return progress if progress.job != NOT_RESUMED and rows.stat().st_size >= progress.size else None


def _progress_of(job: str, folder: Path) -> Progress | None:
    stored = _stored_progress(folder)
    if stored and stored.job != job:
        raise UserError(
            f"{folder} holds {stored.rows:,} answers for other data, another model or other flags. Go back to those to "
            "finish it, choose another --out, or add --overwrite to start again."
        )
    return stored


@contextlib.contextmanager
def writing(out: Path, names: Sequence[str], new: Progress, overwrites: bool) -> Iterator[AnswerFile]:
    """Goes on with the same job's rows, if there are any. The file takes its place when the block ends."""
    folder, stored = out.with_name(out.name + files.PARTIAL), None
    with files.writing_alone(out):
        files.make_folder(folder)
        with contextlib.suppress(UserError) if overwrites else contextlib.nullcontext():
            stored = _progress_of(new.job, folder)
        if not stored:
            files.remove(folder / "progress.json")
        yield AnswerFile(out, folder, names, stored or new)
        if os.path.lexists(out) and not overwrites:
            raise UserError(
                f"{out} has appeared meanwhile. Move it away or add --overwrite, and run the command again."
            )
        files.rename(folder / "rows", out)
        files.sync(out.parent)
        files.remove(folder)
