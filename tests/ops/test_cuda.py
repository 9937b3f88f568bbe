"""The ops that GPUs run in place of the reference ones, on the CPU."""

import random

import pytest
import torch
import torch.nn.functional as F
from forests import random_segments

from nanotrain.ops import cuda, reference
from nanotrain.ops.arguments import AdamWState, AdamWStep, Heads, Scoring
from nanotrain.ops.batch import Segments

HEADS = Heads(4, 2, 16)
any_scoring = pytest.mark.parametrize("scoring", [Scoring(), Scoring(0.4, 3), Scoring(None, 3, 1.5)], ids=str)


def assert_is_the_reference(attention, segments, scoring):
    qkv = torch.randn(len(segments.ends), sum(HEADS.widths), requires_grad=True)
    found, expected = (function(qkv, segments, HEADS, None, scoring) for function in (attention, reference.attention))
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(out, qkv, upstream) for out in (found, expected)))


@pytest.mark.parametrize("shape", [([5, 1, 9],), ([6, 6],), ([4, 4, 1, 3, 4, 2], [-1, 0, 1, 1, 0, -1])], ids=str)
@any_scoring
def test_attention_without_host_reads_is_the_reference(shape, scoring):
    assert_is_the_reference(cuda.attention.attention, Segments.of_lengths(*shape), scoring)


def varlen_on_the_cpu(q, k, v, query_edges, key_edges, most_queries, most_keys, window_size, scale):
    """What FlashAttention documents: the causal mask is aligned to the last query and the last key."""
    assert window_size[1] == 0 and query_edges.dtype == key_edges.dtype == torch.int32
    counts, outputs = key_edges.diff().tolist(), []
    for parts in zip(q.split(query_edges.diff().tolist()), k.split(counts), v.split(counts), strict=True):
        queries, keys = len(parts[0]), len(parts[1])
        assert queries <= most_queries and keys <= most_keys
        visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        visible = visible.triu(keys - queries - window_size[0]) if window_size[0] >= 0 else visible
        by_head = (x.transpose(0, 1) for x in parts)
        outputs.append(F.scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("seed", range(6))
@any_scoring
def test_attention_over_gathered_keys_is_the_reference(monkeypatch, seed, scoring):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_on_the_cpu)
    monkeypatch.setattr(cuda.attention, "has_varlen", lambda qkv, heads: True)
    assert_is_the_reference(
        cuda.attention.attention, Segments.of_lengths(*random_segments(random.Random(seed))), scoring
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@any_scoring
def test_flex_attention_is_the_reference(scoring):
    """torch has no backward pass for it on a CPU."""
    segments = Segments.of_lengths([150, 40, 1, 130, 7, 60], [-1, 0, 1, 1, 0, -1])
    qkv = torch.randn(len(segments.ends), sum(HEADS.widths))
    torch.testing.assert_close(
        cuda.attention.flex(qkv, segments, HEADS, scoring), reference.attention(qkv, segments, HEADS, None, scoring)
    )


def test_fused_adamw_is_the_reference_and_skips_a_step():
    fused = [torch.randn(50), torch.zeros(50), torch.zeros(50)]
    plain = [tensor.clone() for tensor in fused]
    for number, applies in ((1, True), (1, False), (2, True)):
        grad = torch.randn(50) if applies else torch.full((50,), torch.nan)
        step = AdamWStep(0.1, 0.9, 0.95, 1e-8, 0.1, *map(torch.tensor, (0.3, number, applies)))
        reference.adamw([plain[0]], [AdamWState(grad, *plain[1:])], step)
        cuda.adamw.adamw([fused[0]], [AdamWState(grad, *fused[1:])], step)
    torch.testing.assert_close(fused, plain)


@pytest.mark.parametrize("seed", range(6))
def test_flex_blocks_cover_what_is_visible_and_whole_ones_nothing_else(seed):
    draw = random.Random(seed)
    lengths, parents = random_segments(draw)
    segments = Segments.of_lengths([length * draw.choice([1, 9, 40]) for length in lengths], parents)
    ends, index = segments.ends, torch.arange(len(segments.ends))
    visible = F.pad((index <= index[:, None]) & (index[:, None] < ends), (0, -len(ends) % 128) * 2)
    by_block = visible.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    whole = by_block.all(3).all(1)
    partial = by_block.any(3).any(1) & ~whole
    lists = [x[0, 0] for x in cuda.attention._visible_blocks(segments, None)]
    for counts, columns, blocks in zip(lists[::2], lists[1::2], (partial, whole, partial.T, whole.T), strict=True):
        for count, listed, row in zip(counts, columns, blocks, strict=True):
            assert listed[:count].tolist() == row.nonzero()[:, 0].tolist()


@pytest.mark.parametrize("seed", range(4))
def test_flex_blocks_under_a_window_miss_nothing(seed):
    lengths, parents = random_segments(random.Random(seed))
    segments, window = Segments.of_lengths([9 * length for length in lengths[:9]], parents[:9]), 150 * (1 + seed)
    index, positions = torch.arange(len(segments.ends)), segments.positions
    visible = (index <= index[:, None]) & (index[:, None] < segments.ends) & (positions[:, None] - positions < window)
    by_block = F.pad(visible, (0, -len(index) % 128) * 2).unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    counts, columns, whole_counts, whole_columns, *_ = (
        x[0, 0] for x in cuda.attention._visible_blocks(segments, window)
    )
    for row, blocks in enumerate(by_block):
        partial, whole = columns[row, : counts[row]].tolist(), whole_columns[row, : whole_counts[row]].tolist()
        assert set(blocks.any(2).any(0).nonzero()[:, 0].tolist()) <= {*partial, *whole} and blocks[:, whole].all()


@pytest.mark.parametrize("pairs", [8, 3, 0])
@pytest.mark.parametrize("shifts", [False, True])
def test_rope_in_one_formula_is_the_reference(pairs, shifts):
    segments = Segments.of_lengths([4, 4, 1, 3, 2], [-1, 0, 1, 0, -1])
    qkv, angles = (
        torch.randn(14, sum(HEADS.widths), requires_grad=True),
        segments.positions[:, None] * torch.rand(pairs),
    )
    inputs = qkv, angles.cos(), angles.sin(), segments.roots if shifts else None, HEADS, torch.float32
    found, expected = cuda.attention.Rope.apply(*inputs), reference.rope(*inputs)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, qkv, expected.detach()) for out in (found, expected)))
