"""Rows that share their starts, and forests of segments, drawn from a seed."""

import numpy as np
import torch

from nanotrain.data.datasets.example import Example

VOCABULARY = 301


def random_segments(draw):
    """Lengths and parents, in depth-first order."""
    longest, lengths, parents, path = draw.choice([2, 20, 70, 210]), [], [], []
    for index in range(draw.randint(3, min(60, 1500 // longest))):
        path = path[: draw.choice([len(path), 1, draw.randint(0, len(path))])]
        parents.append(path[-1] if path else -1)
        lengths.append(draw.choice([1, draw.randint(1, longest), draw.randint(1, longest)]))
        path.append(index)
    return lengths, parents


def visible_in(lengths, parents=()):
    """(queries, keys), straight from the definition."""
    is_on_path = torch.eye(len(lengths), dtype=torch.bool)
    for child, parent in enumerate(parents):
        if parent >= 0:
            is_on_path[child] |= is_on_path[parent]
    segment = torch.repeat_interleave(torch.tensor(lengths))
    return is_on_path[segment][:, segment].tril()


def _row(tokens, first_scored):
    return Example(np.array(tokens), np.arange(len(tokens)) >= max(1, first_scored))


def rows_of_kind(kind, seed=0):
    draw = np.random.default_rng(seed)

    def fresh(count):
        return draw.integers(VOCABULARY, size=count).tolist()

    start = fresh(37)
    if kind == "nothing shared":
        return [_row([first, *fresh(n)], n // 2) for first, n in enumerate((69, 1, 18))]
    if kind == "identical":
        return [_row(start, 20), _row(start, 20), _row(start, 30)]
    if kind == "one begins another":
        return [_row(start[:n], 4) for n in (37, 11, 12, 29)]
    if kind == "a branch among the scored":
        return [_row(start[:n] + fresh(own), 9) for n, own in ((30, 7), (30, 1), (30, 12), (19, 5))]
    if kind == "one token each":
        return [_row([*start[:n], *fresh(2)], 1) for n in range(9)]
    assert kind == "three levels"
    prompts = [start + fresh(n) for n in (3, 17, 41)]
    return [_row(prompt + fresh(n), len(prompt)) for prompt in prompts for n in (2, 5, 13)]


KINDS = [
    "nothing shared",
    "identical",
    "one begins another",
    "a branch among the scored",
    "one token each",
    "three levels",
]


def random_rows(seed, count=12):
    """Each takes the start of an earlier one, from none of it to all, and scores any of its tokens."""
    draw, rows = np.random.default_rng(seed), []
    while len(rows) < count:
        start = rows[draw.integers(len(rows))].tokens if rows else np.empty(0, np.int64)
        start = start[: draw.choice([0, len(start), *draw.integers(len(start) + 1, size=3)])][:90]
        tokens = np.concatenate([start, draw.integers(VOCABULARY, size=draw.choice([0, 1, 2, 7, 33]))])
        scored = draw.random(len(tokens)) < draw.choice([0.2, 1])
        if scored[1:].any():
            rows.append(Example(tokens, scored & (np.arange(len(tokens)) > 0)))
    return rows
