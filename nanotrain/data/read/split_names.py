"""Which split a file, a folder or a cell is named after. The words are those of `datasets`, and a few like them."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from nanotrain.common import UserError, console
from nanotrain.data.read.row import Row

ALL = "all"
SPLITS = {
    **dict.fromkeys(["train", "training", "trainval", "trn"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "evals", "evaluation"], "validation"),
    **dict.fromkeys(["test", "tests", "testing", "tst", "devtest", "holdout", "heldout"], "test"),
}
# Where the split that a command wants is missing, the next stands in.
PREFERRED = {"train": ("train",), "validation": ("validation", "test"), "test": ("test", "validation"), ALL: ()}

_FILLERS = ("data", "dataset", "set", "split", "of", "part", "cases", "examples", "samples", "questions", "prompts")
_GLUED = re.compile(r"test|valid(ation)?|eval|val|dev")
_PLAIN = ("test", "tst", "val", "valid", "validation", "holdout", "heldout")
_COLUMN = re.compile(r".*split(_name|_type)?|set|subset|partition|fold|usage")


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


class Files(NamedTuple):
    by_split: dict[str, list[Path]]
    doubt: str | None  # why the names may mean something else


def of_files(stems: dict[Path, Path]) -> Files:
    """`stems` has each file's path within the folder, without its endings."""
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
    return Files({str(split): sorted(paths) for split, paths in by_split.items() if paths}, doubt)


def _splits_in(row: Row, passed: set[str]) -> dict[str, str]:
    """By column. One that is not called split or the like counts until it holds another word: then it is `passed`."""
    found = {}
    for column in row.fields.keys() - passed:
        value = row.fields[column]
        name = name_of(value[:40]) if isinstance(value, str) else Name(None)
        if isinstance(value, dict) and "split" in value:
            found[column] = name_of(str(value["split"])[:40]).split or "train"
        elif _COLUMN.fullmatch(column):
            found[column] = name.split or "train"
        elif name.split and not name.words:
            found[column] = name.split
        elif value:
            passed.add(column)
    return found


def rows_of_split(rows: Iterable[Row], split: str, source: str) -> Iterator[Row]:
    passed, is_found = set[str](), False
    for row in rows:
        splits = _splits_in(row, passed).values()
        if splits and split == next((held_out for held_out in splits if held_out != "train"), "train"):
            is_found = True
            yield row
    if not is_found:
        raise UserError(f"no file or row of {source} is of the {split} split. Change #split, or leave it out.")


def rows_of_one_split(rows: Iterable[Row], wanted: str, source: str, ignored: Collection[str]) -> Iterator[Row]:
    """Stops where a column divides the rows into splits."""
    passed, first = set(ignored), dict[str, str]()
    for row in rows:
        for column, split in _splits_in(row, passed).items():
            if first.setdefault(column, split) != split:
                own = next((name for name in PREFERRED[wanted] if name in (first[column], split)), wanted)
                part, whole = (console.quoted(f"{source}#split={name}") for name in (own, ALL))
                raise UserError(
                    f"{row.where}: the column {column:.60} divides the rows into {first[column]} and {split}. For the "
                    f"{own} rows alone, write --data {part}; for every row, {whole}."
                )
        yield row
