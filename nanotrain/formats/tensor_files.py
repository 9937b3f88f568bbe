"""Reads and writes safetensors through a layout, one tensor at a time. The files are untrusted."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from nanotrain.common import UserError, files
from nanotrain.formats.hub import INDEX_FILE, MODEL_FILE
from nanotrain.formats.layout import Layout

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float32}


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


def read_headers(*paths: Path) -> dict[str, Entry]:
    entries = {}
    for path in paths:
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                header = file.get_slice(name)
                entries[name] = Entry(path, name, tuple(header.get_shape()), _DTYPES.get(header.get_dtype()))
    return entries


def model_files(folder: Path, origin: str) -> list[Path]:
    if (folder / MODEL_FILE).exists():
        return [folder / MODEL_FILE]
    if not (folder / INDEX_FILE).exists():
        raise UserError(
            f"{origin} has no safetensors weights. Pickled ones (pytorch_model.bin) can run code and are never "
            "loaded; convert them with transformers' save_pretrained."
        )
    shards = files.read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict):
        raise UserError(f"{folder / INDEX_FILE} has no weight_map. Download or copy it again.")
    for shard in shards.values():
        if not isinstance(shard, str) or not shard.endswith(".safetensors") or set(shard) & set("/\\:\0"):
            raise UserError(f"{folder / INDEX_FILE} points to {shard!r:.80}, which is no safetensors file beside it.")
    return [folder / shard for shard in sorted(set(shards.values()))]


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
        shape = tuple(place.get(tensors).shape)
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


def read(
    entries: Mapping[str, Entry], layout: Layout, shaped_like: Mapping[str, Tensor], origin: str
) -> Iterator[tuple[str, Tensor]]:
    """Each of our tensors in turn, whole, on the CPU, and as exact as it is stored."""
    shapes = {name: torch.empty(tensor.shape, device="meta") for name, tensor in shaped_like.items()}
    check_entries(entries, layout, shapes, origin)
    for ours, like in shapes.items():
        parts = [name for name, place in layout.items() if place.parameter == ours]
        dtype = functools.reduce(torch.promote_types, (entries[name].dtype or torch.float32 for name in parts))
        whole = torch.empty(like.shape, dtype=dtype)
        for name in parts:
            layout[name].put({ours: whole}, read_tensor(entries[name]))
        yield ours, whole


def write(path: Path, tensors: Mapping[str, Tensor], layout: Layout, dtype: torch.dtype | None = None) -> None:
    stored, addresses = {}, set()
    for name, place in layout.items():
        values = place.get(tensors).to("cpu", dtype).contiguous()
        stored[name] = values.clone() if values.data_ptr() in addresses else values  # two names may not share memory
        addresses.add(values.data_ptr())
    try:
        save_file(stored, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    os.chmod(path, path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone


@dataclass(frozen=True, kw_only=True)
class FolderWriter:
    """Writes weights as a folder that transformers or peft loads."""

    weights_file: str
    layout: Layout
    json_files: dict[str, Any]  # by name
    dtype: torch.dtype | None = None  # None stores the weights as they are
    frozen: Mapping[str, Tensor] = field(default_factory=dict)  # written beside the weights that `save` is given
    save_extras: Callable[[Path], None] | None = None  # such as the tokenizer

    def save(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        for name, content in self.json_files.items():
            files.write_json(folder / name, content)
        write(folder / self.weights_file, {**self.frozen, **weights}, self.layout, self.dtype)
        if self.save_extras:
            self.save_extras(folder)
