"""Which split a file, a folder or a cell is named after. The words are those of `datasets`, and a few like them."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from nanotrain.common import UserError, console
from nanotrain.data.readers.row import Row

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
_COLUMN = re.compile(r"(.*_)?(split|set|subset|dataset|partition|fold|usage|stage|phase)(_name|_type)?")


class Name(NamedTuple):
    split: str | None
    words: tuple[str, ...]  # that say something else
    is_last: bool = False  # whether the split's word ends the name


def name_of(text: str) -> Name:
    """myTestSet-00001-8c7c51af is of the test split, and has the word my."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[0-9a-f]{8,}", " ", text).lower()
    spaced = re.sub(r"(?<![a-z])(train|training|test|val|valid|dev|eval)(data|set)", r"\1 \2", spaced)
    found = re.findall(r"[^\W\d_]+", re.sub(r"h[eo]ld[_ -]out", "heldout", spaced))
    words = [word for word in found if word not in _FILLERS]
    split = next((SPLITS[word] for word in reversed(words) if word in SPLITS), None)
    return Name(split, tuple(word for word in words if word not in SPLITS), bool(words) and words[-1] in SPLITS)


def _name_of_file(path: Path, stems: Collection[str]) -> Name:
    """train/test_001 is of the training split, train/test of the test split, and so is mytest beside mytrain."""
    own = name_of(path.name)
    for folder in path.parents if path.name.lower() not in SPLITS else ():
        if (name := name_of(folder.name)).split and not (name.words or re.search("(?i)train.*test", folder.name)):
            return Name(name.split, (folder.name,))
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
    partners = {(), *(names[path].words for path in others)}  # of test and of tickets_test beside tickets
    unsure = [p for p in held_out if names[p].words not in partners and not (names[p].is_last and len(others) == 1)]
    doubt = None
    if held_out and train and others:
        doubt = f"{others[0]} lies beside {train[0].name} and {held_out[0].name}, and may hold the rows of both"
    elif others and unsure:
        doubt = f"{unsure[0]} may be held-out data, or only have such a word in its name"
    by_split["train"] = train if held_out and train else [path for path in names if path not in held_out]
    return Files({str(split): paths for split, paths in by_split.items() if paths}, doubt)


def _split_in(row: Row) -> tuple[str, str] | None:
    """The column that names the row's split, and that split."""
    for column, value in row.fields.items():
        if isinstance(value, str) and len(value) < 30 and _COLUMN.fullmatch(column):
            name = name_of(value)
            if name.split and not name.words:
                return column, name.split
    return None


def rows_of_split(rows: Iterable[Row], split: str, source: str) -> Iterator[Row]:
    is_found = False
    for row in rows:
        if (found := _split_in(row)) and found[1] == split:
            is_found = True
            yield row
    if not is_found:
        raise UserError(f"no file or row of {source} is of the {split} split. Change #split, or leave it out.")


def rows_of_one_split(rows: Iterable[Row], wanted: str, source: str) -> Iterator[Row]:
    """Stops where a column divides the rows into splits."""
    seen: dict[str, None] = {}
    for row in rows:
        if found := _split_in(row):
            seen[found[1]] = None
            if len(seen) > 1:
                own = next((split for split in PREFERRED[wanted] if split in seen), wanted)
                part, whole = (console.quoted(f"{source}#split={name}") for name in (own, ALL))
                raise UserError(
                    f"{row.where}: the column {found[0]:.60} divides the rows into {' and '.join(seen)}. For the "
                    f"{own} rows alone, write --data {part}; for every row, {whole}."
                )
        yield row
