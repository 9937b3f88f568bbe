"""Where each tensor of a stored model or adapter lives among our fused parameters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from nanotrain.model.decoder import Decoder, Linear
from nanotrain.model.families import Family


@dataclass(frozen=True)
class Place:
    """Some rows of one of our parameters. It serves equally for that parameter's optimizer state."""

    parameter: str
    rows: slice | None = None
    heads: int | None = None  # stored rows go (head, q/k/v, channel); ours go (q/k/v, head, channel)

    def _part(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors[self.parameter].detach()[self.rows or slice(None)]

    def shape(self, tensors: Mapping[str, Tensor]) -> tuple[int, ...]:
        return tuple(self._part(tensors).shape)

    def get(self, tensors: Mapping[str, Tensor]) -> Tensor:
        part = self._part(tensors)
        return part.unflatten(0, (3, self.heads, -1)).transpose(0, 1).flatten(0, 2) if self.heads else part

    def put(self, tensors: Mapping[str, Tensor], stored: Tensor) -> None:
        if self.heads:
            stored = stored.unflatten(0, (self.heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        self._part(tensors).copy_(stored)


Layout = dict[str, Place]  # by stored name


@dataclass(frozen=True)
class StoredModule:
    name: str  # as transformers stores it
    ours: str
    rows: slice | None  # for a linear of the blocks: its outputs within ours
    heads: int | None = None


def stored_modules(model: Decoder, family: Family) -> Iterator[StoredModule]:
    modules = dict(model.named_modules())
    yield from (StoredModule(name, ours, None) for ours, name in family.modules.items() if ours in modules)
    for index in range(model.config.layers):
        for suffix, names in family.block_modules.items():
            ours, parts = f"blocks.{index}.{suffix}", [f"{family.block}.{index}.{name}" for name in names.split()]
            module = modules.get(ours)
            if isinstance(module, Linear):
                by_head = family.qkv_by_head and suffix == "attention.qkv"
                first = 0
                for name, width in zip(parts, [sum(module.widths)] if by_head else module.widths, strict=True):
                    yield StoredModule(
                        name, ours, slice(first, first + width), model.config.query_heads if by_head else None
                    )
                    first += width
            elif module:
                yield StoredModule(parts[0], ours, None)


def model_layout(model: Decoder, family: Family) -> Layout:
    parameters = dict(model.named_parameters())
    layout = {
        f"{module.name}.{kind}": Place(f"{module.ours}.{kind}", module.rows, module.heads)
        for module in stored_modules(model, family)
        for kind in ("weight", "bias")
        if f"{module.ours}.{kind}" in parameters
    }
    if "embedding.bias" in parameters:  # a tied head keeps its bias under its own name
        layout[f"{family.modules['head']}.bias"] = layout.pop(f"{family.modules['embedding']}.bias")
    return layout
