"""Model folders as transformers reads and writes them."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanotrain.common import UserError, files
from nanotrain.formats.hf import hub, tensor_files
from nanotrain.formats.hf.spec import Spec, parse_spec
from nanotrain.formats.hf.tensor_files import Entry, FolderWriter, model_layout, stored_tensors
from nanotrain.model import Decoder
from nanotrain.ops import quantized

_LEGACY_BUFFERS = ("rotary_emb.inv_freq", "attention.bias", "attention.masked_bias", ".attn.bias", ".attn.masked_bias")


def read_spec(folder: Path, origin: str) -> Spec:
    if not (folder / "config.json").is_file():
        raise UserError(f"{origin} has no config.json. Name a model folder, an adapter folder or a run's --out.")
    return parse_spec(files.read_json(folder / "config.json"), origin)


def read_generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return files.read_json(path) if path.is_file() else {}


def on_meta(spec: Spec) -> Decoder:
    with torch.device("meta"):
        return Decoder(spec.config)


def _own_and_other_entries(folder: Path, spec: Spec) -> tuple[dict[str, Entry], dict[str, Entry]]:
    """The decoder's, by its modules' names; and by their stored names, those that it has no use for."""
    family, own, others = spec.family, {}, {}
    without_kv = [str(index) for index, layer in enumerate(spec.config.layers) if layer.kv_source is not None]
    never_computed = rf"{re.escape(family.block)}\.({'|'.join(without_kv)})\.self_attn\.[kv]_"
    for stored, entry in tensor_files.read_headers(*tensor_files.model_files(folder, spec.origin)).items():
        name = family.module_name(stored)
        if family.has_no_use_for(stored) or re.match(never_computed, name):
            others[stored] = entry
        else:
            own[name] = entry
    return own, others


def weight_entries(folder: Path, spec: Spec) -> dict[str, Entry]:
    entries, _ = _own_and_other_entries(folder, spec)
    embedding, head = (f"{spec.family.modules[name]}.weight" for name in ("embedding", "head"))
    if spec.config.tied and head in entries and embedding in entries:
        if not torch.equal(*(tensor_files.read_tensor(entries[name]) for name in (embedding, head))):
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
    frozen: bool = True
    base_precision: str = "auto"  # of the blocks' matrices of a frozen model, or "int8" or "int4"
    input_squares: Mapping[str, Tensor] | None = None  # of each, to which int4 is fitted

    def _quantized(self, model: Decoder, name: str, values: Tensor) -> quantized.Quantized:
        if self.base_precision == "int4":
            return quantized.Int4(
                values.float(), self.input_squares[name].to(values.device) if self.input_squares else None
            )
        weight = quantized.Int8(values)
        # Pythia's keys are small differences of huge values, which rounded inputs would swamp.
        weight.needs_exact_inputs = model.config.final_norm.layer_norm and name.endswith(".qkv.weight")
        return weight

    def equip_head(self, model: Decoder) -> None:
        """For a CPU. After a LayerNorm, the hidden states have an offset as huge as Pythia's keys have."""
        if not model.config.final_norm.layer_norm:
            model.lm_head.int8_uses = ("decoding", "loss") if self.base_precision == "int8" else ("decoding",)

    def put(self, model: Decoder, name: str, values: Tensor, device: torch.device) -> None:
        """Replaces a stored tensor of a model on the meta device."""
        owner, _, attribute = name.rpartition(".")
        is_block_matrix = name.startswith("blocks.") and values.dim() == 2
        dtype = self.dtype
        if self.frozen and values.dim() < 2:
            dtype = torch.float32
        elif self.frozen and (not is_block_matrix or self.dtype == torch.float32):
            dtype = values.dtype  # the head is shifted before it is rounded, and the kernels widen to fp32 themselves
            if (dtype, self.dtype) == (torch.bfloat16, torch.float16):  # cards without bf16 compile nothing that has it
                dtype = self.dtype
        if not isinstance(getattr(model.get_submodule(owner), attribute), nn.Parameter):
            weight: Any = nn.Buffer(values.to(device, torch.float32))
        elif is_block_matrix and self.base_precision in quantized.KINDS:
            weight = self._quantized(model, name, values.to(device))
        else:
            weight = nn.Parameter(values.to(device, dtype), requires_grad=not self.frozen)
        if model.get_submodule(owner) is model.lm_head and self.base_precision == "int8" and device.type == "cpu":
            self.equip_head(model)
        delattr(model.get_submodule(owner), attribute)
        setattr(model.get_submodule(owner), attribute, weight)


def read_rows(folder: Path, spec: Spec, rows: Mapping[str, range]) -> Iterator[tuple[str, Tensor]]:
    """Some rows of each of these parameters."""
    model = on_meta(spec)
    layout, entries = model_layout(model, spec.family), weight_entries(folder, spec)
    return tensor_files.read(entries, layout, {name: model.get_parameter(name) for name in rows}, spec.origin, rows)


def load_model(
    folder: Path, spec: Spec, device: torch.device, storage: Storage, deferred: Collection[str] = ()
) -> Decoder:
    """One tensor at a time, so that loading takes little more memory than the result.

    The `deferred` parameters get their dtype, but stay on the meta device.
    """
    model = on_meta(spec)
    model.compute_dtype = storage.dtype
    layout, entries = model_layout(model, spec.family), weight_entries(folder, spec)
    shapes, no_rows = stored_tensors(model), dict.fromkeys(deferred, range(0))
    for name, values in tensor_files.read(entries, layout, shapes, spec.origin, no_rows):
        if name in deferred:
            storage.put(model, name, shapes[name].detach().to(values.dtype), torch.device("meta"))
        else:
            storage.put(model, name, values, device)
    return model


def writer(
    model: Decoder,
    spec: Spec,
    generation: dict[str, Any],
    dtype: torch.dtype = torch.float32,
    source: Path | None = None,
) -> FolderWriter:
    """For all of a model's weights. They keep the names that they have in `source`, and all else that it holds."""
    dtype_name = str(dtype).removeprefix("torch.")
    records = {"config.json": spec.whole_json | {"torch_dtype": dtype_name}, "generation_config.json": generation}
    layout, copied = model_layout(model, spec.family), dict[str, Entry]()
    if source:
        own, copied = _own_and_other_entries(source, spec)
        layout = {own[name].name if name in own else name: place for name, place in layout.items()}
        records |= {name: files.read_json(source / name) for name in hub.PROCESSOR_FILES if (source / name).is_file()}
    return FolderWriter(
        weights_file=hub.MODEL_FILE,
        layout=layout,
        json_files=records,
        dtype=dtype,
        frozen=model.constants(),
        copied=copied,
    )
