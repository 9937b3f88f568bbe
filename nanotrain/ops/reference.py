"""Every op in plain torch: the specification of the kernels, and their fallback.

Activations are (tokens, width) with no batch dimension. An op's matmul operands take the dtype of its input;
everything else is computed in fp32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor

from nanotrain.ops import arguments, quantized
from nanotrain.ops.arguments import PLAIN_SCORING, AdamWState, AdamWStep, DropoutSeed, Head, Heads, LoraFactors, Scoring
from nanotrain.ops.batch import Paths, Segments
from nanotrain.ops.quantized import Weight

FP8_VALUES, FP8_GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2  # gradients need the range
_GATHERED_VALUES = 1 << 26  # of a cache, at once
_PIECE = 1 << 23  # of a weight, so that its copies in fp32 stay small


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def checkpoint(function: Callable[..., Any], *inputs: Any) -> Any:
    """Keeps only the inputs for the backward pass, which runs the function once more."""
    return torch.utils.checkpoint.checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def _scramble(x: Tensor) -> Tensor:
    """The 32-bit mixer of kernels/ops/dropout.h, in int64."""
    x = (x ^ x >> 16) * 0x7FEB352D & 0xFFFFFFFF
    x = (x ^ x >> 15) * (0x846CA68B - 2**32) & 0xFFFFFFFF
    return x ^ x >> 16


def is_kept(width: int, rate: float, seed: DropoutSeed) -> Tensor:
    """(tokens, width): dropout's mask."""
    row_keys = _scramble(_scramble(seed.token_keys) ^ seed.key)
    draws = _scramble(row_keys[:, None] + torch.arange(width, device=row_keys.device) & 0xFFFFFFFF)
    return draws >= int(rate * 2**32)


def dropout(x: Tensor, rate: float, seed: DropoutSeed) -> Tensor:
    return torch.where(is_kept(x.shape[1], rate, seed), x / (1 - rate), 0)


def embed(weight: Tensor, tokens: Tensor) -> Tensor:
    return F.embedding(tokens, weight).float()


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None, adapters: Sequence[LoraFactors], dtype: torch.dtype
) -> Tensor:
    """x @ weight.T + bias + the adapters' outputs, as `dtype`."""
    return finish_linear(quantized.product(x, weight), x, bias, adapters, dtype)


def finish_linear(
    y: Tensor, x: Tensor, bias: Tensor | None, adapters: Sequence[LoraFactors], dtype: torch.dtype
) -> Tensor:
    """All of `linear` but its large product, which is `y`."""
    if adapters:
        y = y.to(dtype, copy=True)
    for a, b, first, scale, rate, seed in adapters:
        low = F.linear(dropout(x, rate, seed) if rate and seed else x, a.to(x.dtype))
        y[:, first : first + len(b)] += F.linear(low * scale, b.to(x.dtype))
    return (y if bias is None else y + bias).to(dtype)


def fp8_unit(largest: Tensor, dtype: torch.dtype) -> Tensor:
    return largest.float().clamp(min=1e-12) / torch.finfo(dtype).max


def cast_both_ways(x: Tensor, unit: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    limit = torch.finfo(dtype).max
    narrow = (x.float() / unit).clamp(-limit, limit).to(dtype)
    return narrow.contiguous(), narrow.T.contiguous()


def to_fp8(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """x scaled to fill the range of `dtype`, its transpose, and the unit by which they must be multiplied."""
    unit = fp8_unit(x.abs().amax(), dtype)
    return *cast_both_ways(x, unit, dtype), unit


def weight_to_fp8(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same with a power of two as the unit, which seldom changes, so that a back end can guess it."""
    largest = weight.abs().amax().float().clamp(min=1e-12)
    unit = (largest.view(torch.int32) & 0x7F800000).view(torch.float32) / 128
    return *cast_both_ways(weight, unit, FP8_VALUES), unit


def add_norm(
    stream: Tensor,
    branches: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The residual stream plus up to two branches, and its RMSNorm (LayerNorm if `centered`) as `dtype`."""
    for branch in branches:
        stream = stream + branch
    if centered:
        return stream, F.layer_norm(stream, weight.shape, weight, bias, eps).to(dtype)
    normed = F.rms_norm(stream, weight.shape, weight, eps)
    return stream, (normed if bias is None else normed + bias).to(dtype)


def group_norm(x: Tensor, weight: Tensor, size: int, eps: float, gate: Tensor | None, dtype: torch.dtype) -> Tensor:
    """RMSNorm of each `size` columns apart, times `weight` and silu(gate). Columns past the weight's are kept."""
    groups, rest = widened(x).split([len(weight), x.shape[1] - len(weight)], dim=1)
    normed = F.rms_norm(groups.unflatten(1, (-1, size)), [size], eps=eps).flatten(1) * weight
    normed = normed if gate is None else normed * F.silu(widened(gate))
    return (torch.cat([normed, rest], dim=1) if rest.shape[1] else normed).to(dtype)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return (x / cap).tanh() * cap if cap else x


def rope(qkv: Tensor, cos: Tensor, sin: Tensor, roots: Tensor | None, heads: Heads, dtype: torch.dtype) -> Tensor:
    """Turns channels i and i + pairs of each query and key head; cos and sin are (tokens, pairs).

    Given `roots`, each key then loses its tree's first key. Softmax does not change, and the large offset
    that some models' keys share is gone before they are rounded to `dtype`.
    """
    pairs = cos.shape[1]
    turned, values = widened(qkv).unflatten(1, (-1, heads.size)).split([heads.query + heads.kv, heads.kv], dim=1)
    low, high, rest = turned.split([pairs, pairs, heads.size - 2 * pairs], dim=2)
    cos, sin = cos[:, None], sin[:, None]
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)
    queries, keys = turned.split([heads.query, heads.kv], dim=1)
    if roots is not None:
        keys = keys - keys.detach()[roots]
    return torch.cat([queries, keys, values], dim=1).flatten(1).to(dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scoring: Scoring) -> Tensor:
    """Each is (rows, heads, tokens, size). Without `visible`, which must hold any window, it is causal."""
    if not scoring.cap:
        options: Any = {"is_causal": visible is None, "scale": scoring.scale, "enable_gqa": q.shape[1] != k.shape[1]}
        return F.scaled_dot_product_attention(q, k, v, visible, **options)
    if visible is None:
        visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = soft_cap(widened(q @ k.mT) * (scoring.scale or q.shape[3] ** -0.5), scoring.cap)
    return torch.where(visible, scores, -torch.inf).softmax(3).to(v.dtype) @ v


def attention(
    qkv: Tensor, segments: Segments, heads: Heads, wanted: Tensor | None = None, scoring: Scoring = PLAIN_SCORING
) -> Tensor:
    """Each segment attends to its ancestors, and causally to itself. Returns the rows of the `wanted` tokens, whose
    indices never fall, or of all."""

    def of_rows(rows: Tensor, count: int) -> Tensor:  # (rows, length, width), of which the last `count` are queries
        q, k, v = rows.to(qkv.dtype).unflatten(2, (-1, heads.size)).transpose(1, 2).split(heads.counts, dim=1)
        if not q.is_cpu:  # most of a GPU's kernels take no grouped queries, and torch would then keep every score
            k, v = (x.repeat_interleave(heads.query // heads.kv, dim=1) for x in (k, v))
        length, visible = rows.shape[1], None
        earlier, window = length - count, scoring.window or length
        if earlier or window < length:
            visible = q.new_ones(count, length, dtype=torch.bool).tril(earlier).triu(earlier - window + 1)
        return attend(q[:, :, earlier:], k, v, visible, scoring).transpose(1, 2).flatten(2).flatten(0, 1)

    if segments.uniform:
        out = of_rows(qkv.unflatten(0, (-1, segments.max_length)), segments.max_length)
    else:
        parts = widened(qkv).split(segments.boundaries.diff().tolist())  # so that a shared key's gradients add in fp32
        parents = [-1] * len(parts) if segments.parents is None else segments.parents.tolist()
        paths: list[Tensor] = []
        for part, parent in zip(parts, parents, strict=True):
            paths.append(part if parent < 0 else torch.cat([paths[parent], part]))
        out = torch.cat([of_rows(path[None], len(part)) for part, path in zip(parts, paths, strict=True) if len(part)])
    return out if wanted is None else out.index_select(0, wanted)


def cached_attention(
    queries: Tensor, cache: Tensor, paths: Paths, heads: Heads, scoring: Scoring = PLAIN_SCORING
) -> Tensor:
    """Each token attends to all rows of `cache` on its path, so a window is the paths' affair. A row holds the key
    heads, then the value heads."""
    steps = paths.boundaries[:-1, None] + torch.arange(paths.max_length, device=cache.device)
    ends = paths.boundaries[1:, None]
    slots, visible = paths.slots[torch.minimum(steps, ends - 1)], steps < ends  # (tokens, max_length)
    grouped = queries.unflatten(1, (heads.kv, -1, heads.size))  # a group sees the same keys, as one head's tokens do
    tokens, outs = max(1, _GATHERED_VALUES // (paths.max_length * cache.shape[1])), []
    for q, own, mask in zip(grouped.split(tokens), slots.split(tokens), visible.split(tokens), strict=True):
        k, v = cache[own].unflatten(2, (-1, heads.size)).transpose(1, 2).chunk(2, dim=1)
        outs.append(attend(q, k, v, mask[:, None, None], scoring).flatten(1))
    return torch.cat(outs)


def put_rows(table: Tensor, slots: Tensor, rows: Tensor, max_slot: int) -> None:
    """The host knows `max_slot` without reading the device."""
    table.index_copy_(0, slots, rows)


def activate(x: Tensor, kind: arguments.Activation) -> Tensor:
    """For a gated kind, a row of x holds the gate, then the up projection."""
    if kind in arguments.GATED_ACTIVATIONS:
        gate, up = x.chunk(2, dim=1)
        return (F.silu(gate) if kind == "swiglu" else F.gelu(gate, approximate="tanh")) * up
    return F.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")


def mean_row(weight: Tensor) -> Tensor:
    """Of about a thousand, which serves a back end as well as that of all."""
    return weight.detach()[:: max(1, len(weight) // 1024)].mean(0, dtype=torch.float32)


def head_log_probs(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    """(tokens,): each target's log-probability, holding a chunk of logits at a time.

    Before it is rounded to 16 bits the weight loses its mean row, which softmax does not see, but a cap would.
    """
    weight, bias, trained, cap, _ = head
    if trained:
        weight = widened(weight).index_copy(0, *trained)
    if hidden.element_size() == 2 and not cap:
        mean = weight.detach().mean(dim=0, dtype=torch.promote_types(weight.dtype, torch.float32))
        weight = torch.cat([(rows - mean).to(hidden.dtype) for rows in weight.split(_PIECE // weight.shape[1])])
    weight = weight.to(hidden.dtype)

    def of_chunk(rows: Tensor, row_targets: Tensor) -> Tensor:
        logits = linear(rows, weight, bias, (), torch.promote_types(rows.dtype, torch.float32))
        return -F.cross_entropy(soft_cap(logits, cap), row_targets, reduction="none")

    rows = arguments.head_chunk_rows(len(hidden), len(weight), hidden.is_cpu)
    if rows >= len(hidden):
        return of_chunk(hidden, targets)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk) for chunk in chunks])


def head_loss(hidden: Tensor, head: Head, targets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of each cross-entropy times its count, and the log-probabilities without gradients. With the counts
    known, a back end can find gradients as it goes."""
    log_probs = head_log_probs(hidden, head, targets)
    return -(log_probs * counts).sum(), log_probs.detach()


def global_norm(tensors: Sequence[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(tensors), 2, torch.float32)))


def _rounded_at_random(x: Tensor, draws: Tensor) -> Tensor:
    """To one of the two nearest bf16 values, so that the mean is x and small updates are not lost."""
    return (x.view(torch.int32) + (draws & 0xFFFF).int() & -0x10000).view(torch.float32).bfloat16()


def _adamw_update(weight: Tensor, state: AdamWState, step: AdamWStep) -> tuple[Tensor, Tensor, Tensor]:
    """The new weight, mean and square, in fp32."""
    grad, number = state.grad.float() * step.grad_scale, step.number.float()
    mean = state.mean.float().lerp(grad, 1 - step.beta1)
    square = state.square.float() * step.beta2 + grad * grad * (1 - step.beta2)
    deviation = (square / (1 - step.beta2**number)).sqrt() + step.eps
    change = mean / deviation * (step.lr / (1 - step.beta1**number))
    return weight.float() * (1 - step.lr * step.weight_decay) - change, mean, square


def adamw(weights: Sequence[Tensor], states: Sequence[AdamWState], step: AdamWStep) -> None:
    """Updates fp32 weights and moments in place."""
    for weight, state in zip(weights, states, strict=True):
        for own, grad, mean, square in zip(*(x.view(-1).split(_PIECE) for x in (weight, *state)), strict=True):
            updated = _adamw_update(own, AdamWState(grad, mean, square), step)
            for old, new in zip((own, mean, square), updated, strict=True):
                old.copy_(torch.where(step.applies, new, old))


def adamw_bf16(weight: Tensor, state: AdamWState, step: AdamWStep, key: int) -> None:
    """Updates a bf16 weight and its moments in place. `key` (32 bits) and the step decide their rounding."""
    index = torch.arange(weight.numel(), device=weight.device).view(weight.shape)
    draws = _scramble(index + _scramble(_scramble(step.number) ^ key) & 0xFFFFFFFF)
    rounded = map(_rounded_at_random, _adamw_update(weight, state, step), (draws, draws >> 16, _scramble(draws)))
    for old, new in zip((weight, state.mean, state.square), rounded, strict=True):
        old.copy_(torch.where(step.applies, new, old))


def adamw_bf16_and_cast(weight: Tensor, state: AdamWState, step: AdamWStep, key: int, cast: Sequence[Tensor]) -> None:
    """Also renews `cast`, which `weight_to_fp8` gave."""
    adamw_bf16(weight, state, step, key)
    for old, new in zip(cast, weight_to_fp8(weight), strict=True):
        old.copy_(new)
