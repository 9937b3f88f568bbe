import random

import numpy as np
import pytest
import torch
from forests import random_segments
from kernel_checks import FP32, assert_as_good, both_precisions, check_attention, scores_of

from nanotrain import ops
from nanotrain.ops import reference
from nanotrain.ops.arguments import Heads, Scoring
from nanotrain.ops.batch import Paths


@both_precisions
@pytest.mark.parametrize(
    "lengths", [[2] * 30, [64, 64], [1, 17, 65, 2, 130], [301]], ids=["short", "blocks", "ragged", "long"]
)
@pytest.mark.parametrize("heads", [(1, 1, 7), (4, 4, 24), (6, 2, 64), (2, 2, 80), (3, 1, 128)], ids=str)
@pytest.mark.one_in(3)
def test_attention(guards, dtype, heads, lengths):
    check_attention(guards, dtype, Heads(*heads), lengths)


@both_precisions
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.one_in(3)
def test_attention_on_a_random_forest_at_some_tokens_or_all(guards, dtype, seed):
    draw = random.Random(seed)
    lengths, parents = random_segments(draw)
    heads, tokens = Heads(*draw.choice([(1, 1, 7), (4, 4, 24), (6, 2, 64)])), sum(lengths)
    torch.set_num_threads(draw.choice([1, 2, 16]))
    check_attention(guards, dtype, heads, lengths, parents)
    wanted = sorted(draw.choices(range(tokens), k=draw.choice([3, 1 + tokens // 5, 2 * tokens])))
    check_attention(guards, dtype, heads, lengths, parents, torch.tensor(wanted))


@both_precisions
def test_attention_with_sharp_scores(guards, dtype):
    check_attention(guards, dtype, Heads(2, 1, 32), [200, 31], spread=4)
    check_attention(guards, dtype, Heads(2, 1, 32), [3, 200, 31], [-1, 0, 0], spread=4)


@both_precisions
@pytest.mark.parametrize("seed", range(16))
def test_a_window_a_scale_and_a_cap_on_a_random_forest(guards, dtype, seed):
    draw = random.Random(seed)
    lengths, parents = random_segments(draw) if seed % 4 else ([draw.randint(300, 700), 90], ())
    heads, tokens = Heads(*draw.choice([(1, 1, 7), (4, 2, 24)])), sum(lengths)
    scoring = Scoring(draw.choice([None, 0.3]), draw.choice([2, 5, 16, 50, 200]), draw.choice([None, 1.5, 50]))
    torch.set_num_threads(draw.choice([1, 2, 16]))
    wanted = draw.choice([None, torch.tensor(sorted(draw.choices(range(tokens), k=1 + tokens // 5)))])
    check_attention(guards, dtype, heads, lengths, parents, wanted, scoring=scoring)


@both_precisions
def test_heads_of_512_channels(guards, dtype):
    check_attention(guards, dtype, Heads(2, 1, 512), [150, 9])


@pytest.mark.parametrize("scoring", [Scoring(), Scoring(0.2, cap=2.0)], ids=["plain", "capped"])
@pytest.mark.parametrize("heads", [Heads(1, 1, 1), Heads(9, 3, 64), Heads(4, 4, 24), Heads(4, 1, 130)], ids=str)
def test_cached_attention(guards, heads, scoring):
    width, draw = heads.widths[0], np.random.default_rng(0)
    slots = [draw.permutation(200)[:length] for length in (1, 7, 16, 33, 150)]
    cache = torch.full((230, 2 * heads.widths[1]), torch.nan).index_copy_(
        0, torch.arange(200), 3 * torch.randn(200, 2 * heads.widths[1])
    )
    queries = guards.copy(torch.randn(len(slots), width + 5))[:, :width]

    def exact(query, path):
        keys, values = (
            cache[path]
            .double()
            .view(len(path), 2, heads.kv, heads.size)
            .repeat_interleave(heads.query // heads.kv, 2)
            .unbind(1)
        )
        weights = scores_of(torch.einsum("hd,thd->ht", query.double().view(-1, heads.size), keys), heads, scoring)
        weights = weights.softmax(1)
        return torch.einsum("ht,thd->hd", weights, values).flatten()

    ours = ops.cached_attention(queries, guards.copy(cache), Paths.of(slots), heads, scoring)
    plain, wanted = (
        reference.cached_attention(queries, cache, Paths.of(slots), heads, scoring),
        torch.stack(list(map(exact, queries, slots))),
    )
    assert_as_good(ours, plain, wanted, FP32)
    torch.testing.assert_close(plain.double(), wanted, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="a kernel needs"):
        ops.cached_attention(queries, cache[:100], Paths.of(slots), heads)
