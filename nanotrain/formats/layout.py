"""Where each tensor of a stored model or adapter lives among our fused parameters."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nanotrain.model import Decoder
from nanotrain.model.families.base import Family
from nanotrain.model.layers import Linear


@dataclass(frozen=True)
class TensorSlice:
    """Some rows of one of our parameters. It serves equally for that parameter's optimizer state."""

    parameter: str
    rows: slice | None = None
    heads: int | None = None  # stored rows go (head, q/k/v, channel); ours go (q/k/v, head, channel)

    def _part(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors[self.parameter].detach()[self.rows or slice(None)]

    def get(self, tensors: Mapping[str, Tensor]) -> Tensor:
        part = self._part(tensors)
        return part.unflatten(0, (3, self.heads, -1)).transpose(0, 1).flatten(0, 2) if self.heads else part

    def put(self, tensors: Mapping[str, Tensor], stored: Tensor) -> None:
        if self.heads:
            stored = stored.unflatten(0, (self.heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        self._part(tensors).copy_(stored)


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
