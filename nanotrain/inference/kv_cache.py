"""Attention over earlier keys and values, for generating one sequence."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.ops import Heads


class KVCache:
    """Holds fp32, so keys keep their offset and need none of the shift that 16-bit attention does."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0  # tokens that every layer has seen; the caller advances it after a forward pass
        self.states: dict[str, Tensor] = {}

    def attend(self, layer: str, qkv: Tensor, heads: Heads) -> Tensor:
        count, end = len(qkv), self.length + len(qkv)
        if layer not in self.states:
            self.states[layer] = qkv.new_empty(1, 2 * heads.kv, self.capacity, heads.size)
        by_head = qkv.view(1, count, -1, heads.size).transpose(1, 2)
        queries, new = by_head.split_with_sizes([heads.query, 2 * heads.kv], 1)
        self.states[layer].narrow(2, self.length, count).copy_(new)
        keys, values = self.states[layer].narrow(2, 0, end).chunk(2, dim=1)
        if count == 1:  # the queries of a group see the same keys, as the tokens of one head would
            grouped = queries.view(1, heads.kv, -1, heads.size)
            return F.scaled_dot_product_attention(grouped, keys, values).reshape(1, -1)
        visible = torch.ones(count, end, dtype=torch.bool, device=qkv.device).tril(self.length)
        out = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        return out[0].transpose(0, 1).flatten(1)
