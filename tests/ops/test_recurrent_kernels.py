import random

import numpy as np
import pytest
import torch
from forests import random_segments, visible_in
from kernel_checks import FP32, assert_as_good, both_precisions, check

from nanotrain import ops
from nanotrain.ops import recurrent
from nanotrain.ops.arguments import DeltaHeads
from nanotrain.ops.batch import Lines, Segments


def predecessors(lengths, parents):
    """The last token that each sees before itself, or -1."""
    earlier = visible_in(lengths, parents).tril(-1)
    return (earlier * torch.arange(1, sum(lengths) + 1)).amax(1) - 1


def small_forest(draw):
    lengths, parents = random_segments(draw)
    return [min(length, 70) for length in lengths[:7]], parents[:7]


@both_precisions
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("seed,width,count", [(0, 5, 2), (1, 64, 3), (2, 150, 4), (3, 600, 4)])
def test_convolve(guards, dtype, gated, seed, width, count):
    lengths, parents = small_forest(random.Random(seed))
    previous, visible = Segments.of_lengths(lengths, parents).previous(), visible_in(lengths, parents)
    assert torch.equal(previous, predecessors(lengths, parents))
    steps_back = torch.where(visible, visible.flip(1).cumsum(1).flip(1) - 1, -1)
    torch.set_num_threads([1, 2, 16][seed % 3])

    def formula(x, taps, bias):
        before, after, inputs = x.chunk(3, dim=1) if gated else (1, None, x)
        total = bias + sum((steps_back == back).double() @ (before * inputs) * taps[back] for back in range(count))
        return after * total if gated else total * total.sigmoid()

    def call(m, x, taps, bias):
        return m.convolve(x, taps, bias, guards.copy(previous), gated)

    x = torch.randn(sum(lengths), 3 * width if gated else width).to(dtype)
    check(guards, dtype, call, formula, x, torch.randn(count, width), torch.randn(width), specification=recurrent)


def token_by_token(qkv, log_decays, rates, previous, heads, first_states=None):
    """The outputs, and each token's state."""
    q, k, v = qkv.split(heads.widths, dim=1)
    q, k = (x.unflatten(1, (heads.key, -1)).repeat_interleave(heads.value // heads.key, dim=1) for x in (q, k))
    q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    states, outputs = [], []
    rows = zip(previous.tolist(), q, k, v.unflatten(1, (heads.value, -1)), log_decays.exp(), rates, strict=True)
    for token, (before, query, key, value, decay, rate) in enumerate(rows):
        state = states[before] if before >= 0 else (first_states or {}).get(token, qkv.new_zeros(heads.state_shape))
        state = state * decay[:, None, None]
        correction = rate[:, None] * (value - torch.einsum("hk,hkv->hv", key, state))
        states.append(state + key[:, :, None] * correction[:, None])
        outputs.append(torch.einsum("hk,hkv->hv", query, states[-1]).flatten() / heads.key_size**0.5)
    return torch.stack(outputs), states


def delta_inputs(tokens, heads, dtype=FP32):
    """From heads that forget at once to heads that hardly do."""
    speeds = torch.logspace(-3, 1.5, heads.value)
    qkv = (torch.randn(tokens, sum(heads.widths)) + 0.5).to(dtype)
    return qkv, -torch.rand(tokens, heads.value) * speeds, torch.rand(tokens, heads.value)


@both_precisions
@pytest.mark.parametrize(
    "seed,heads", [(0, (1, 1, 3, 5)), (1, (2, 2, 32, 16)), (2, (1, 3, 24, 37)), (3, (1, 2, 128, 130))]
)
@pytest.mark.parametrize("branches", [False, True])
def test_delta_rule(guards, dtype, seed, heads, branches):
    lengths, parents = small_forest(random.Random(seed)) if branches else ([70, 1, 32, 2], ())
    heads, segments, previous = (
        DeltaHeads(*heads),
        Segments.of_lengths(lengths, parents),
        predecessors(lengths, parents),
    )
    torch.set_num_threads([1, 2, 16][seed % 3])
    check(
        guards,
        dtype,
        lambda m, *inputs: m.delta_rule(*inputs, segments, heads),
        lambda *inputs: token_by_token(*inputs, previous, heads)[0],
        *delta_inputs(sum(lengths), heads, dtype),
        specification=recurrent,
    )


def test_cached_delta_rule_goes_on_from_stored_states(guards):
    heads, lengths, reads, writes = DeltaHeads(2, 4, 24, 20), [1, 1, 1, 75, 3], [1, 0, 2, 2, 0], [1, 3, 4, 5, 6]
    inputs, stored = delta_inputs(sum(lengths), heads), torch.randn(8, *heads.state_shape)
    lines, firsts = Lines.of(lengths, reads, writes), np.cumsum([0, *lengths])
    first_states = {first: stored[row].double() for first, row in zip(firsts, reads, strict=False)}
    exact, states = token_by_token(*(x.double() for x in inputs), predecessors(lengths, ()), heads, first_states)
    expected = stored.double().index_copy(0, lines.writes, torch.stack([states[end - 1] for end in firsts[1:]]))
    ours, plain = guards.copy(stored), stored.clone()
    outputs = (
        ops.cached_delta_rule(*inputs, lines, heads, ours),
        recurrent.cached_delta_rule(*inputs, lines, heads, plain),
    )
    assert_as_good(*outputs, exact, FP32)
    assert_as_good(ours, plain, expected, FP32)
    torch.testing.assert_close([outputs[1].double(), plain.double()], [exact, expected], atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="a kernel needs"):
        ops.cached_delta_rule(*inputs, lines, heads, ours[:6])
