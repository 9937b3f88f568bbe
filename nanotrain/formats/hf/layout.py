"""Where each tensor of a stored model or adapter lives among our fused parameters."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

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
    transposed: bool = False

    def _part(self, tensors: Mapping[str, RowSource]) -> Tensor:
        return tensors[self.parameter][self.rows or slice(None)].detach()

    def shape(self, tensors: Mapping[str, RowSource]) -> tuple[int, ...]:
        length, *others = tensors[self.parameter].shape
        shape = len(range(length)[self.rows or slice(None)]), *others
        return shape[::-1] if self.transposed else shape

    def get(self, tensors: Mapping[str, RowSource]) -> Tensor:
        part = self._part(tensors).T if self.transposed else self._part(tensors)
        return part.unflatten(0, (3, self.heads, -1)).transpose(0, 1).flatten(0, 2) if self.heads else part

    def put(self, tensors: Mapping[str, Tensor], stored: Tensor) -> None:
        if self.heads:
            stored = stored.unflatten(0, (self.heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        self._part(tensors).copy_(stored.T if self.transposed else stored)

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


Layout = dict[str, TensorSlice]  # by the name in transformers or peft


@dataclass(frozen=True)
class StoredModule:
    name: str  # transformers'
    ours: str
    rows: slice | None  # for a linear layer: its outputs within ours
    heads: int | None = None


def _parts(module: nn.Module, ours: str, names: list[str]) -> Iterator[StoredModule]:
    """A linear layer that has one name is stored whole. One with fewer projections than names has the first ones."""
    if not isinstance(module, Linear):
        yield StoredModule(names[0], ours, None)
        return
    widths = [sum(module.widths)] if len(names) == 1 else module.widths
    edges = itertools.pairwise([0, *itertools.accumulate(widths)])
    yield from (StoredModule(name, ours, slice(*rows)) for name, rows in zip(names, edges, strict=False))


def stored_modules(model: Decoder, family: Family) -> Iterator[StoredModule]:
    modules = dict(model.named_modules())
    for ours, name in family.modules.items():
        yield from _parts(modules[ours], ours, [name]) if ours in modules else ()
    for index, block in enumerate(model.blocks):
        for suffix, names in family.block_modules.items():
            ours, theirs = f"blocks.{index}.{suffix}", [f"{family.block}.{index}.{name}" for name in names.split()]
            heads: Any = block.mixer.heads if family.qkv_by_head and suffix == "mixer.qkv" else None
            for part in _parts(modules[ours], ours, theirs) if ours in modules else ():
                yield replace(part, heads=heads.query) if heads else part


def stored_tensors(model: Decoder) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | model.constants()


def model_layout(model: Decoder, family: Family) -> Layout:
    tensors, layout = stored_tensors(model), {}
    for module in stored_modules(model, family):
        is_transposed = family.transposed and module.rows is not None
        layout[f"{module.name}.weight"] = TensorSlice(f"{module.ours}.weight", module.rows, module.heads, is_transposed)
        layout[f"{module.name}.bias"] = TensorSlice(f"{module.ours}.bias", module.rows, module.heads)
    for index, (ours, name) in itertools.product(range(len(model.blocks)), family.block_tensors.items()):
        layout[f"{family.block}.{index}.{name}"] = TensorSlice(f"blocks.{index}.{ours}")
    if "embedding.bias" in tensors:  # a tied head keeps its bias under its own name
        layout[f"{family.modules['head']}.bias"] = layout.pop(f"{family.modules['embedding']}.bias")
    return {name: place for name, place in layout.items() if place.parameter in tensors}
