"""What --data names: files, folders, globs and Hub data sets, each with optional #options and an @weight."""

import contextlib
import functools
import itertools
import os
import re
import sysconfig
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, console, validation
from nanotrain.common.files import check_version, fingerprint, read_json, sampled_sha256, sha256
from nanotrain.config import recipes, values
from nanotrain.data.chat import marks
from nanotrain.data.chat.fields import Columns, pair_columns
from nanotrain.data.read import folders, readers
from nanotrain.data.read.arrow_rows import hub_rows
from nanotrain.data.read.folders import ALL, PREFERRED, PREPARED, SPLITS, Name, name_of
from nanotrain.data.read.row import Row, Tally, Usable

PREPARED_FORMAT, PREPARED_VERSION = "nanotrain data", 1

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:/]*){0,2}")
_SPLIT_COLUMN = re.compile(r".*split(_name|_type)?|set|subset|partition|fold|usage")
_FILE_SUFFIX = re.compile(
    r"\.(txt|md|jsonl?|[ct]sv|xlsx?|parquet|arrow|gz|zstd?|bz2|xz|zip|bin|tokens)$", re.IGNORECASE
)


def _splits_in(row: Row, passed: set[str]) -> dict[str, str]:
    """By column. One that is not called split or the like counts until it holds another word: then it is `passed`."""
    found = {}
    for column in row.fields.keys() - passed:
        value = row.fields[column]
        name = name_of(value[:40]) if isinstance(value, str) else Name(None)
        if isinstance(value, dict) and "split" in value:
            found[column] = name_of(str(value["split"])[:40]).split or "train"
        elif _SPLIT_COLUMN.fullmatch(column):
            found[column] = name.split or "train"
        elif name.split and not name.words:
            found[column] = name.split
        elif value:
            passed.add(column)
    return found


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...]  # none for a Hub data set
    weight: float | None = None
    token_limit: int | None = None  # a prepared folder may hold more than its budget
    options: dict[str, str] = field(default_factory=dict)  # by the names in values.SOURCE_OPTIONS
    split: str = ALL  # the one that is wanted
    is_selected: bool = False  # whether a column says which rows are of it; else all must be of one split
    ignored: frozenset[str] = frozenset()  # columns that say nothing of that

    @functools.cached_property
    def formats(self) -> list[str]:
        return [readers.format_of(path, self.options) for path in self.files]

    @functools.cached_property
    def holds_tokens(self) -> bool:
        if "tokens" in self.formats and len(set(self.formats)) > 1:
            example = self.files[self.formats.index("tokens")]
            raise UserError(f"{self.name} holds both text and token files such as {example}. Name them apart.")
        return "tokens" in self.formats

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the content and the way it is read, not with where it lies."""
        digests = [(sampled_sha256 if self.holds_tokens else sha256)(path) for path in self.files]
        content = digests or self.name
        options = {name: value for name, value in self.options.items() if (name, value) != ("split", ALL)}
        return fingerprint([content, options] if options and not self.holds_tokens else content)

    @functools.cached_property
    def guesses(self) -> list[str]:
        """What the files are taken for, where release 0.3 read them otherwise: its tokens must not be reused."""
        found = []
        for path, kind in zip(self.files, self.formats, strict=True):
            if kind in ("text", "json", "csv", "tsv"):
                with readers.unpacked(path) as (name, file):
                    found.append(str(readers.encoding_of(file)))
                    if kind == "tsv" and not name.endswith(".tsv"):
                        found.append("table")
        return [guess for guess in found if not guess.startswith(("utf", "cp1252"))]

    @property
    def is_folder(self) -> bool:
        """Or a glob."""
        return not os.path.isfile(self.name) and self.name not in _BUILT_IN and self.token_limit is None

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def _all_rows(self, usable: Usable, tally: Tally, is_quiet: bool) -> Iterator[Row]:
        def read_url(url: str) -> Iterator[Row]:
            return readers.file_rows(url, readers.format_of(url, self.options), self.options, usable, tally)

        if not self.files:
            yield from hub_rows(self.name, PREFERRED[self.split], read_url, is_quiet)
        for path, kind in zip(self.files, self.formats, strict=True):
            yield from readers.file_rows(path, kind, self.options, usable, tally)

    def _selected(self, rows: Iterator[Row]) -> Iterator[Row]:
        passed, is_found = set[str](), False
        for row in rows:
            splits = _splits_in(row, passed).values()
            if splits and self.split == next((held_out for held_out in splits if held_out != "train"), "train"):
                is_found = True
                yield row
        if not is_found:
            raise UserError(f"no file or row of {self.name} is of the {self.split} split. Change or remove #split.")

    def _undivided(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Stops where a column divides the rows into splits."""
        passed, first = set(self.ignored), dict[str, str]()
        for row in rows:
            for column, split in _splits_in(row, passed).items():
                if first.setdefault(column, split) != split:
                    own = next((name for name in PREFERRED[self.split] if name in (first[column], split)), self.split)
                    part, whole = (console.quoted(f"{self.name}#split={name}") for name in (own, ALL))
                    raise UserError(
                        f"{row.where}: the column {column:.60} divides the rows into {first[column]} and {split}. For "
                        f"the {own} rows alone, write --data {part}; for every row, {whole}."
                    )
            yield row

    def rows(self, usable: Usable, tally: Tally, is_quiet: bool = False) -> Generator[Row, None, None]:
        rows = self._all_rows(usable, tally, is_quiet)
        if self.is_selected:
            rows = self._selected(rows)
        elif self.split != ALL and "split" not in self.options:
            rows = self._undivided(rows)
        yield from rows

    def holds_pairs(self, columns: Columns) -> bool:
        """By its first row. Naming a response, chat or text column says that the row is wanted as one answer."""
        own = columns.of(self.options)
        if self.options.keys() & {"chosen", "rejected"}:
            return True
        if own.response or own.text or own.text_only or own.messages:
            return False
        rows = self.rows(lambda names: bool(pair_columns(names)) or own.usable(names), Tally(), is_quiet=True)
        with contextlib.closing(rows):
            first = next(rows, None)
        if not first or not (pair := pair_columns(first.fields)):
            return False
        are_verdicts = own.usable(first.fields) and all(marks.is_yes_or_no(first.fields[name]) for name in pair)
        return not are_verdicts  # on the row's one answer


def content_of(sources: Sequence[Source]) -> str:
    return fingerprint([(source.fingerprint, source.weight, source.token_limit) for source in sources])


def _standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}
    found = [
        *root.glob("*.py"),
        *(p for top in root.iterdir() if top.name not in left_out for p in top.glob("**/*.py")),
    ]
    return sorted(path for path in found if not left_out & set(path.relative_to(root).parts) and path.stat().st_size)


_BUILT_IN: dict[str, Callable[[], list[Path]]] = {
    "builtin:python": _standard_library,
    "builtin:examples": lambda: [recipes.FOLDER / "examples.jsonl"],
}


def _holds(source: Source, columns: Columns, table: Path) -> str:
    """By its first rows: see `folders.Holds`. Settings are one object, with no column to train on."""
    source = replace(source, files=(table,))
    with contextlib.suppress(UserError):  # reading the source reports it
        rows = list(itertools.islice(source.rows(columns.usable, Tally()), 2))
        readings = pair_columns, columns.usable, Columns().usable
        if len(rows) == 1 and not any(usable(rows[0].fields) for usable in readings):
            return "settings"
    with contextlib.suppress(UserError, StopIteration):
        if source.holds_pairs(columns):
            return "examples"
        if not isinstance(columns.read(next(source.rows(columns.usable, Tally()))).value, str):
            return "examples"
    return "texts"


def _with_files(source: Source, columns: Columns, split: str) -> Source:
    """`split` is the one that the command wants, which a #split overrules."""
    name, named = source.name, source.options.get("split", "")
    if not (split := (SPLITS | {ALL: ALL, "": split}).get(named.lower(), "")):
        raise UserError(f"{name} has #split={named:.40}. Use train, validation, test or {ALL}.")
    split_of_files = None
    if name in _BUILT_IN:
        files = _BUILT_IN[name]()
    elif os.path.isfile(Path(name)):
        files = [Path(name)]
    elif os.path.exists(name) and not os.path.isdir(name):
        raise UserError(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file.")
    elif os.path.isdir(name) or (set(name) & set("*?[") and "\0" not in name):
        holds = functools.partial(_holds, source, columns.of(source.options))
        files, split_of_files = folders.data_files(name, source.options, holds, split, columns.asks and not named)
    elif _HUB_NAME.fullmatch(name) and not _FILE_SUFFIX.search(name) and not os.path.isdir(name.partition("/")[0]):
        files = []
    else:
        raise UserError(
            f"there is no file or folder {name}. Check the path; a Hub data set is owner/name[:config[:split]]."
        )
    is_selected = bool(named) and split not in (ALL, split_of_files)
    return replace(source, files=tuple(files), split=split if columns.asks or named else ALL, is_selected=is_selected)


@dataclass(frozen=True)
class PreparedSource:
    name: str
    file: str
    weight: validation.PositiveFloat | None
    tokens: validation.PositiveInt


def read_prepared(folder: Path) -> dict[str, Any]:
    record = read_json(folder / PREPARED)
    if record.get("format") != PREPARED_FORMAT:
        raise UserError(f"{folder / PREPARED} was not written by nanotrain. Choose another --out, or move it away.")
    check_version(folder / PREPARED, record.get("version"), PREPARED_VERSION)
    return record


def _prepared(folder: Path, weight: float | None) -> list[Source]:
    record, cure = read_prepared(folder), "Run the prepare command again."
    entries = validation.parsed(record.get("sources", []), list[PreparedSource], folder / PREPARED, cure)
    sources = [Source(entry.name, (folder / Path(entry.file).name,), entry.weight, entry.tokens) for entry in entries]
    if not sources or not all(os.path.isfile(source.files[0]) for source in sources):
        raise UserError(f"{folder} is not completely prepared. {cure}")
    if weight is None:
        return sources
    shares = [source.weight or source.token_limit or 1 for source in sources]
    return [replace(source, weight=weight * share / sum(shares)) for source, share in zip(sources, shares, strict=True)]


def _check_has_columns(sources: Sequence[Source], flags: Columns) -> None:
    """Refuses column names and sheets that would be passed over."""
    plain = [source for source in sources if source.files and set(source.formats) == {"text"}]
    for source in plain:
        if Columns().of(source.options).names or (flags.names and len(plain) == len(sources)):
            raise UserError(
                f"a column is named, but {source.name} is read as plain text, which has none. Leave the name out, or "
                "end the file's name in .jsonl, .csv or .tsv."
            )
    if sheetless := [s.name for s in sources if "sheet" in s.options and "sheet" not in s.formats]:
        raise UserError(f"a sheet is named, but {sheetless[0]} is no spreadsheet. Leave the name out.")


def _check_none_is_held_out(sources: Sequence[Source]) -> None:
    """A shell turns data/* into a list of files, whatever their splits."""
    named = [source.name for source in sources if os.path.isfile(source.name) and "split" not in source.options]
    splits = {name: name_of(folders.stem_of(Path(name)).name).split for name in named}
    held_out = [name for name in named if splits[name] not in (None, "train")]
    if 0 < len(held_out) < len(sources):
        raise UserError(
            f"by its name, {held_out[0]} is held-out data, and --data would train on it. Give it as --eval-data, "
            f"leave it out, or write {console.quoted(f'{held_out[0]}#split={ALL}')} to train on it."
        )


def find_sources(
    texts: Sequence[str], encoding: str | None = None, columns: Columns | None = None, split: str = "train"
) -> list[Source]:
    """`columns` are those of the flags. `split` is the one that the command wants: train, validation, test or all."""
    sources, columns = [], columns or Columns()
    for name, options, weight in map(values.split_source, texts):
        if not name:
            raise UserError("a source has an empty name. Name a file, a folder, a glob or a Hub data set.")
        if os.path.isfile(os.path.join(name, PREPARED)):
            if options:
                raise UserError(f"{name} is tokenized already. Give its #options to the prepare command instead.")
            sources += _prepared(Path(name), weight)
            continue
        if encoding := encoding and values.checked_encoding(encoding):
            options = {"encoding": encoding} | options
        source = Source(name, (), weight, options=options, ignored=columns.ignored)
        sources.append(_with_files(source, columns, split))
    _check_has_columns(sources, columns)
    if split == "train" and columns.asks:
        _check_none_is_held_out(sources)
    if len({source.weight is None for source in sources}) > 1:
        raise UserError("only some sources have a weight. Give each an @weight, or none to use all data once an epoch.")
    seen: set[object] = set()
    for source in sources:
        part = source.options.get("sheet", "").lower() + source.split * source.is_selected
        parts = {os.path.realpath(path) + f"#{part}" * bool(part) for path in source.files} or {source.name}
        if twice := parts & seen:
            raise UserError(
                f"{min(twice)} is named twice, so its held-out part would be trained on. Name it once; an @weight "
                "makes a source count for more."
            )
        seen |= parts
    return sources
