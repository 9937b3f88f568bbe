"""The specification of the ops through which a token sees earlier ones without attention, as reference.py is of the
others. Without a forest, the host never reads a tensor, so GPUs run them as they are."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.ops.arguments import DeltaHeads
from nanotrain.ops.batch import Lines, Segments
from nanotrain.ops.reference import widened

_CHUNK = 64
_FORGETS_ALL = -1e4  # as the logarithm of a decay


def convolve(x: Tensor, taps: Tensor, bias: Tensor | None, previous: Tensor, gated: bool) -> Tensor:
    """silu(conv(x)) or, if `gated`, C * conv(B * u), where a row of x holds B, C and u.

    Row i of `taps` weighs each channel of the token i steps back along `previous`, which is -1 at a row's start.
    """
    before, after, inputs = widened(x).chunk(3, dim=1) if gated else (1, 1, widened(x))
    inputs = before * inputs
    total, earlier = inputs * taps[0] + (0 if bias is None else bias), previous
    for tap in taps[1:]:
        index = earlier.clamp(min=0)
        total = total + torch.where(earlier[:, None] >= 0, inputs.index_select(0, index), 0) * tap
        earlier = previous[index]  # the first token has no predecessor, so -1 stays -1
    return (after * total if gated else F.silu(total)).to(x.dtype)


def _by_head(qkv: Tensor, log_decays: Tensor, rates: Tensor, heads: DeltaHeads) -> list[Tensor]:
    """q, k, v, log_decays and rates, each (value heads, tokens, size or 1)."""
    q, k, v = widened(qkv).split(heads.widths, dim=1)
    q, k = (x.unflatten(1, (heads.key, -1)).repeat_interleave(heads.value // heads.key, dim=1) for x in (q, k))
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    parts = q * heads.key_size**-0.5, k, v.unflatten(1, (heads.value, -1)), log_decays[..., None], rates[..., None]
    return [x.transpose(0, 1) for x in parts]


def _in_chunks(inputs: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, by the formulas of kernels/ops/delta_rule.h. Leading dimensions are a batch."""
    tokens = inputs[0].shape[-2]
    size = min(_CHUNK, tokens)
    q, k, v, log_decays, rates = (F.pad(x, (0, 0, 0, -tokens % size)).unflatten(-2, (-1, size)) for x in inputs)
    kept = log_decays.cumsum(-2).exp()
    decays = log_decays.expand(*log_decays.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()  # (..., to, from)
    overlaps = (rates * decays * (k @ k.mT)).tril(-1)
    sides = rates * torch.cat([v, kept * k], dim=-1)
    solved = torch.linalg.solve_triangular(overlaps, sides, upper=False, unitriangular=True)
    from_values, from_state = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
    writers, starts, corrections = (decays[..., -1, :, None] * k).mT, [], []
    chunks = (x.unbind(-3) for x in (from_values, from_state, writers, kept[..., -1:, :]))
    for chunk_values, chunk_keys, chunk_writers, chunk_kept in zip(*chunks, strict=True):
        starts.append(state)
        corrections.append(chunk_values - chunk_keys @ state)
        state = chunk_kept * state + chunk_writers @ corrections[-1]
    out = (kept * q) @ torch.stack(starts, -3) + (decays * (q @ k.mT)) @ torch.stack(corrections, -3)
    return out.flatten(-3, -2)[..., :tokens, :], state


def delta_rule(qkv: Tensor, log_decays: Tensor, rates: Tensor, segments: Segments, heads: DeltaHeads) -> Tensor:
    """Each value head has a state S (key size, value size), which starts at zero or is the parent segment's. A token
    with the unit vectors q and k decays it, adds k (rate * (v - S'k))', and gives S'q / sqrt(key size).

    `log_decays` and `rates` are (tokens, value heads).
    """
    inputs = _by_head(qkv, torch.where(segments.positions[:, None] > 0, log_decays, _FORGETS_ALL), rates, heads)
    zero = inputs[0].new_zeros(heads.state_shape)
    if segments.parents is None:
        out, _ = _in_chunks(inputs, zero)
    else:
        lengths, outs, states = segments.boundaries.diff().tolist(), [], list[Tensor]()
        for parent, *own in zip(segments.parents.tolist(), *(x.split(lengths, dim=1) for x in inputs), strict=True):
            out, state = _in_chunks(own, states[parent] if parent >= 0 else zero)
            outs.append(out)
            states.append(state)
        out = torch.cat(outs, dim=1)
    return out.transpose(0, 1).flatten(1).to(qkv.dtype)


def cached_delta_rule(
    qkv: Tensor, log_decays: Tensor, rates: Tensor, lines: Lines, heads: DeltaHeads, states: Tensor
) -> Tensor:
    """Each line starts from one row of `states`, and leaves its last state in one."""
    inputs, outs, line, token = _by_head(qkv, log_decays, rates, heads), [], 0, 0
    for length, alike in itertools.groupby(lines.boundaries.diff().tolist()):  # lines of one length are a batch
        count = len(list(alike))
        batch = [x.narrow(1, token, count * length).unflatten(1, (count, length)).transpose(0, 1) for x in inputs]
        reads, writes = lines.reads.narrow(0, line, count), lines.writes.narrow(0, line, count)
        out, last_states = _in_chunks(batch, states[reads])
        states[writes] = last_states
        outs.append(out.transpose(1, 2).flatten(2).flatten(0, 1))
        line, token = line + count, token + count * length
    return torch.cat(outs).to(qkv.dtype)
