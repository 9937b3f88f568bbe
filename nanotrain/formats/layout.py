"""Where each tensor of a stored model or adapter lives among our fused parameters."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from nanotrain.model import Decoder
from nanotrain.model.families.base import Family
from nanotrain.model.layers import Linear


class RowSource(Protocol):
    """A tensor, or something that fetches the rows of one when they are asked for."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


@dataclass(frozen=True)
class TensorSlice:
    """Some rows of one of our parameters. It serves equally for that parameter's optimizer state."""

    parameter: str
    rows: slice | None = None
    heads: int | None = None  # stored rows go (head, q/k/v, channel); ours go (q/k/v, head, channel)

    def _part(self, tensors: Mapping[str, RowSource]) -> Tensor:
        return tensors[self.parameter][self.rows or slice(None)].detach()

    def shape(self, tensors: Mapping[str, RowSource]) -> tuple[int, ...]:
        length, *others = tensors[self.parameter].shape
        return len(range(length)[self.rows or slice(None)]), *others

    def get(self, tensors: Mapping[str, RowSource]) -> Tensor:
        part = self._part(tensors)
        return part.unflatten(0, (3, self.heads, -1)).transpose(0, 1).flatten(0, 2) if self.heads else part

    def put(self, tensors: Mapping[str, Tensor], stored: Tensor) -> None:
        if self.heads:
            stored = stored.unflatten(0, (self.heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        self._part(tensors).copy_(stored)

    def spans(self, length: int, wanted: range) -> Iterator[tuple[range, slice]]:
        """Those of the `wanted` rows of our parameter that the `length` stored rows hold: ours, then the stored."""
        first = self.rows.start if self.rows else 0
        size, places = length, [0]
        if self.heads:
            size = length // (3 * self.heads)
            places = [3 * head + kind for kind in range(3) for head in range(self.heads)]
        for index, place in enumerate(places):
            start = first + index * size
            if ours := overlap(range(start, start + size), wanted):
                shift = place * size - start
                yield ours, slice(ours.start + shift, ours.stop + shift)


Layout = dict[str, TensorSlice]  # by stored name


@dataclass(frozen=True)
class StoredModule:
    name: str  # as transformers stores it
    ours: str
    rows: slice | None  # for a linear of the blocks: its outputs within ours
    heads: int | None = None


def stored_modules(model: Decoder, family: Family) -> Iterator[StoredModule]:
    modules = dict(model.named_modules())
    yield from (StoredModule(name, ours, None) for ours, name in family.modules.items() if ours in modules)
    for index in range(len(model.blocks)):
        for suffix, names in family.block_modules.items():
            ours, module = f"blocks.{index}.{suffix}", modules.get(f"blocks.{index}.{suffix}")
            stored = [f"{family.block}.{index}.{name}" for name in names.split()]
            if isinstance(module, Linear) and family.qkv_by_head and suffix == "mixer.qkv":
                heads: Any = modules[f"blocks.{index}.mixer"].heads
                yield StoredModule(stored[0], ours, slice(0, sum(module.widths)), heads.query)
            elif isinstance(module, Linear):
                edges = itertools.pairwise([0, *itertools.accumulate(module.widths)])
                yield from (StoredModule(name, ours, slice(*rows)) for name, rows in zip(stored, edges, strict=True))
            elif module:
                yield StoredModule(stored[0], ours, None)


def model_layout(model: Decoder, family: Family) -> Layout:
    parameters = dict(model.named_parameters())
    layout = {
        f"{module.name}.{kind}": TensorSlice(f"{module.ours}.{kind}", module.rows, module.heads)
        for module in stored_modules(model, family)
        for kind in ("weight", "bias")
        if f"{module.ours}.{kind}" in parameters
    }
    if "embedding.bias" in parameters:  # a tied head keeps its bias under its own name
        layout[f"{family.modules['head']}.bias"] = layout.pop(f"{family.modules['embedding']}.bias")
    return layout
