"""Reads and writes safetensors, one tensor at a time. The files are untrusted.

A layout says where each tensor of a stored model or adapter lives among our fused parameters.
"""

import contextlib
import functools
import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from nanotrain.common import UserError, files
from nanotrain.formats.hf.hub import INDEX_FILE, MODEL_FILE, shards_in
from nanotrain.model import Decoder
from nanotrain.model.families.base import Family
from nanotrain.model.layers import Linear

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float32}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items() if name != "F64"}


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


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is missing, cut short or damaged ({error}). Download or copy it again.") from None


@dataclass(frozen=True)
class Entry:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for what is not a plain float
    type_name: str = "F32"  # as in the file


def read_headers(*paths: Path) -> dict[str, Entry]:
    entries = {}
    for path in paths:
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                header = file.get_slice(name)
                shape, kind = tuple(header.get_shape()), header.get_dtype()
                entries[name] = Entry(path, name, shape, _DTYPES.get(kind), kind)
    return entries


def model_files(folder: Path, origin: str) -> list[Path]:
    if (folder / MODEL_FILE).exists():
        return [folder / MODEL_FILE]
    if not (folder / INDEX_FILE).exists():
        raise UserError(
            f"{origin} has no safetensors weights. Pickled ones (pytorch_model.bin) can run code and are never "
            "loaded; convert them with transformers' save_pretrained."
        )
    return [folder / shard for shard in shards_in(folder / INDEX_FILE)]


def check_entries(entries: Mapping[str, Entry], layout: Layout, tensors: Mapping[str, Tensor], origin: str) -> None:
    """Every tensor that the layout wants, and no other. Those that are parts of `tensors` must have their shape."""
    for names, problem in ((layout.keys() - entries, "lacks"), (entries.keys() - layout, "has the unknown tensor")):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(
                f"{origin} {problem} {min(names)}{more}: its weights and its config do not belong together."
            )
    for name, place in layout.items():
        if place.parameter not in tensors:
            continue
        shape = place.shape(tensors)
        if entries[name].shape != shape:
            raise UserError(
                f"{origin}: {name} has the shape {entries[name].shape}, but the config implies {shape}. "
                "They do not belong together."
            )
        if entries[name].dtype is None:
            raise UserError(f"{origin}: {name} is quantised or no float, which is not implemented. Use the original.")


def read_tensor(entry: Entry) -> Tensor:
    with _opened(entry.path) as file:  # opened anew, so that mapped pages do not add up to a second model
        return file.get_tensor(entry.name)


def checksum(entry: Entry) -> int:
    return zlib.crc32(read_tensor(entry).reshape(-1).view(torch.uint8).numpy().data)


def read(
    entries: Mapping[str, Entry],
    layout: Layout,
    shaped_like: Mapping[str, Tensor],
    origin: str,
    only_rows: Mapping[str, range] | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Each of our tensors in turn, on the CPU, and as exact as it is stored. Whole, unless `only_rows` names it."""
    check_entries(entries, layout, shaped_like, origin)
    for ours, like in shaped_like.items():
        parts = [name for name, place in layout.items() if place.parameter == ours]
        dtype = functools.reduce(torch.promote_types, (entries[name].dtype or torch.float32 for name in parts))
        wanted = (only_rows or {}).get(ours, range(like.shape[0]))
        values = torch.empty(len(wanted), *like.shape[1:], dtype=dtype)
        for name in parts:
            entry, place = entries[name], layout[name]
            with _opened(entry.path) as file:  # anew, as in read_tensor
                source = file.get_tensor(entry.name).T if place.transposed else file.get_slice(entry.name)
                for rows, stored in place.spans(entry.shape[-1 if place.transposed else 0], wanted):
                    values.narrow(0, rows.start - wanted.start, len(rows)).copy_(source[stored])
        yield ours, values


def _itemsize(type_name: str) -> int:
    bits = re.search(r"\d+", type_name)
    return int(bits[0]) // 8 if bits else 1


def _content(
    tensors: Mapping[str, RowSource], layout: Layout, dtype: torch.dtype | None, copied: Mapping[str, Entry]
) -> Iterator[bytes | memoryview]:
    """A safetensors file, piece by piece. The library's own writer needs all tensors in memory at once."""
    types = {name: _DTYPE_NAMES[dtype or tensors[place.parameter].dtype] for name, place in layout.items()}
    types |= {name: entry.type_name for name, entry in copied.items()}
    names = sorted(types, key=lambda name: (-_itemsize(types[name]), name))  # widest first, so that all are aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        shape = copied[name].shape if name in copied else layout[name].shape(tensors)
        start, end = end, end + math.prod(shape) * _itemsize(types[name])
        header[name] = {"dtype": types[name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        values = read_tensor(copied[name]) if name in copied else layout[name].get(tensors).to("cpu", dtype)
        yield values.contiguous().view(-1).view(torch.uint8).numpy().data
        del values


def write(
    path: Path,
    tensors: Mapping[str, RowSource],
    layout: Layout,
    dtype: torch.dtype | None = None,
    digest: Any = None,
    copied: Mapping[str, Entry] | None = None,
) -> None:
    """`digest`, from hashlib, is given what is written, which spares reading a large file back."""
    try:
        with path.open("wb") as file:
            for piece in _content(tensors, layout, dtype, copied or {}):
                file.write(piece)
                if digest:
                    digest.update(piece)
                del piece  # before the next is fetched
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


@dataclass(frozen=True, kw_only=True)
class FolderWriter:
    """Writes weights as a folder that transformers or peft loads."""

    weights_file: str
    layout: Layout
    json_files: dict[str, Any]  # by name
    dtype: torch.dtype | None = None  # None stores the weights as they are
    frozen: Mapping[str, Tensor] = field(default_factory=dict)  # written beside the weights that `save` is given
    copied: Mapping[str, Entry] = field(default_factory=dict)  # from other files, as they are
    save_extras: Callable[[Path], None] | None = None  # such as the tokenizer

    def save(self, folder: Path, weights: Mapping[str, RowSource], digest: Any = None) -> None:
        """`digest` is for the weights' file."""
        for name, content in self.json_files.items():
            files.write_json(folder / name, content)
        write(folder / self.weights_file, {**self.frozen, **weights}, self.layout, self.dtype, digest, self.copied)
        if self.save_extras:
            self.save_extras(folder)
