"""On a CPU, runs a decoder's blocks as one list of kernel calls, with no Python between them, and with the same bits.

The list is recorded from the blocks' own code. Where that is more than kernel calls, they run as they are written.
"""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from nanotrain import ops
from nanotrain.model.decoder import Decoder
from nanotrain.model.layers import Branches
from nanotrain.model.mixers import Context
from nanotrain.ops.cpu import library, linear, products
from nanotrain.ops.cpu.recording import Arenas, Recording
from nanotrain.ops.cpu.trace import SiteSeed, Untraceable


def _could_replay(model: Decoder) -> bool:
    is_plain = all(block.mixer.is_replayable and block.kv_source is None for block in model.blocks)
    return is_plain and not model.layer_embeddings


class Replay:
    """For a model whose modules, and whose frozen weights, no longer change."""

    def __init__(self) -> None:
        self._arenas = Arenas()
        self._is_possible: bool | None = None
        self._recordings: dict[Any, Recording | None] = {}
        self._gradients: dict[Tensor, Tensor] = {}

    def __call__(self, model: Decoder, stream: Tensor, context: Context) -> tuple[int, Tensor, Branches]:
        """How many of the first blocks it has run, and what they gave. `context.prepared` has that of each kind."""
        count, is_training = len(model.blocks) - (context.wanted is not None), torch.is_grad_enabled()
        if not (count and ops.run_on_kernels(stream)) or (is_training and not linear.adds_in_place()):
            return 0, stream, ()
        self._is_possible = _could_replay(model) if self._is_possible is None else self._is_possible
        if not self._is_possible or not (cached := context.cache.tensors() if context.cache else ((), ())):
            return 0, stream, ()
        segments, seed = context.segments, context.seed
        own = stream, segments.ends, segments.positions, segments.roots, seed.token_keys if seed else None
        nested = own, cached[0], *context.prepared.values()
        leaves = [x for part in nested for x in part]
        inputs, is_few = [x.contiguous() for x in leaves if x is not None], len(stream) <= products.FEW_ROWS
        kinds = tuple(None if x is None else x.requires_grad for x in leaves)
        key = count, kinds, len(cached[1]), is_training, is_few, context.dtype, model.recompute, library.selected()

        def blocks(examples: Sequence[Tensor]) -> Sequence[Tensor]:
            rest = iter(examples)
            (x, ends, positions, roots, keys), in_cache, *prepared = pytree.tree_map_only(
                Tensor, lambda _: next(rest), nested
            )
            traced = context._replace(
                segments=segments._replace(ends=ends, positions=positions, roots=roots),
                prepared=dict(zip(context.prepared, prepared, strict=True)),
                seed=seed and SiteSeed(None, keys),
                cache=context.cache and context.cache.with_tensors(in_cache),
            )
            x, branches = model.run_blocks(range(count), x, (), traced)
            return x, *branches

        if key not in self._recordings:
            self._recordings[key] = None
            trained = [p for block in model.blocks[:count] for p in block.parameters() if p.requires_grad]
            gradients: dict[Tensor, Tensor] = {p: self._gradient(p) for p in trained if is_training}
            with contextlib.suppress(Untraceable):
                if not is_training or (trained and all(p.dtype == torch.float32 for p in trained)):
                    tokens = products.FEW_ROWS // 2 if is_few else products.FEW_ROWS + 1
                    self._recordings[key] = Recording(blocks, inputs, cached[1], trained, gradients, tokens)
            if gradients and not self._recordings[key]:
                self._gradients.clear()
        if not (recording := self._recordings[key]):
            return 0, stream, ()
        stream, *branches = recording(self._arenas, inputs, cached[1], seed and seed.key)
        return count, stream, tuple(branches)

    def _gradient(self, weight: Tensor) -> Tensor:
        if weight not in self._gradients:
            self._gradients[weight] = torch.empty_like(weight)
        return self._gradients[weight]


_latest = weakref.WeakKeyDictionary[Decoder, tuple[list[tuple[int, int]], Replay]]()


def kept_for(model: Decoder) -> Replay:
    """The same one again, while the model has the same weights. Recording takes as long as a few tokens."""
    weights = [(x.data_ptr(), x._version) for x in (*model.parameters(), *model.buffers())]
    if model not in _latest or _latest[model][0] != weights:
        _latest[model] = weights, Replay()
    return _latest[model][1]


def forget(model: Decoder) -> None:
    """A recording keeps alive the weights that it reads."""
    _latest.pop(model, None)
