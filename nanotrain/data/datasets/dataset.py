"""A source's examples as tokens, and their division into training and held-out ones."""

import hashlib
import itertools
import json
from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from nanotrain.common import UserError, files
from nanotrain.common.files import short_hash
from nanotrain.data.chat import cutting
from nanotrain.data.chat.cutting import Tokens
from nanotrain.data.datasets.example import Example, Examples, Group
from nanotrain.data.datasets.loader import Loader
from nanotrain.data.datasets.responses import Responses
from nanotrain.data.read.row import Row, Tally

_USUAL_FRACTION, _USUAL_MOST_ROWS = 0.05, 200
LEAST_HELD_OUT = 25  # fewer rows tell too little to be worth their loss to training

DUPLICATES = "row(s) repeat an earlier one"
OVERLAP = "held-out row(s) are also in the training data, so they are not scored"
NONE_HELD_OUT = "held-out row(s), which is all, are also in the training data, so their loss is a training loss"


class Dataset:
    """Five bytes a token and 32 a row. Every example has the same number of rows."""

    ARRAYS = ("tokens", "scored", "starts", "hashes", "keys", "prompt_keys")

    def __init__(self, name: str, weight: float | None = None) -> None:
        self.name, self.weight = name, weight
        self.tokens, self.scored, self.starts = array("I"), array("B"), array("q", [0])
        self.hashes = array("Q")  # of the examples
        self.keys = array("Q")  # by which they are held out, and which no template changes. Old rows have none
        self.prompt_keys = array("Q")  # of the conversations
        self.details: list[Any] = []  # of the examples, if they have any

        # What reading the source found:
        self.read = self.dropped = 0
        self.forms: Counter[str] = Counter()  # rows by the columns that were used
        self.used: set[str] = set()  # columns that went into a row beside those
        self.unused: set[str] = set()  # columns that held something
        self.templated = False  # whether any row was more than text
        self.text_bytes = 0  # of the scored tokens of text rows
        self.longest = 0  # of the rows before any cut, but for those in windows
        self.longest_response = 0  # the most scored tokens in a row
        self.cut: list[int] = []  # the lengths that the rows which were too long had
        self.endless = 0  # responses that lost their end token, or had no room at all
        self.responses = Responses()

    def __len__(self) -> int:
        return len(self.hashes)

    def count_read(self, row: Row, names: Collection[str], used: Collection[str]) -> set[str]:
        """`names` are the columns that it was recognised by, and `used` further ones. Returns the rest."""
        unused = row.fields.keys() - {*names, *used}
        self.read += 1
        self.forms["/".join(names)] += 1
        self.used.update(used)
        self.unused.update(name for name in unused if name and row.fields[name])
        return unused

    def remember(self, earlier: "Dataset") -> None:
        """Takes over what was found in other rows, where they come a batch at a time."""
        self.used |= earlier.used
        self.templated |= earlier.templated
        self.longest = max(self.longest, earlier.longest)
        self.longest_response = max(self.longest_response, earlier.longest_response)
        self.responses = Responses.joined([self.responses, earlier.responses])

    def drop(self, reason: str, tally: Tally) -> None:
        self.dropped += 1
        tally[reason] += 1

    def add(self, rows: Sequence[Tokens], key: bytes, details: Any = None, hashed: Any = None) -> None:
        """Of the `details`, the example's hash covers all, or else the part that is `hashed`."""
        first = len(self.tokens)
        for tokens, scored in rows:
            self.tokens.extend(tokens)
            self.scored.frombytes(bytes(scored))
            self.starts.append(len(self.tokens))
            self.longest_response = max(self.longest_response, scored.count(True))
        self.hashes.append(short_hash(self.tokens[first:].tobytes() + self.scored[first:].tobytes()))
        self.keys.append(short_hash(key))
        if details is not None:
            self.hashes[-1] ^= short_hash(json.dumps(hashed or details, default=str).encode())
            self.details.append(details)

    @property
    def _rows_each(self) -> int:
        return (len(self.starts) - 1) // len(self)

    def at(self, index: int) -> Group:
        tokens, scored = np.frombuffer(self.tokens, np.uint32), np.frombuffer(self.scored, bool)
        edges = self.starts[index * self._rows_each : (index + 1) * self._rows_each + 1]
        rows = (Example(tokens[start:end], scored[start:end]) for start, end in itertools.pairwise(edges))
        return Group.of(*rows, details=self.details[index] if self.details else None)

    @property
    def row_lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def lengths(self) -> np.ndarray:
        """The tokens that the model reads of each example."""
        return (self.row_lengths - 1).reshape(len(self), -1).sum(1)


def content_of(datasets: Sequence[Dataset]) -> str:
    return files.fingerprint([(hashlib.sha256(dataset.hashes).hexdigest(), dataset.weight) for dataset in datasets])


def cuts_of(datasets: Sequence[Dataset]) -> cutting.Cuts:
    lengths = [length for dataset in datasets for length in dataset.cut]
    return cutting.Cuts(lengths, sum(d.read for d in datasets), sum(d.endless for d in datasets))


def prompt_keys_of(datasets: Sequence[Dataset]) -> np.ndarray:
    return np.unique(np.concatenate([np.frombuffer(dataset.prompt_keys, np.uint64) for dataset in datasets]))


def examples_of(datasets: Sequence[Dataset], chosen: np.ndarray | None = None) -> Examples:
    """`chosen` has a flag for each example, one data set after another. Without it, all are taken."""
    starts = np.cumsum([0, *map(len, datasets)])
    indices = np.arange(starts[-1]) if chosen is None else np.flatnonzero(chosen)
    tokens = int(np.concatenate([dataset.lengths for dataset in datasets])[indices].sum())

    def at(index: int) -> Group:
        number = np.searchsorted(starts, indices[index], "right") - 1
        return datasets[number].at(indices[index] - starts[number])

    name = datasets[0].name + (f" and {len(datasets) - 1} more" if len(datasets) > 1 else "")
    return Examples(name, len(indices), tokens, at)


def _is_held_out(datasets: Sequence[Dataset], fraction: float | None, seed: int, least: int) -> np.ndarray:
    """By content, so that all copies of a row fall on one side, and the same side under any template."""
    keys = np.concatenate([dataset.keys for dataset in datasets]).astype(np.uint64)
    ranks = keys * np.uint64(int(files.fingerprint(seed)[:16], 16) | 1)  # an odd factor permutes the 64-bit numbers
    distinct = np.unique(ranks)
    if fraction is None:
        count = min(int(len(distinct) * _USUAL_FRACTION), _USUAL_MOST_ROWS)
        count *= count >= least
    else:
        count = min(len(distinct) - 1, max(int(fraction > 0), round(len(distinct) * fraction)))
    return np.pad(ranks < distinct[count], (0, sum(map(len, datasets)) - len(keys)))


def row_loader(
    datasets: Sequence[Dataset],
    eval_datasets: Sequence[Dataset],
    eval_fraction: float | None,
    seed: int,
    tally: Tally,
    scores_overlap: bool = False,
    least_held_out: int = LEAST_HELD_OUT,
) -> Loader:
    weights = [dataset.weight for dataset in datasets if dataset.weight]
    pools = [[dataset] for dataset in datasets] if weights else [list(datasets)]
    hashes = [np.concatenate([dataset.hashes for dataset in pool]) for pool in pools]
    everything = np.concatenate(hashes)
    tally[DUPLICATES] += len(everything) - len(np.unique(everything))
    if eval_datasets:
        is_trained = np.isin(np.concatenate([dataset.hashes for dataset in eval_datasets]), everything)
        is_trained &= not scores_overlap
        tally[NONE_HELD_OUT if is_trained.all() else OVERLAP] += int(is_trained.sum())
        held_out = examples_of(eval_datasets, ~is_trained | is_trained.all())
        return Loader([examples_of(pool) for pool in pools], weights or [1], [held_out], seed)
    held = everything[np.concatenate([_is_held_out(pool, eval_fraction, seed, least_held_out) for pool in pools])]
    parts = [examples_of(pool, ~np.isin(own, held)) for pool, own in zip(pools, hashes, strict=True)]
    if empty := next((part for part in parts if not part.count), None):
        raise UserError(f"every row of {empty.name} is held out. Lower --eval-fraction.")
    held_out = examples_of(datasets, np.isin(everything, held))
    return Loader(parts, weights or [1], [held_out] if held_out.count else [], seed)
