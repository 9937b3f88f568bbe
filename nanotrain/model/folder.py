"""Model folders as transformers reads and writes them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nanotrain.errors import UserError
from nanotrain.files import read_json, write_json
from nanotrain.model import tensor_files
from nanotrain.model.decoder import Decoder
from nanotrain.model.layout import Layout, model_layout
from nanotrain.model.spec import Spec, parse_spec
from nanotrain.model.tensor_files import MODEL_FILE, Entry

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


def allocate(
    model: Decoder, stored_as: Mapping[str, torch.dtype | None], device: torch.device, frozen_for: torch.dtype | None
) -> None:
    """Gives a model on the meta device its memory, uninitialised."""
    for name, parameter in list(model.named_parameters()):
        dtype = torch.float32
        if frozen_for and parameter.dim() == 2:
            # The head is shifted before it is rounded, so it stays as stored; so does all that fp32 can widen.
            rounded_now = name.startswith("blocks.") and frozen_for != torch.float32
            dtype = frozen_for if rounded_now else stored_as[name] or dtype
        owner, _, attribute = name.rpartition(".")
        memory = torch.empty(parameter.shape, dtype=dtype, device=device)
        setattr(model.get_submodule(owner), attribute, nn.Parameter(memory, requires_grad=not frozen_for))


def load_model(folder: Path, spec: Spec, device: torch.device, frozen_for: torch.dtype | None = None) -> Decoder:
    """Loads fp32 weights to train or, given the dtype that it will compute in, a frozen model in less memory."""
    model = on_meta(spec)
    layout, entries = model_layout(model, spec.family), _entries(folder, spec)
    tensor_files.check_entries(entries, layout, dict(model.named_parameters()), spec.origin)
    allocate(model, {place.parameter: entries[name].dtype for name, place in layout.items()}, device, frozen_for)
    tensor_files.read_into(dict(model.named_parameters()), layout, entries, spec.origin)
    return model


def stored_dtype(folder: Path, spec: Spec) -> torch.dtype:
    return _entries(folder, spec)[f"{spec.family.modules['embedding']}.weight"].dtype or torch.float32


class ModelWriter:
    """Saves all of a model's weights."""

    weights_file = MODEL_FILE

    def __init__(self, model: Decoder, spec: Spec, generation: dict[str, Any], dtype: torch.dtype = torch.float32):
        self.model, self.spec, self.generation, self.dtype = model, spec, generation, dtype
        self.layout: Layout = model_layout(model, spec.family)

    def save(self, folder: Path) -> None:
        write_json(folder / "config.json", self.spec.json | {"torch_dtype": str(self.dtype).removeprefix("torch.")})
        write_json(folder / "generation_config.json", self.generation)
        tensor_files.write(folder / MODEL_FILE, dict(self.model.named_parameters()), self.layout, self.dtype)
