"""Small descriptions that ops take beside their tensors."""

from typing import Literal, NamedTuple

Activation = Literal["swiglu", "gelu", "gelu_tanh"]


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


class AdamWStep(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    grad_scale: float  # multiplies the gradient first: clipping and loss scaling
    number: int  # from 1


def head_chunk_rows(tokens: int, vocabulary: int) -> int:
    """Tokens whose logits exist at once: about 32 MB of them, but enough to repay reading the head's weight."""
    most = max(256, (8 << 20) // vocabulary)
    chunks = max(1, -(-tokens // most))
    return max(1, -(-tokens // chunks))
