"""Reads and writes safetensors through a layout, one tensor at a time. The files are untrusted."""

import contextlib
import functools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nanotrain.common import UserError, files
from nanotrain.formats.hf.hub import INDEX_FILE, MODEL_FILE, shards_in
from nanotrain.formats.hf.layout import Layout, RowSource

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float32}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items() if name != "F64"}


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
