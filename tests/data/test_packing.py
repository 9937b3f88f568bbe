"""A batch, read back from its roots to its leaves, holds exactly the rows that went in."""

import random

import numpy as np
import pytest
import torch
from forests import KINDS, random_rows, rows_of_kind

from nanotrain.data.datasets.example import Example, Group
from nanotrain.data.packing import FixedShapes, collate, computed_tokens, passes


def singly(rows):
    return [Group([row], 1) for row in rows]


def path_to(batch, token):
    """The tokens that this one sees, by way of the segments' parents."""
    edges, parents, path = batch.segments.boundaries.tolist(), batch.segments.parents, []
    segment, end = np.searchsorted(edges, token, "right") - 1, token + 1
    while segment >= 0:
        path = [*range(edges[segment], end), *path]
        segment = -1 if parents is None else parents[segment].item()
        end = edges[segment + 1]
    assert path == [key for key in range(token + 1) if token < batch.segments.ends[key]]
    assert batch.segments.positions[path].tolist() == list(range(len(path)))
    assert batch.segments.roots[token] == path[0]
    return batch.tokens[path].tolist()


def assert_holds(batch, rows):
    sources, tokens, counts, uses = batch.targets
    sources = torch.arange(len(batch.tokens)) if sources is None else sources
    uses = uses[:, uses[0] < len(rows)]
    assert (sources.diff() >= 0).all() and counts.tolist() == uses[1].bincount(minlength=len(counts)).tolist()
    for number, row in enumerate(rows):
        found = [[*path_to(batch, sources[use].item()), tokens[use].item()] for use in uses[1, uses[0] == number]]
        assert found == [row.tokens[: end + 1].tolist() for end in np.flatnonzero(row.scored)]


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_every_row_is_in_one_pass_and_whole(seed, shares):
    rows, capacity = random_rows(seed), random.Random(seed).randrange(1, 200)
    parts = list(passes(singly(rows), capacity, shares))
    found = [id(group.rows[0]) for part in parts for group in part]
    assert sorted(found) == sorted(map(id, rows)) and (shares or found == list(map(id, rows)))
    for part in parts:
        batch = collate(part, shares)
        assert len(batch.tokens) == computed_tokens(part, shares)
        assert len(batch.tokens) <= capacity or len(part) == 1
        assert_holds(batch, [group.rows[0] for group in part])


@pytest.mark.parametrize("shares", [False, True])
def test_filler_changes_no_row_and_fixed_shapes_are_fixed(shares):
    fixed, shapes = FixedShapes(size=300, max_length=128, uniform=False, max_rows=12), set()
    for rows in [*map(rows_of_kind, KINDS), random_rows(0), []]:
        for part in list(passes(singly(rows), 300, shares)) or [[]]:
            padded, batch = collate(part, shares, multiple=16), fixed(part, shares)
            assert len(padded.tokens) % 16 == len(padded.targets.tokens) % 16 == 0
            for found in (padded, batch):
                assert_holds(found, [group.rows[0] for group in part])
            shapes.add(tuple(x.shape for x in (*batch, *batch.segments, *batch.targets) if torch.is_tensor(x)))
    assert len(shapes) == 1


def row_of(*runs):
    """A run (token, count) repeats one token."""
    tokens = np.concatenate([np.full(count, token) for token, count in (*runs, (0, 1))])
    return Example(tokens, np.arange(len(tokens)) == len(tokens) - 1)


def test_system_message_prompt_and_answer_are_three_levels():
    rows = [row_of((1, 50), (prompt, 20), (answer, 5)) for answer in (7, 8) for prompt in (2, 3)]
    segments = collate(next(passes(singly(rows), 1000, True)), True).segments
    assert segments.boundaries.diff().tolist() == [50, 20, 5, 5, 20, 5, 5]
    assert segments.parents.tolist() == [-1, 0, 1, 1, 0, 4, 4]


def test_a_start_too_short_to_pay_makes_no_branch():
    rows = [row_of((1, 3), (token, 100)) for token in (2, 3)]
    assert collate(singly(rows), True).segments.parents is None


def test_passes_keep_rows_that_share_together_and_compute_a_start_once_in_each():
    rows = [row_of((system, 100), (own, 10)) for own in range(3, 11) for system in (1, 2)]
    assert [computed_tokens(part, True) for part in passes(singly(rows), 300, True)] == [180, 180]
    assert [computed_tokens(part, True) for part in passes(singly(rows), 150, True)] == [150, 130, 150, 130]


def test_a_token_keeps_its_dropout_key_whatever_else_is_in_the_pass():
    rows = rows_of_kind("three levels")
    together = collate(next(passes(singly(rows), 1000, True)), True).token_keys.tolist()
    apart = {key for row in rows for key in collate(singly([row]), True).token_keys.tolist()}
    assert sorted(together) == sorted(apart)
