"""Divides fine-tuning rows into training and held-out ones."""

from collections.abc import Sequence

import numpy as np

from nanotrain.common import UserError, files
from nanotrain.data.datasets.example import Example, Examples
from nanotrain.data.datasets.loader import Loader
from nanotrain.data.datasets.row_table import Rows
from nanotrain.data.read.row import Tally

_USUAL_FRACTION, _USUAL_LEAST_ROWS, _USUAL_MOST_ROWS = 0.05, 5, 200

DUPLICATES = "row(s) repeat an earlier one"
OVERLAP = "held-out row(s) are also in the training data, so they are not scored"
NONE_HELD_OUT = "held-out row(s), which is all, are also in the training data, so their loss is a training loss"


def _examples(tables: Sequence[Rows], chosen: np.ndarray) -> Examples:
    """`chosen` has a flag for each row of the tables, one table after another."""
    starts, indices = np.cumsum([0, *map(len, tables)]), np.flatnonzero(chosen)
    tokens = int((np.concatenate([table.lengths for table in tables])[indices] - 1).sum())

    def at(index: int) -> Example:
        number = np.searchsorted(starts, indices[index], "right") - 1
        return tables[number].at(indices[index] - starts[number])

    name = tables[0].source.name + (f" and {len(tables) - 1} more" if len(tables) > 1 else "")
    return Examples(name, len(indices), tokens, at)


def every_row(tables: Sequence[Rows]) -> Examples:
    return _examples(tables, np.ones(sum(map(len, tables)), bool))


def _is_held_out(tables: Sequence[Rows], fraction: float | None, seed: int) -> np.ndarray:
    """By content, so that all copies of a row fall on one side, and the same side under any template."""
    keys = np.concatenate([table.keys for table in tables]).astype(np.uint64)
    ranks = keys * np.uint64(int(files.fingerprint(seed)[:16], 16) | 1)  # an odd factor permutes the 64-bit numbers
    distinct = np.unique(ranks)
    if fraction is None:
        count = min(int(len(distinct) * _USUAL_FRACTION), _USUAL_MOST_ROWS)
        if count < _USUAL_LEAST_ROWS:  # so few would choose the best checkpoint by chance
            count = 0
    else:
        count = min(len(distinct) - 1, max(int(fraction > 0), round(len(distinct) * fraction)))
    return ranks < distinct[count]


def row_loader(
    tables: Sequence[Rows],
    eval_tables: Sequence[Rows],
    eval_fraction: float | None,
    seed: int,
    tally: Tally,
    scores_overlap: bool = False,
) -> Loader:
    weights = [table.source.weight for table in tables if table.source.weight]
    groups = [[table] for table in tables] if weights else [list(tables)]
    hashes = [np.concatenate([table.hashes for table in group]) for group in groups]
    everything = np.concatenate(hashes)
    tally[DUPLICATES] += len(everything) - len(np.unique(everything))
    if eval_tables:
        is_trained = np.isin(np.concatenate([table.hashes for table in eval_tables]), everything)
        is_trained &= not scores_overlap
        tally[NONE_HELD_OUT if is_trained.all() else OVERLAP] += int(is_trained.sum())
        held_out = _examples(eval_tables, ~is_trained | is_trained.all())
        return Loader([every_row(group) for group in groups], weights or [1], [held_out], seed)
    held = everything[np.concatenate([_is_held_out(group, eval_fraction, seed) for group in groups])]
    parts = [_examples(group, ~np.isin(own, held)) for group, own in zip(groups, hashes, strict=True)]
    if empty := next((part for part in parts if not part.count), None):
        raise UserError(f"every row of {empty.name} is held out. Lower --eval-fraction.")
    held_out = _examples(tables, np.isin(everything, held))
    return Loader(parts, weights or [1], [held_out] if held_out.count else [], seed)
