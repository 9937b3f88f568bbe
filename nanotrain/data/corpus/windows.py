"""Cuts token files into windows for pretraining, and holds some out."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from nanotrain.common import UserError
from nanotrain.data.corpus.corpus import Tokenized
from nanotrain.data.datasets.example import Example, Examples, Group
from nanotrain.data.datasets.loader import Loader

USUAL_FRACTION, USUAL_MOST_TOKENS = 0.01, 1 << 16
_GOLDEN_RATIO = 0.618034  # its multiples spread evenly


def _windows(parts: Sequence[Tokenized], length: int, vocab_size: int) -> Examples:
    """The parts as one run of tokens. A window's last target is the next window's first input."""
    files, sizes = [], []
    for part in parts:
        left = part.count
        for file in part.files:
            files.append(file)
            sizes.append(min(left, file.count))
            left -= sizes[-1]
    starts = [0, *itertools.accumulate(sizes)]
    name = parts[0].source.name + (f" and {len(parts) - 1} more" if len(parts) > 1 else "")
    count, everything = (starts[-1] - 1) // length, np.ones(length + 1, bool)
    if count < 1:
        raise UserError(
            f"{name} has {starts[-1]:,} tokens, which is shorter than one window of {length:,} and its last target. "
            "Add text, or lower --seq-len."
        )

    def at(index: int) -> Group:
        first, end, runs = index * length, (index + 1) * length + 1, []
        while first < end:
            number = bisect.bisect_right(starts, first) - 1
            runs.append(files[number].read(first - starts[number], min(end, starts[number + 1]) - first, vocab_size))
            first += len(runs[-1])
        return Group.of(Example(np.concatenate(runs), everything))

    return Examples(name, count, count * length, at)


def _split(windows: Examples, held: int) -> tuple[Examples, Examples]:
    """Holds out the last window of each of `held` equal stretches."""
    kept, length = windows.count - held, windows.tokens // windows.count

    def held_out(index: int) -> Group:
        return windows.at(-(-(index + 1) * windows.count // held) - 1)

    def trained(index: int) -> Group:
        count = windows.count  # of the first n windows, n * held // count are held out
        return windows.at(bisect.bisect_right(range(count + 1), index, key=lambda n: n - n * held // count) - 1)

    return Examples(windows.name, kept, kept * length, trained), Examples(windows.name, held, held * length, held_out)


class _ShiftingLoader(Loader):
    """Each epoch cuts the windows that are trained on at other places, so that tokens come in new contexts."""

    def _example(self, part: Examples, index: int, epoch: int) -> Group:
        first = part.at(index).rows[0]
        if not (shift := int(epoch * _GOLDEN_RATIO % 1 * first.length)):
            return Group.of(first)
        rest = part.at((index + 1) % part.count).rows[0].tokens[1 : shift + 1]
        return Group.of(first._replace(tokens=np.concatenate([first.tokens[shift:], rest])))


def window_loader(
    parts: Sequence[Tokenized],
    eval_parts: Sequence[Tokenized],
    length: int,
    vocab_size: int,
    eval_fraction: float | None,
    seed: int,
    shifts: bool = True,
) -> Loader:
    kind = _ShiftingLoader if shifts else Loader
    weights = [part.source.weight for part in parts if part.source.weight]
    pools = [_windows(group, length, vocab_size) for group in ([[part] for part in parts] if weights else [parts])]
    if eval_parts:
        shortest = max(1, min(length, sum(part.count for part in eval_parts) - 1))
        return kind(pools, weights or [1], [_windows(eval_parts, shortest, vocab_size)], seed)
    fraction = eval_fraction
    if fraction is None:
        fraction = min(USUAL_FRACTION, USUAL_MOST_TOKENS / sum(pool.tokens for pool in pools))
    splits = [_split(pool, min(pool.count - 1, max(fraction > 0, round(pool.count * fraction)))) for pool in pools]
    return kind([kept for kept, _ in splits], weights or [1], [held for _, held in splits if held.count], seed)
