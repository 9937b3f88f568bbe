"""Every op in plain torch: the specification of the kernels, their fallback, and the path for GPUs.

Activations are (tokens, width) with no batch dimension. An op's matmul operands take the dtype of its input;
everything else is computed in fp32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nanotrain.ops import quantized
from nanotrain.ops.shapes import Activation, AdamWStep, Heads, LowRank, Noise, Rows, head_chunk_rows


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def again(function: Callable[..., Any], *arguments: Any) -> Any:
    """Keeps only the arguments for the backward pass, which runs the function once more."""
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def _scramble(x: Tensor) -> Tensor:
    """The 32-bit mixer of kernels/dropout.h, in int64."""
    x = (x ^ x >> 16) * 0x7FEB352D & 0xFFFFFFFF
    x = (x ^ x >> 15) * (0x846CA68B - 2**32) & 0xFFFFFFFF
    return x ^ x >> 16


def dropout(x: Tensor, rate: float, noise: Noise) -> Tensor:
    tokens = torch.arange(len(x), device=x.device) + noise.first_token
    row_keys = _scramble(_scramble(tokens) ^ noise.seed)
    draws = _scramble(row_keys[:, None] + torch.arange(x.shape[1], device=x.device) & 0xFFFFFFFF)
    return torch.where(draws >= int(rate * 2**32), x / (1 - rate), 0)


def embed(weight: Tensor, tokens: Tensor) -> Tensor:
    return F.embedding(tokens, weight).float()


def linear(
    x: Tensor,
    weight: Tensor | quantized.Quantized,
    bias: Tensor | None,
    adapters: Sequence[LowRank],
    dtype: torch.dtype,
) -> Tensor:
    """x @ weight.T + bias + the adapters' outputs, as `dtype`."""
    y = F.linear(x, weight.to(x.dtype)) if isinstance(weight, Tensor) else quantized.product(x, weight)
    return finish_linear(y, x, bias, adapters, dtype)


def finish_linear(y: Tensor, x: Tensor, bias: Tensor | None, adapters: Sequence[LowRank], dtype: torch.dtype) -> Tensor:
    """All of `linear` but its large product, which is `y`."""
    if adapters:
        y = y.to(dtype, copy=True)
    for a, b, first, scale, rate, noise in adapters:
        low = F.linear(dropout(x, rate, noise) if rate and noise else x, a.to(x.dtype))
        y[:, first : first + len(b)] += F.linear(low * scale, b.to(x.dtype))
    return (y if bias is None else y + bias).to(dtype)


def add(stream: Tensor, branch: Tensor) -> Tensor:
    return stream + branch


def add_norm(
    stream: Tensor,
    branch: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The residual stream plus a branch, and its RMSNorm (LayerNorm if `centered`) as `dtype`."""
    if branch is not None:
        stream = stream + branch
    if centered:
        return stream, F.layer_norm(stream, weight.shape, weight, bias, eps).to(dtype)
    normed = F.rms_norm(stream, weight.shape, weight, eps)
    return stream, (normed if bias is None else normed + bias).to(dtype)


def rope(qkv: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, heads: Heads, dtype: torch.dtype) -> Tensor:
    """Turns channels i and i + pairs of each query and key head; cos and sin are (tokens, pairs).

    Given `positions`, each key then loses its document's first key. Softmax does not change, and the large offset
    that some models' keys share is gone before they are rounded to `dtype`.
    """
    pairs = cos.shape[1]
    turned, values = _wide(qkv).unflatten(1, (-1, heads.size)).split([heads.query + heads.kv, heads.kv], dim=1)
    low, high, rest = turned.split([pairs, pairs, heads.size - 2 * pairs], dim=2)
    cos, sin = cos[:, None], sin[:, None]
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=2)
    queries, keys = turned.split([heads.query, heads.kv], dim=1)
    if positions is not None:
        keys = keys - keys.detach()[torch.arange(len(qkv), device=qkv.device) - positions]
    return torch.cat([queries, keys, values], dim=1).flatten(1).to(dtype)


def attention(qkv: Tensor, boundaries: Tensor, heads: Heads) -> Tensor:
    """Causal attention inside each document. `boundaries` (documents + 1) is int32 and stays on the CPU."""

    def attend(documents: Tensor) -> Tensor:  # (documents, length, width)
        q, k, v = documents.unflatten(2, (-1, heads.size)).transpose(1, 2).split(heads.counts, dim=1)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=heads.kv != heads.query)
        return out.transpose(1, 2).flatten(2).flatten(0, 1)

    lengths = boundaries.diff().tolist()
    if len(set(lengths)) == 1:
        return attend(qkv.unflatten(0, (len(lengths), -1)))
    return torch.cat([attend(document[None]) for document in qkv.split(lengths)])


def activate(x: Tensor, kind: Activation) -> Tensor:
    """For "swiglu", a row of x holds the gate, then the up projection."""
    if kind == "swiglu":
        gate, up = x.chunk(2, dim=1)
        return F.silu(gate) * up
    return F.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")


def head_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, trained: Rows | None, targets: Tensor) -> Tensor:
    """The summed cross-entropy of hidden @ weight.T + bias, holding one chunk of logits at a time.

    Before it is rounded to 16 bits the weight loses its mean row, which softmax does not see. A target of
    Batch's NO_TARGET counts for nothing.
    """
    if trained:
        weight = _wide(weight).index_copy(0, *trained)
    if hidden.element_size() == 2:
        weight = _wide(weight) - _wide(weight.detach()).mean(dim=0)
    weight = weight.to(hidden.dtype)

    def chunk_loss(rows: Tensor, row_targets: Tensor) -> Tensor:
        return F.cross_entropy(linear(rows, weight, bias, (), _wide(rows[:0]).dtype), row_targets, reduction="sum")

    rows = head_chunk_rows(len(hidden), len(weight), hidden.is_cpu)
    if rows >= len(hidden):
        return chunk_loss(hidden, targets)
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.stack([again(chunk_loss, *chunk) for chunk in chunks]).sum()


def global_norm(tensors: Sequence[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(tensors), 2, torch.float32)))


def _rounded_at_random(x: Tensor, draws: Tensor) -> Tensor:
    """To one of the two nearest bf16 values, so that the mean is x and small updates are not lost."""
    return (x.view(torch.int32) + (draws & 0xFFFF).int() & -0x10000).view(torch.float32).bfloat16()


def adamw(weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamWStep, key: Tensor | int = 0) -> None:
    """Updates weight, mean and square in place. In bf16, `key` (32 bits) and the step decide their rounding."""
    grad, number = grad.float() * step.grad_scale, step.number.float()
    new_mean = mean.float().lerp(grad, 1 - step.beta1)
    new_square = square.float() * step.beta2 + grad * grad * (1 - step.beta2)
    deviation = (new_square / (1 - step.beta2**number)).sqrt() + step.eps
    change = new_mean / deviation * (step.lr / (1 - step.beta1**number))
    new = [weight.float() * (1 - step.lr * step.weight_decay) - change, new_mean, new_square]
    if weight.dtype == torch.bfloat16:
        index = torch.arange(weight.numel(), device=weight.device).view(weight.shape)
        draws = _scramble(index + _scramble(_scramble(step.number) ^ key) & 0xFFFFFFFF)
        new = list(map(_rounded_at_random, new, (draws, draws >> 16, _scramble(draws))))
    for old, value in zip((weight, mean, square), new, strict=True):
        old.copy_(torch.where(step.applies, value, old))
