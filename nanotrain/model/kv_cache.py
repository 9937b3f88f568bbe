"""Attention over earlier keys and values, for generating one sequence."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.ops.shapes import Heads


class KVCache:
    """Holds fp32, so keys keep their offset and need none of the shift that 16-bit attention does."""

    def __init__(self, heads: Heads, capacity: int) -> None:
        self.heads, self.capacity = heads, capacity
        self.length = 0  # tokens that every layer has seen; the caller advances it after a forward pass
        self._layers: dict[str, Tensor] = {}

    def attend(self, layer: str, qkv: Tensor) -> Tensor:
        heads, count = self.heads, qkv.shape[0]
        end = self.length + count
        if layer not in self._layers:
            self._layers[layer] = qkv.new_empty(1, 2 * heads.kv, self.capacity, heads.size)
        queries, new = (
            qkv.view(1, count, -1, heads.size).transpose(1, 2).split_with_sizes([heads.query, 2 * heads.kv], 1)
        )
        self._layers[layer].narrow(2, self.length, count).copy_(new)
        keys, values = self._layers[layer].narrow(2, 0, end).chunk(2, dim=1)
        if count == 1:  # the queries of a group see the same keys, as the tokens of one head would
            return F.scaled_dot_product_attention(queries.view(1, heads.kv, -1, heads.size), keys, values).reshape(
                1, -1
            )
        visible = torch.ones(count, end, dtype=torch.bool, device=qkv.device).tril(self.length)
        out = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        return out[0].transpose(0, 1).flatten(1)
