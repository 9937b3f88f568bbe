"""Which of the files in a folder, or matched by a glob, are data, and of which split."""

import contextlib
import filecmp
import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from nanotrain.common import UserError, console
from nanotrain.data.read import readers

PREPARED = "prepared.json"
ALL = "all"
SPLITS = {  # the words of `datasets`, and a few like them
    **dict.fromkeys(["train", "training", "trainval", "trn"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "evals", "evaluation"], "validation"),
    **dict.fromkeys(["test", "tests", "testing", "tst", "devtest", "holdout", "heldout"], "test"),
}
# Where the split that a command wants is missing, the next stands in.
PREFERRED = {"train": ("train",), "validation": ("validation", "test"), "test": ("test", "validation"), ALL: ()}

_FILLERS = ("data", "dataset", "set", "split", "of", "part", "cases", "examples", "samples", "questions", "prompts")
_GLUED = re.compile(r"test|valid(ation)?|eval|val|dev")
_PLAIN = ("test", "tst", "val", "valid", "validation", "holdout", "heldout")

_PROSE = "txt text md markdown mdx rst adoc org tex raw html htm srt vtt"
_CODE = "py pyi c h cc cpp hpp cu cs go rs java kt scala js jsx ts tsx css rb php swift lua r jl hs ml ex pl sql sh"
_KINDS = {  # by suffix; a folder's other files are not read
    **dict.fromkeys(readers.BY_SUFFIX, "table"),
    **{f".{suffix}": "prose" for suffix in _PROSE.split()},
    **{f".{suffix}": "code" for suffix in _CODE.split()},
}
_UNREADABLE = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".epub")
_FEW_FILES = 10

_NOT_ENTERED = ("__pycache__", "__MACOSX")
_OF_TOOLS = ("node_modules", "wandb", "mlruns", "lightning_logs")
_PACKED = re.compile(r"(\.(tar|tgz|zip|gz|gzip|bz2|xz|zstd?|lz4))+$", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e)([-_.]\w\w(-\w\w)?)?\.(txt|md|rst)|requirements([-_](dev|test|gpu|cpu))?\.txt"
    r"|(dataset.?(infos?|metadata)|package(-lock)?|tokenizer)\.json|sample.?submission\.csv"
)
_NUMBERED = re.compile(r"^copy of |[ _-]+copy\b( \d+)?| ?\(\d+\)")  # as browsers and file managers name a second file
_BACKUP = re.compile(r"[\d _.-]*(?<![a-z])(old|bak|backups?|orig|original|archive|raw)(?![a-z])[\d _.-]*/?")
_SECRET = re.compile(r"passwords?|secrets?|credentials|(api|private|secret).?(keys?|tokens?)|id_(rsa|ed25519|ecdsa)")
_OUR_OUTPUT = re.compile(rb"^(Held out  +(nothing|\d)|Training a tokenizer of \d|note: .*: skipped \d)", re.MULTILINE)
_LARGEST_SETTINGS = 64 << 10  # bytes

Holds = Callable[[Path], str]  # what a table holds: "examples" with responses, "texts" or "settings"


def _walk(folder: Path) -> Iterator[Path]:
    if (folder / "state.json").is_file() and (shards := sorted(folder.glob("*.arrow"))):  # from save_to_disk
        yield from (shard for shard in shards if not shard.name.startswith("cache-"))
        return
    is_dataset_dict = (folder / "dataset_dict.json").is_file()
    if is_dataset_dict and not (folder / "train").is_dir():
        raise UserError(f"{folder} holds several splits and none is called train. Name the folder of one.")
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith(".") or path.name in _NOT_ENTERED or (is_dataset_dict and path.name not in SPLITS):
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
            yield from _walk(path)


def stem_of(path: Path) -> Path:
    path = path.with_name(_PACKED.sub("", path.name) or path.name)
    return path.with_suffix("") if path.suffix.lower() in _KINDS else path


def _suffix(path: Path) -> str:
    """Of an archive, that of its one file."""
    if not _PACKED.search(path.name):
        return path.suffix.lower()
    with contextlib.suppress(readers.SeveralFiles), readers.unpacked(path) as (name, _):
        return Path(name).suffix
    return ".zip"


def _is_our_output(path: Path) -> bool:
    """The file that this command's messages go to, or went to when it was run before."""
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(stream), path.stat()):
                return True
    with path.open("rb") as file:
        return bool(_OUR_OUTPUT.search(file.read(4096)))


def _skip(name: str, paths: Collection[Path], why: str) -> None:
    if paths:
        shown = ", ".join(map(str, sorted(paths)[:5])) + " and more" * (len(paths) > 5)
        console.note(f"{name}: skipped {len(paths):,} file(s) {why}: {shown}")


def _documents(suffixes: dict[Path, str], root: Path, options: Mapping[str, str], holds: Holds) -> list[Path]:
    """Tables and prose; or, where most files are code, that and prose."""
    kinds = {path: _KINDS[suffix] for path, suffix in suffixes.items() if suffix in _KINDS and path.stat().st_size}

    def is_beside_the_data(path: Path) -> bool:
        if path.name.startswith("~$") or (path.parent == root and _ABOUT_THE_DATA.fullmatch(path.name.lower())):
            return True
        if suffixes[path] == ".json" and path.stat().st_size <= _LARGEST_SETTINGS:
            return holds(path) == "settings"
        return kinds[path] == "prose" and _is_our_output(path)

    kinds = {path: kind for path, kind in kinds.items() if not is_beside_the_data(path)}
    for path, kind in kinds.items():
        if kind == "prose" and readers.format_of(path, options) in ("tsv", "json"):
            kinds[path] = "table"
    counts, tables = Counter(kinds.values()), [path for path in kinds if kinds[path] == "table"]
    if counts["code"] > counts["prose"] + counts["table"]:
        wanted = {"code", "prose"}
    elif tables and counts["prose"] and holds(tables[0]) == "examples":
        wanted = {"table"}
    else:
        wanted = {"table", "prose"}
    return [path for path in kinds if kinds[path] in wanted]


def _check_most_are_read(name: str, others: dict[Path, str], taken: int, options: Mapping[str, str]) -> None:
    """`others` have a suffix that is not known."""
    for suffix, count in Counter(others.values()).most_common():
        if taken and count <= max(taken, 0 if suffix in _UNREADABLE else _FEW_FILES):
            continue
        example = next(path for path in others if others[path] == suffix)
        if suffix in _UNREADABLE:
            raise UserError(f"{name} holds {count:,} {suffix} file(s), which cannot be read. Save them as .txt or .md.")
        if suffix != ".zip" and readers.format_of(example, options) != "binary":
            pattern = console.quoted(os.path.join(name, "**", f"*{suffix}" if suffix else f"{example.name[:2]}*"))
            raise UserError(
                f"{name} holds {count:,} file(s) such as {example}, which may or may not be documents. Name the files "
                f"to read with a pattern, as in --data {pattern}."
            )


def _without_copies(stems: dict[Path, Path], suffixes: dict[Path, str], doubt: Callable[[str], None]) -> list[Path]:
    """A file that is named as a copy of another is left out if it has the same bytes. A backup that differs is a
    doubt, and so is a table in two formats."""
    originals: dict[tuple[str, str], tuple[Path, str]] = {}
    copies = set()
    for path in sorted(stems, key=lambda path: len(str(path))):
        unnumbered = _NUMBERED.sub("", stems[path].as_posix().lower())
        key = _BACKUP.sub("", unnumbered), "" if _KINDS.get(suffixes[path]) == "table" else suffixes[path]
        original, name = originals.setdefault(key, (path, unnumbered))
        if original == path or name != key[0]:  # the latter for archive_1 beside archive_2
            continue
        if filecmp.cmp(original, path, shallow=False):
            copies.add(path)
        elif (name, original.suffix.lower()) != (unnumbered, path.suffix.lower()):
            doubt(f"{path} may be another version of {original.name}, or more data")
            copies.add(path)
    return [path for path in stems if path not in copies]


class Name(NamedTuple):
    split: str | None
    words: tuple[str, ...] = ()  # that say something else
    is_plain: bool = False  # whether it ends in a word that seldom means anything but a held-out split


@functools.lru_cache(1024)
def name_of(text: str) -> Name:
    """myTestSet-00001-8c7c51af is of the test split, and has the word my."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[0-9a-f]{8,}", " ", text).lower()
    spaced = re.sub(r"(?<![a-z])(train|training|test|val|valid|dev|eval)(data|set)", r"\1 \2", spaced)
    found = re.findall(r"[^\W\d_]+", re.sub(r"h[eo]ld[_ -]out", "heldout", spaced))
    words = [word for word in found if word not in _FILLERS]
    split = next((SPLITS[word] for word in reversed(words) if word in SPLITS), None)
    return Name(split, tuple(word for word in words if word not in SPLITS), bool(words) and words[-1] in _PLAIN)


def _name_of_file(path: Path, stems: Collection[str]) -> Name:
    """train/test_001 is of the training split, train/test of the test split, and so is mytest beside mytrain."""
    own = name_of(path.name)
    for folder in path.parents if path.name.lower() not in SPLITS else ():
        if (name := name_of(folder.name)).split and not re.search("(?i)train.*test", folder.name):
            return name
    if not own.split and (glued := _GLUED.search(stem := path.name.lower())):
        partner = stem.replace(glued[0], "train")
        return Name(SPLITS[glued[0]], name_of(partner).words) if partner in stems else own
    return own


def _by_split(stems: dict[Path, Path]) -> tuple[dict[str, list[Path]], str | None]:
    """The files of each split, and why their names may mean something else.

    `stems` has each file's path within the folder, without its endings."""
    known = {stem.name.lower() for stem in stems.values()}
    names = {path: _name_of_file(stem, known) for path, stem in stems.items()}
    by_split = {split: [path for path in names if names[path].split == split] for split in (None, *PREFERRED)}
    train, others, held_out = by_split["train"], by_split.pop(None), by_split["validation"] + by_split["test"]
    partners = {names[path].words for path in train + others}

    def is_sure(name: Name) -> bool:
        """As beside train, as tickets_dev beside tickets, and as test or gold_test beside one kind of file."""
        is_paired = name.words in partners or (bool(train) and (() in partners or not name.words))
        return is_paired or (name.is_plain and (not name.words or len(partners) == 1))

    doubt = None
    if held_out and train and others:
        doubt = f"{others[0]} lies beside {train[0].name} and {held_out[0].name}, and may hold the rows of both"
    elif partners and (unsure := [path for path in held_out if not is_sure(names[path])]):
        doubt = f"{unsure[0]} may be held-out data, or only have such a word in its name"
    by_split["train"] = train if held_out and train else train + others
    return {str(split): sorted(paths) for split, paths in by_split.items() if paths}, doubt


def data_files(
    name: str, options: Mapping[str, str], holds: Holds, split: str, asks: bool
) -> tuple[list[Path], str | None]:
    """The files for the `split` that is wanted, and the split that they are named after, if the folder has several."""
    is_glob = not os.path.isdir(name)
    matches = sorted(map(Path, glob.glob(str(Path(name)), recursive=True))) if is_glob else [Path(name)]
    found = [
        file for match in filter(os.path.lexists, matches) for file in (_walk(match) if match.is_dir() else [match])
    ]
    root = Path(os.path.commonpath([path.parent for path in found])) if found and is_glob else Path(name)
    suffixes = {path: _suffix(path) for path in found}
    taken = _documents(suffixes, root, options, holds)
    if is_glob and not taken:  # the pattern says that they are wanted
        taken = [path for path in found if not _is_our_output(path)]
    elif asks:
        unknown = {path: suffix for path, suffix in suffixes.items() if suffix not in _KINDS}
        _check_most_are_read(name, unknown, len(taken), options)
    _skip(name, suffixes.keys() - set(taken), "that are not documents or tables of data")
    if not taken:
        raise UserError(f"{name} holds no data files. Check the path, or name a file.")
    if split == ALL:
        return taken, None

    def doubt(problem: str | None) -> None:
        if problem and asks:
            without, every = (console.quoted(f"{name}#split={own}") for own in (split, ALL))
            raise UserError(
                f"{problem}. To leave it out, write --data {without}; for all files, {every}. Or name them one by one."
            )

    stems = {path: stem_of(path.relative_to(root)) for path in taken}
    for path in [path for path in taken if _SECRET.fullmatch(stems[path].name.lower())]:
        doubt(f"by its name, {path} may hold secrets")
        del stems[path]
    kept = _without_copies(stems, suffixes, doubt)
    _skip(name, set(taken) - set(kept), "that are copies or secrets")
    if not kept:
        raise UserError(f"{name} holds no other data files. Check the path, or name a file.")
    if any(_KINDS.get(suffixes[path]) == "code" for path in kept):  # whose tests/ is no split
        return kept, None
    by_split, problem = _by_split({path: stems[path] for path in kept})
    if len(by_split) < 2:
        return kept, None
    chosen = next((wanted for wanted in PREFERRED[split] if wanted in by_split), None)
    if not chosen:
        raise UserError(f"{name} has no split to train on. Name a file, or write --data {name}#split={ALL}.")
    doubt(problem)
    _skip(name, set(kept) - set(by_split[chosen]), f"that are not of the {chosen} split")
    if chosen == "train" and "validation" in by_split:
        console.note(f"{name} has a validation split, which --eval-data {console.quoted(name)} takes as held-out data")
    return by_split[chosen], chosen
