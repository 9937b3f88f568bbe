"""Small descriptions that ops take beside their tensors."""

import hashlib
import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from nanotrain.ops.quantized import Int8

Activation = Literal["swiglu", "gelu", "gelu_tanh", "geglu"]
GATED_ACTIVATIONS = ("swiglu", "geglu")
MOST_TAPS = 16  # of a convolution


class Heads(NamedTuple):
    """How a row of qkv divides: `query` heads, then `kv` key heads, then `kv` value heads, each of `size`."""

    query: int
    kv: int
    size: int

    @property
    def counts(self) -> list[int]:
        return [self.query, self.kv, self.kv]

    @property
    def widths(self) -> list[int]:
        return [count * self.size for count in self.counts]


class Scoring(NamedTuple):
    """How attention gets from the products of queries and keys to its scores."""

    scale: float | None = None  # None is 1 / sqrt(head size)
    window: int | None = None  # the tokens that each sees, itself included
    cap: float | None = None  # scores become cap * tanh(scores / cap)

    def scale_for(self, heads: Heads) -> float:
        return self.scale or 1 / math.sqrt(heads.size)


PLAIN_SCORING = Scoring()


class DeltaHeads(NamedTuple):
    """How a row of the delta rule's qkv divides: `key` query heads, as many key heads, then `value` value heads."""

    key: int
    value: int
    key_size: int
    value_size: int

    @property
    def widths(self) -> list[int]:
        return [self.key * self.key_size, self.key * self.key_size, self.value * self.value_size]

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.value, self.key_size, self.value_size


class AdamWState(NamedTuple):
    grad: Tensor
    mean: Tensor
    square: Tensor


class AdamWStep(NamedTuple):
    """The tensors are scalars on the weights' device, where the step is judged."""

    lr: Any  # a float, or a scalar tensor
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    grad_scale: Tensor  # multiplies the gradient first: clipping and loss scaling
    number: Tensor  # int64, from 1
    applies: Tensor  # bool; where it is false, nothing changes


class MuonStep(NamedTuple):
    """As AdamWStep."""

    lr: Any
    weight_decay: float
    grad_scale: Tensor
    momentum: Tensor
    applies: Tensor
    dtype: torch.dtype  # of the products


def head_chunk_rows(tokens: int, vocabulary: int, on_cpu: bool = True) -> int:
    """Tokens whose logits exist at once: 32 MB of them, or 1 GB on a GPU, but enough to repay reading the head."""
    most = max(256, (8 << 20 if on_cpu else 256 << 20) // vocabulary)
    chunks = max(1, math.ceil(tokens / most))
    return max(1, math.ceil(tokens / chunks))


def head_tile(tokens: int, vocabulary: int, threads: int) -> tuple[int, int]:
    """The tokens, and the rows of a frozen head, whose logits exist at once on a CPU."""
    return max(1, math.ceil(tokens / math.ceil(max(1, tokens) / 2048))), min(vocabulary, 2304 * max(2, threads), 9216)


def derived_key(key: int, name: str) -> int:
    return int.from_bytes(hashlib.blake2s(f"{key}/{name}".encode(), digest_size=4).digest())


class DropoutSeed(NamedTuple):
    """Names dropout masks. An element's fate depends on the key, its token's key and its column, so masks are never
    stored."""

    key: Any  # an int of 32 bits; under torch.compile, which would trace again for each int, a tensor
    token_keys: Tensor  # (tokens,) int64

    def for_site(self, site: str) -> "DropoutSeed":
        return DropoutSeed(derived_key(self.key, site), self.token_keys)


class LoraFactors(NamedTuple):
    """Adds scale * dropout(x) @ a.T @ b.T to a linear layer's outputs from `first` on."""

    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    first: int
    scale: float
    dropout: float
    seed: DropoutSeed | None  # None switches dropout off


class TrainedRows(NamedTuple):
    """Trained rows that stand in for those of a frozen embedding or head."""

    ids: Tensor  # (n,) int64
    values: Tensor  # (n, hidden)


class Head(NamedTuple):
    """Gives the logits soft_cap(hidden @ weight.T + bias, cap)."""

    weight: Tensor  # (vocabulary, hidden)
    bias: Tensor | None = None
    trained: TrainedRows | None = None
    cap: float | None = None
    int8: Int8 | None = None  # a frozen weight once more, which a back end may take for all rows but a target's
