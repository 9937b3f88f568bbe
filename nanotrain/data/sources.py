"""What --data names: files, folders, globs and Hub data sets, each with an optional @weight."""

import functools
import glob
import os
import re
import sysconfig
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, console, validation
from nanotrain.common.files import check_version, fingerprint, read_json, sampled_sha256, sha256
from nanotrain.config import recipes, values
from nanotrain.data import readers
from nanotrain.data.readers.hub_rows import hub_rows
from nanotrain.data.readers.row import Row, Tally

PREPARED, PREPARED_FORMAT, PREPARED_VERSION = "prepared.json", "nanotrain data", 1

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:/]*){0,2}")
_FILE_SUFFIX = re.compile(r"\.(txt|md|jsonl?|[ct]sv|parquet|arrow|gz|zstd?|bin|tokens)$", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|training|test|val|valid|validation|dev|eval)(?![a-z])")
_NOT_ENTERED = ("__pycache__", "__MACOSX")


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...]  # none for a Hub data set
    weight: float | None = None
    token_limit: int | None = None  # a prepared folder may hold more than its budget

    @functools.cached_property
    def holds_tokens(self) -> bool:
        with_tokens = [path for path in self.files if readers.format_of(path) == "tokens"]
        if 0 < len(with_tokens) < len(self.files):
            raise UserError(f"{self.name} holds both text and token files such as {with_tokens[0]}. Name them apart.")
        return bool(with_tokens)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the content, not with where it lies."""
        if not self.files:
            return fingerprint(self.name)
        return fingerprint([(sampled_sha256 if self.holds_tokens else sha256)(path) for path in self.files])

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def rows(self, usable: Callable[[Collection[str]], bool], tally: Tally) -> Iterator[Row]:
        if not self.files:
            yield from hub_rows(self.name)
        for path in self.files:
            yield from readers.file_rows(path, usable, tally)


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


def _walk(folder: Path) -> Iterator[Path]:
    if (folder / "dataset_dict.json").is_file():
        if not (folder / "train").is_dir():
            raise UserError(f"{folder} holds several splits and none is called train. Name the folder of one.")
        console.note(f"{folder} may hold several splits; train is used")
        folder /= "train"
    if (folder / "state.json").is_file() and (shards := sorted(folder.glob("*.arrow"))):  # from save_to_disk
        yield from (shard for shard in shards if not shard.name.startswith("cache-"))
        return
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith(".") or path.name in _NOT_ENTERED:
            continue
        if path.is_file():
            yield path
        elif not path.is_dir() or folder.resolve().is_relative_to(path.resolve()):
            console.note(f"skipped {path}, which is no file or leads back to its own folder")
        elif (path / "run.lock").exists() or (path / PREPARED).exists():
            console.note(f"skipped {path}, which nanotrain wrote")
        else:
            yield from _walk(path)


def _data_files(name: str, found: list[Path]) -> list[Path]:
    """Leaves out what lies among the data without being data."""
    formats = {path: readers.format_of(path) for path in found}
    described = any(kind not in ("text", "binary") for kind in formats.values())
    skipped = {
        path
        for path, kind in formats.items()
        if kind == "binary"
        or (described and _ABOUT_THE_DATA.fullmatch(path.name))
        or (described and kind == "text" and not _FILE_SUFFIX.search(path.name))  # such as the script that wrote it
    }
    if skipped:
        console.note(f"{name}: skipped {len(skipped):,} file(s) that are not data, such as {min(skipped)}")
    if len(skipped) == len(formats):
        raise UserError(f"{name} holds no data files. Check the path.")
    return [path for path in formats if path not in skipped]


def _training_split(folder: Path) -> list[Path]:
    """The files, without a test.jsonl or valid/ that lies beside a train.jsonl or train/."""
    names = {path: re.sub(r"[0-9]+", "", str(path.relative_to(folder)).lower()) for path in _walk(folder)}
    trained = {_SPLIT.sub("*", name) for name in names.values() if "train" in "".join(_SPLIT.findall(name))}
    others = {path for path, name in names.items() if _SPLIT.sub("*", name) in trained and "train" not in name}
    if others:
        console.note(f"{folder}: skipped {len(others):,} file(s) of other splits than train, such as {min(others)}")
    return [path for path in names if path not in others]


def _files(name: str) -> list[Path]:
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    path = Path(name)
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        return _data_files(name, _training_split(path))
    if os.path.exists(path):
        raise UserError(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file.")
    if set(name) & set("*?[") and "\0" not in name:
        matches = sorted(Path(match) for match in glob.glob(str(path), recursive=True) if os.path.lexists(match))
        return _data_files(name, [file for match in matches for file in (_walk(match) if match.is_dir() else [match])])
    if _HUB_NAME.fullmatch(name) and not _FILE_SUFFIX.search(name) and not os.path.isdir(name.partition("/")[0]):
        return []
    raise UserError(
        f"there is no file or folder {name}. Check the path; a Hub data set is owner/name[:config[:split]]."
    )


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
    return [
        Source(source.name, source.files, weight * share / sum(shares), source.token_limit)
        for source, share in zip(sources, shares, strict=True)
    ]


def check_has_columns(sources: Sequence[Source], *named: str | None) -> None:
    """Refuses column flags that would be passed over."""
    if any(named) and all(s.files and all(readers.format_of(path) == "text" for path in s.files) for s in sources):
        raise UserError(
            f"a column is named, but {sources[0].name} is read as plain text, which has none. Leave the flag out, or "
            "end the file's name in .jsonl, .csv or .tsv."
        )


def find_sources(texts: Sequence[str]) -> list[Source]:
    sources = []
    for name, weight in map(values.split_weight, texts):
        if not name:
            raise UserError("a source has an empty name. Name a file, a folder, a glob or a Hub data set.")
        if os.path.isfile(os.path.join(name, PREPARED)):
            sources += _prepared(Path(name), weight)
        else:
            sources.append(Source(name, tuple(_files(name)), weight))
    if len({source.weight is None for source in sources}) > 1:
        raise UserError("only some sources have a weight. Give each an @weight, or none to use all data once an epoch.")
    seen: set[object] = set()
    for source in sources:
        parts = {os.path.realpath(path) for path in source.files} or {source.name}
        if twice := parts & seen:
            raise UserError(
                f"{min(twice)} is named twice, so its held-out part would be trained on. Name it once; an @weight "
                "makes a source count for more."
            )
        seen |= parts
    return sources
