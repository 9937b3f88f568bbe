"""Model folders as transformers reads and writes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanotrain.errors import UserError
from nanotrain.files import read_json, write_json
from nanotrain.model import tensor_files
from nanotrain.model.decoder import Decoder
from nanotrain.model.layout import Layout, model_layout
from nanotrain.model.spec import Spec, parse_spec
from nanotrain.model.tensor_files import MODEL_FILE, Entry
from nanotrain.ops import quantized

_LEGACY_BUFFERS = ("rotary_emb.inv_freq", "attention.bias", "attention.masked_bias")


def read_spec(folder: Path, origin: str) -> Spec:
    if not (folder / "config.json").is_file():
        raise UserError(f"{origin} has no config.json. Name a model folder, an adapter folder or a run's --out.")
    return parse_spec(read_json(folder / "config.json"), origin)


def read_generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return read_json(path) if path.is_file() else {}


def on_meta(spec: Spec) -> Decoder:
    with torch.device("meta"):
        return Decoder(spec.config)


def _entries(folder: Path, spec: Spec) -> dict[str, Entry]:
    entries = tensor_files.read_headers(*tensor_files.model_files(folder, spec.origin))
    embedding, head = (f"{spec.family.modules[name]}.weight" for name in ("embedding", "head"))
    if spec.config.tied and head in entries and embedding in entries:
        if not torch.equal(*(tensor_files.read_tensor(entries[name], name) for name in (embedding, head))):
            raise UserError(
                f"{spec.origin} ties its head to its embedding, but stores a head that differs. "
                "Set tie_word_embeddings to false in its config.json."
            )
        del entries[head]
    return {name: entry for name, entry in entries.items() if not name.endswith(_LEGACY_BUFFERS)}


@dataclass(frozen=True)
class Storage:
    """How a model's weights are kept in memory."""

    dtype: torch.dtype = torch.float32  # of trained weights, or what a frozen model will compute in
    frozen: bool = False
    quantized: str | None = None  # the blocks' matrices of a frozen model: "int8" or "int4"

    def dtype_of(self, name: str, dimensions: int, stored_as: torch.dtype) -> torch.dtype:
        if not self.frozen:
            return self.dtype
        if dimensions < 2:
            return torch.float32
        # The head is shifted before it is rounded, so it stays as stored; so does all that fp32 can widen.
        return self.dtype if name.startswith("blocks.") and self.dtype != torch.float32 else stored_as

    def put(self, model: Decoder, name: str, values: Tensor, device: torch.device) -> None:
        """Replaces a parameter of a model on the meta device."""
        owner, _, attribute = name.rpartition(".")
        weight: Any
        if self.quantized and name.startswith("blocks.") and values.dim() == 2:
            weight = quantized.KINDS[self.quantized](values.to(device).float())
        else:
            dtype = self.dtype_of(name, values.dim(), values.dtype)
            weight = nn.Parameter(values.to(device, dtype), requires_grad=not self.frozen)
        delattr(model.get_submodule(owner), attribute)
        setattr(model.get_submodule(owner), attribute, weight)


def load_model(folder: Path, spec: Spec, device: torch.device, storage: Storage) -> Decoder:
    """One tensor at a time, so that loading takes little more memory than the result."""
    model = on_meta(spec)
    layout, entries, shapes = model_layout(model, spec.family), _entries(folder, spec), dict(model.named_parameters())
    tensor_files.check_entries(entries, layout, shapes, spec.origin)
    for name, values in tensor_files.assembled(shapes, layout, entries):
        storage.put(model, name, values, device)
    return model


class ModelWriter:
    """Saves all of a model's weights."""

    weights_file = MODEL_FILE

    def __init__(self, model: Decoder, spec: Spec, generation: dict[str, Any], dtype: torch.dtype = torch.float32):
        self.model, self.spec, self.generation, self.dtype = model, spec, generation, dtype
        self.layout: Layout = model_layout(model, spec.family)

    def save(self, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
        write_json(folder / "config.json", self.spec.json | {"torch_dtype": str(self.dtype).removeprefix("torch.")})
        write_json(folder / "generation_config.json", self.generation)
        tensor_files.write(folder / MODEL_FILE, weights or dict(self.model.named_parameters()), self.layout, self.dtype)
