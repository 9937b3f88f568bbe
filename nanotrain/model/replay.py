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
from nanotrain.ops.cpu import products
from nanotrain.ops.cpu.recording import Arenas, Recording
from nanotrain.ops.cpu.trace import Function, SiteSeed, Untraceable


class Replay:
    """For a model whose modules, and whose frozen weights, no longer change. It adds to the blocks' gradients itself,
    so hooks such as DDP's never see them."""

    def __init__(self, model: Decoder) -> None:
        is_plain = all(block.mixer.is_replayable and block.kv_source is None for block in model.blocks)
        self._is_possible, self._arenas = is_plain and not model.layer_embeddings, Arenas()
        self._recordings: dict[Any, Recording | None] = {}
        self._gradients: dict[Tensor, Tensor] = {}  # by weight, for all recordings

    def __call__(self, model: Decoder, stream: Tensor, context: Context) -> tuple[int, Tensor, Branches]:
        """How many of the first blocks it has run, and what they gave. `context.prepared` has that of each kind."""
        count, segments, seed = len(model.blocks) - (context.wanted is not None), context.segments, context.seed
        could = count and self._is_possible and ops.run_on_kernels(stream)
        if not could or not (cached := context.cache.tensors() if context.cache else ((), ())):
            return 0, stream, ()
        own = stream, segments.ends, segments.positions, segments.roots, seed.token_keys if seed else None
        nested, others = (own, cached[0], *context.prepared.values()), cached[1]
        leaves = [x for part in nested for x in part]
        inputs = [x.contiguous() for x in leaves if x is not None]
        # Few rows take other kernels than many, and both traces must lie on the same side.
        tokens = products.FEW_ROWS // 2 if len(stream) <= products.FEW_ROWS else products.FEW_ROWS + 1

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

        kinds = tuple(None if x is None else x.requires_grad for x in leaves)
        key = count, kinds, len(others), tokens, torch.is_grad_enabled(), context.dtype, model.recompute
        if key not in self._recordings:
            trained = [p for block in model.blocks[:count] for p in block.parameters() if p.requires_grad]
            self._recordings[key] = self._recorded(blocks, inputs, others, trained, tokens)
        if not (recording := self._recordings[key]):
            return 0, stream, ()
        stream, *branches = recording(self._arenas, inputs, others, seed and seed.key)
        return count, stream, tuple(branches)

    def _recorded(
        self, blocks: Function, inputs: list[Tensor], others: Sequence[Tensor], trained: Sequence[Tensor], tokens: int
    ) -> Recording | None:
        gradients = {}
        if torch.is_grad_enabled():
            if {weight.dtype for weight in trained} != {torch.float32}:
                return None
            gradients = {p: self._gradients[p] if p in self._gradients else torch.empty_like(p) for p in trained}
        with contextlib.suppress(Untraceable):
            recording = Recording(blocks, inputs, others, trained, gradients, tokens)
            self._gradients |= gradients
            return recording
        return None


_latest = weakref.WeakKeyDictionary[Decoder, tuple[list[tuple[int, int]], Replay]]()


def kept_for(model: Decoder) -> Replay:
    """The same one again, while the model has the same weights. Recording takes as long as a few tokens."""
    weights = [(x.data_ptr(), x._version) for x in (*model.parameters(), *model.buffers())]
    if model not in _latest or _latest[model][0] != weights:
        _latest[model] = weights, Replay(model)
    return _latest[model][1]


def forget(model: Decoder) -> None:
    """A recording keeps alive the weights that it reads."""
    _latest.pop(model, None)
