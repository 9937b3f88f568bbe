"""Which of the files in a folder, or matched by a glob, are its training data."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nanotrain.common import UserError, console
from nanotrain.data import readers
from nanotrain.data.readers.decoding import SeveralFiles

PREPARED = "prepared.json"

_NOT_ENTERED = ("__pycache__", "__MACOSX")
_OF_TOOLS = ("node_modules", "wandb", "mlruns", "lightning_logs")
_PACKED = re.compile(r"(\.(tar|tgz|zip|gz|gzip|bz2|xz|zstd?|lz4))+$")
_PROSE = re.compile(r"\.(txt|md|raw)$")
_LEFTOVER = re.compile(
    r"~\$.*|#.*#|.*~|.*\.(bak|backup|old|orig|save|swp|tmp|part|crdownload|log|out|err)(\.?\d+)?|.*\bslurm-\d+.*"
    r"|.*zone\.identifier"
)
_ABOUT_THE_DATA = re.compile(
    r"((readme|licen[cs]e|requirements)([-_.](\w\w(-\w\w)?|dev|test|gpu|cpu|mit|apache))?|requirements-\w+|notice"
    r"|citation|changelog|contributing|constraints|notes|todo|((pre)?train(ing)?[-_.]|run[-_.])?logs?)"
    r"(\.(txt|md|rst|cff))?"
    r"|(dataset.?(infos?|metadata)|meta(data)?|config|stats|manifest|summary|package(-lock)?|tokenizer|vocab)\.json"
    r"|metrics\.jsonl|sample.?submission\.csv"
)
_SCRIPT = re.compile(r".*\.(py|ipynb|r|js|sh|bat|ps1|ya?ml|toml|cfg|ini|lock|sha256|md5|jinja)|makefile|dockerfile")
_COPY = re.compile(r"^copy of |[ _.-]+(copy|old|bak|backup|orig|original)\b( ?\(?\d+\)?)?| ?\(\d+\)")
_DATED_COPY = re.compile(
    r"^(old|bak|backup)[\d _.-]+|[\d _-]*[ _.-](old|bak|backup)[\d _-]*(?=\.)|(?<=\.jsonl)\.\d+$|(?<=\.csv)\.\d+$"
)
_BACKUPS = re.compile(r"(.*[ _.-])?(backups?|bak)([\d _.-]*)")
_OUR_OUTPUT = re.compile(rb"^(Held out  +(nothing|\d)|Training a tokenizer of \d|note: .*: skipped \d)", re.MULTILINE)

_SPLITS = {
    **dict.fromkeys(["train", "training", "trainval", "trn"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "evals", "evaluation"], "validation"),
    **dict.fromkeys(["test", "tests", "testing", "tst", "devtest", "holdout", "heldout"], "test"),
}
_PREFERRED = {"train": ("train", "validation", "test"), "validation": ("validation", "test", "train")}
_FILLERS = ("data", "dataset", "set", "split", "of", "part", "cases", "examples", "samples", "questions", "prompts")
_GLUED = re.compile(r"test|valid(ation)?|eval|val|dev")
_LARGEST_SETTINGS = 64 << 10  # bytes


class Reader(NamedTuple):
    """What only reading a table tells."""

    holds_examples: Callable[[Path], bool]  # prompts and responses
    holds_settings: Callable[[Path], bool]  # one object, with no column to train on


def walk(folder: Path) -> Iterator[Path]:
    if (folder / "state.json").is_file() and (shards := sorted(folder.glob("*.arrow"))):  # from save_to_disk
        yield from (shard for shard in shards if not shard.name.startswith("cache-"))
        return
    is_dataset_dict = (folder / "dataset_dict.json").is_file()
    if is_dataset_dict and not (folder / "train").is_dir():
        raise UserError(f"{folder} holds several splits and none is called train. Name the folder of one.")
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith(".") or path.name in _NOT_ENTERED or (is_dataset_dict and path.name not in _SPLITS):
            continue
        if path.is_file():
            yield path
        elif not path.is_dir() or folder.resolve().is_relative_to(path.resolve()):
            console.note(f"skipped {path}, which is no file or leads back to its own folder")
        elif (path / "run.lock").exists() or (path / PREPARED).exists():
            console.note(f"skipped {path}, which nanotrain wrote")
        elif path.name in _OF_TOOLS or (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
            console.note(f"skipped {path}, which holds installed packages or a tracker's records")
        else:
            yield from walk(path)


def _unpacked_name(path: Path) -> str:
    return _PACKED.sub("", path.name.lower())


def _format(path: Path, encoding: str | None) -> str:
    try:
        return readers.format_of(path, encoding)
    except SeveralFiles:
        return "binary"


def _is_our_output(path: Path) -> bool:
    """The file that this command's messages go to, or went to when it was run before."""
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(stream), path.stat()):
                return True
    with path.open("rb") as file:
        return bool(_OUR_OUTPUT.search(file.read(4096)))


def _copies(paths: Collection[Path], root: Path) -> set[Path]:
    """Backups, and the archives and spreadsheets that other files were taken from."""
    names = {(path.parent, path.name.lower()) for path in paths}
    sources = {path for path in paths if _PACKED.search(path.name) or readers.BY_SUFFIX.get(path.suffix) == "sheet"}
    stems = {(path.parent, path.stem.lower()) for path in paths if path not in sources}
    copies = {path for path in sources if (path.parent, Path(_unpacked_name(path)).stem) in stems}
    for path in paths:
        originals = {pattern.sub("", path.name.lower()) for pattern in (_COPY, _DATED_COPY)} - {path.name.lower()}
        if any((path.parent, original) in names for original in originals):
            copies.add(path)
    filled = {path.parent for path in paths}

    def is_put_away(path: Path, folder: Path) -> bool:
        if folder.name.lower() in ("archive", "raw", "original"):
            return (folder.parent, path.name.lower()) in names
        return (
            folder.parent in filled if folder.name.lower() == "old" else bool(_BACKUPS.fullmatch(folder.name.lower()))
        )

    return copies | {p for p in paths if any(is_put_away(p, root / up) for up in p.relative_to(root).parents[:-1])}


def _not_data(formats: dict[Path, str], root: Path, reader: Reader) -> set[Path]:
    """Below the top of a folder of prose or code, a README or a script is a document like any other."""
    skipped = {path for path in formats if formats[path] == "binary" or _LEFTOVER.fullmatch(_unpacked_name(path))}
    skipped |= _copies(formats.keys() - skipped, root)
    small = [path for path in formats if path.suffix == ".json" and path.stat().st_size <= _LARGEST_SETTINGS]
    skipped |= {path for path in small if reader.holds_settings(path)}
    tables = [path for path, kind in formats.items() if kind != "text" and path not in skipped]
    exposed = [path for path in formats if path not in skipped and (tables or path.parent == root)]
    skipped |= {path for path in exposed if _ABOUT_THE_DATA.fullmatch(path.name.lower()) or not path.stat().st_size}
    skipped |= {path for path in exposed if formats[path] == "text" and _is_our_output(path)}
    tables = [path for path in tables if path not in skipped]
    texts = [path for path, kind in formats.items() if kind == "text" and path not in skipped]
    if tables:
        beside_examples = bool(texts) and reader.holds_examples(tables[0])
        return skipped | {path for path in texts if beside_examples or not _PROSE.search(_unpacked_name(path))}
    scripts = {path for path in texts if _SCRIPT.fullmatch(path.name.lower())}
    is_code = 2 * sum(path.stat().st_size for path in scripts) > sum(path.stat().st_size for path in texts)
    return skipped if is_code else skipped | {path for path in scripts if path.parent == root}


def _words(name: str) -> list[str]:
    """Of myTestSet-00001-8c7c51af.jsonl: my, test, set."""
    stem = re.sub(r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow|feather|xlsx?|txt|md|raw|bin|tokens)$", "", name, flags=re.I)
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[0-9a-f]{8,}", " ", stem).lower()
    spaced = re.sub(r"(?<![a-z])(train|training|test|val|valid|dev|eval)(data|set)", r"\1 \2", spaced)
    return re.findall(r"[^\W\d_]+", re.sub(r"held[_ -]out|hold[_ -]out", "heldout", spaced))


def split_of(path: Path) -> tuple[str | None, Path, tuple[str, ...]]:
    """The split that the path's last such name stands for, the folder which that name is in, and its other words."""
    for part in (path, *path.parents):
        words = _words(_PACKED.sub("", part.name))
        named = [_SPLITS[word] for word in words if word in _SPLITS]
        if named and (part == path or len(set(named)) == 1):  # train_test_split/ is neither
            return named[-1], part.parent, tuple(w for w in words if w not in _SPLITS and w not in _FILLERS)
    return None, path.parent, tuple(word for word in _words(_unpacked_name(path)) if word not in _FILLERS)


def _named_splits(paths: Collection[Path]) -> dict[Path, tuple[str | None, Path, tuple[str, ...]]]:
    """`split_of` for each, and what only the others show: mytest.csv beside mytrain.csv, and train/ beside test/."""
    found = {path: split_of(path) for path in paths}
    by_name = {path.with_name(path.name.lower()): path for path in paths}
    for name, path in by_name.items():
        glued = None if found[path][0] else _GLUED.search(name.name)
        if glued and (partner := by_name.get(name.with_name(name.name.replace(glued[0], "train")))):
            found[path], found[partner] = (_SPLITS[glued[0]], path.parent, ()), ("train", path.parent, ())
    folders = {up: _SPLITS[up.name.lower()] for path in paths for up in path.parents if up.name.lower() in _SPLITS}
    divided = {up.parent for up, split in folders.items() if split == "train"}
    divided &= {up.parent for up, split in folders.items() if split != "train"}
    for path in paths:
        folder = next((up for up in path.parents if up in folders and up.parent in divided), None)
        if folder and (folders[folder] != "train" or path.stem.lower() not in _SPLITS):
            found[path] = folders[folder], folder.parent, ()
    return found


def _by_split(formats: dict[Path, str], root: Path) -> dict[Path, str | None]:
    """A word such as "test" names a split beside a train file, or alone, or added to another file's name."""
    found = {root / path: split for path, split in _named_splits([p.relative_to(root) for p in formats]).items()}
    splits = {path: split for path, (split, _, _) in found.items()}
    named = [path for path in splits if splits[path]]
    has_train_and_other = {splits[path] == "train" for path in named} == {True, False}
    is_library = 2 * len(named) < len(splits) and all(kind == "text" for kind in formats.values())
    if has_train_and_other and not is_library:
        # A file beside the splits that belongs to none is most often all of them together.
        divided = {found[path][1] for path in named if splits[path] != "train"}
        return {
            path: split or (None if path.parent.relative_to(root) in divided else "train")
            for path, split in splits.items()
        }
    others = {(folder, words) for split, folder, words in found.values() if split in (None, "train")}

    def is_held_out(path: Path) -> bool:
        split, folder, words = found[path]
        is_table = formats[path] != "text"
        is_document = is_table or _PROSE.search(_unpacked_name(path))
        return bool(split and is_document and ((folder, words) in others if words else is_table or folder == Path()))

    return {path: splits[path] if is_held_out(path) else "train" for path in splits}


def _skip(name: str, paths: Collection[Path], why: str) -> None:
    if paths:
        shown = ", ".join(map(str, sorted(paths)[:5])) + " and more" * (len(paths) > 5)
        console.note(f"{name}: skipped {len(paths):,} file(s) {why}: {shown}")


def data_files(name: str, found: Sequence[Path], encoding: str | None, reader: Reader, split: str) -> list[Path]:
    """`split` is the one wanted."""
    root = (
        Path(os.path.commonpath([path.parent for path in found])) if found and not os.path.isdir(name) else Path(name)
    )
    formats = {path: _format(path, encoding) for path in found}
    strays = _not_data(formats, root, reader)
    if len(strays) == len(formats):  # they are what was asked for
        strays = {path for path in formats if formats[path] == "binary" or _is_our_output(path)}
    _skip(name, strays, "that are not data, or are copies")
    if len(strays) == len(formats):
        raise UserError(f"{name} holds no data files. Check the path.")
    splits = _by_split({path: kind for path, kind in formats.items() if path not in strays}, root)
    chosen = next(wanted for wanted in _PREFERRED[split] if wanted in splits.values())
    _skip(name, [path for path in splits if splits[path] != chosen], f"that are not of the {chosen} split")
    if chosen == "train" and "validation" in splits.values():
        console.note(f"{name} has a validation split, which --eval-data {console.quoted(name)} takes as held-out data")
    taken = [path for path in splits if splits[path] == chosen]
    doubtful = (p for p in taken if formats[p] != "text" and split_of(Path(p.name))[0] not in (None, "train"))
    if split == chosen == "train" and (path := next(doubtful, None)):
        console.say(f"warning: {path} is trained on. If it is held-out data, give --data the other files by name.")
    return taken
