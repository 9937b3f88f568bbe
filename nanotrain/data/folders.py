"""Which of the files in a folder, or matched by a glob, are its training data."""

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from nanotrain.common import UserError, console
from nanotrain.data import readers
from nanotrain.data.readers.decoding import SeveralFiles

PREPARED = "prepared.json"

_NOT_ENTERED = ("__pycache__", "__MACOSX")
_PACKED = re.compile(r"(\.(tar|tgz|zip|gz|bz2|xz|zstd?|lz4))+$")
_PROSE = re.compile(r"\.(txt|md|raw)$")
_LEFTOVER = re.compile(
    r"~\$.*|#.*#|.*~|.*\.(bak|backup|old|orig|save|swp|tmp|part|crdownload|log|out|err)(\.?\d+)?|.*\bslurm-\d+.*"
)
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|citation|changelog|notes|todo|logs?|requirements(-\w+)?)(\.(txt|md|rst|cff))?"
    r"|(dataset.?(infos?|metadata)|meta(data)?|config|stats|manifest|summary|package(-lock)?)\.json|metrics\.jsonl"
)
_SCRIPT = re.compile(r".*\.(py|ipynb|r|js|sh|bat|ps1|ya?ml|toml|cfg|ini|lock|sha256|md5|jinja)|makefile|dockerfile")
_COPY = re.compile(r"^copy of |[ _.-]+(copy|old|bak|backup|orig|original)\b( ?\(?\d+\)?)?| ?\(\d+\)")
_COPIES = ("backup", "backups", "bak", "old")
_OUR_OUTPUT = re.compile(rb"^(Held out  +(nothing|\d)|Training a tokenizer of \d|note: .*: skipped \d)", re.MULTILINE)

_SPLITS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing", "devtest", "holdout", "heldout"], "test"),
}
_PREFERRED = {"train": ("train", "validation", "test"), "validation": ("validation", "test", "train")}
_FILLERS = ("data", "dataset", "set", "split", "of", "part")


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
        original = _COPY.sub("", path.name.lower())
        if original != path.name.lower() and (path.parent, original) in names:
            copies.add(path)
    put_away = {path for path in paths if path.parent != root and path.relative_to(root).parts[0].lower() in _COPIES}
    return copies | (put_away if any(path.parent == root for path in paths) else set())


def _not_data(formats: dict[Path, str], root: Path, holds_examples: Callable[[Path], bool]) -> set[Path]:
    """Below the top of a folder of prose or code, a README or a script is a document like any other."""
    skipped = {path for path in formats if formats[path] == "binary" or _LEFTOVER.fullmatch(_unpacked_name(path))}
    skipped |= _copies(formats.keys() - skipped, root)
    tables = [path for path, kind in formats.items() if kind != "text" and path not in skipped]
    exposed = [path for path in formats if path not in skipped and (tables or path.parent == root)]
    skipped |= {path for path in exposed if _ABOUT_THE_DATA.fullmatch(path.name.lower()) or not path.stat().st_size}
    skipped |= {path for path in exposed if formats[path] == "text" and _is_our_output(path)}
    tables = [path for path in tables if path not in skipped]
    texts = [path for path, kind in formats.items() if kind == "text" and path not in skipped]
    if tables:
        beside_examples = bool(texts) and holds_examples(tables[0])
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


def _by_split(formats: dict[Path, str], root: Path) -> dict[Path, str | None]:
    """A word such as "test" names a split beside a train file, or alone, or added to another file's name."""
    found = {path: split_of(path.relative_to(root)) for path in formats}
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
        is_document = formats[path] != "text" or _PROSE.search(_unpacked_name(path))
        return bool(split and is_document and ((folder, words) in others if words else folder == Path()))

    return {path: splits[path] if is_held_out(path) else "train" for path in splits}


def _skip(name: str, paths: Collection[Path], why: str) -> None:
    if paths:
        shown = ", ".join(map(str, sorted(paths)[:5])) + " and more" * (len(paths) > 5)
        console.note(f"{name}: skipped {len(paths):,} file(s) {why}: {shown}")


def data_files(
    name: str, found: Sequence[Path], encoding: str | None, holds_examples: Callable[[Path], bool], split: str
) -> list[Path]:
    """`holds_examples` says whether a table has prompts and responses. `split` is the one wanted."""
    root = (
        Path(os.path.commonpath([path.parent for path in found])) if found and not os.path.isdir(name) else Path(name)
    )
    formats = {path: _format(path, encoding) for path in found}
    strays = _not_data(formats, root, holds_examples)
    if len(strays) == len(formats):  # they are what was asked for
        strays = {path for path in formats if formats[path] == "binary" or _is_our_output(path)}
    _skip(name, strays, "that are not data, or are copies")
    if len(strays) == len(formats):
        raise UserError(f"{name} holds no data files. Check the path.")
    splits = _by_split({path: kind for path, kind in formats.items() if path not in strays}, root)
    chosen = next(wanted for wanted in _PREFERRED[split] if wanted in splits.values())
    _skip(name, [path for path in splits if splits[path] != chosen], f"that are not of the {chosen} split")
    if chosen == "train" and "validation" in splits.values():
        console.note(f"{name} has a validation split, which --eval-data {shlex.quote(name)} takes as held-out data")
    return [path for path in splits if splits[path] == chosen]
