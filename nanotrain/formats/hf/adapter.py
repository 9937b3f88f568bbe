"""Adapter folders as peft reads and writes them.

Beside LoRA's factors and trained rows, the file may hold tensors that replace the base model's: trained ones, which
modules_to_save names, and the frozen embedding and head of a model that was resized.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nanotrain.common import UserError
from nanotrain.formats.hf import tensor_files
from nanotrain.formats.hf.adapter_config import AdapterConfig, table_names, target_names
from nanotrain.formats.hf.hub import ADAPTER_CONFIG_FILE, ADAPTER_FILE
from nanotrain.formats.hf.tensor_files import Entry, FolderWriter, Layout, TensorSlice, model_layout, stored_modules
from nanotrain.model import Decoder, lora
from nanotrain.model.families.base import HEAD, Family
from nanotrain.ops.quantized import Quantized

__all__ = ["AdapterConfig", "adapter_layout", "load_adapter", "target_names", "writer"]

_PREFIX = "base_model.model."
_OLD_HEAD = "embed_out"  # GPT-NeoX's, in transformers 4
_UNDER_ROWS = ".token_adapter.base_layer"
_WRAPPERS = re.compile(rf"{re.escape(_UNDER_ROWS)}(?=\.)|\.modules_to_save(\.default)?(?=\.)")


def read_entries(folder: Path, origin: str, family: Family) -> dict[str, Entry]:
    """Each of the decoder's tensors once, and a replacement under the name of what it replaces."""
    if not (folder / ADAPTER_FILE).exists():
        raise UserError(f"{origin} has no {ADAPTER_FILE}. Pickled adapters can run code and are never loaded.")
    entries = {}
    for name, entry in tensor_files.read_headers(folder / ADAPTER_FILE).items():
        plain = _WRAPPERS.sub("", name).replace(f"{_PREFIX}{_OLD_HEAD}.", f"{_PREFIX}{HEAD}.")
        is_plain, inner = plain == name, plain.removeprefix(_PREFIX)
        plain = plain.removesuffix(inner) + family.module_name(inner)
        if ".original_module." not in name and not family.has_no_use_for(inner) and (is_plain or plain not in entries):
            entries[plain] = entry
    return entries


def adapts_other_parts(folder: Path, family: Family) -> bool:
    """Than the decoder. Training on text leaves their second factors at zero."""
    entries = tensor_files.read_headers(folder / ADAPTER_FILE).items()
    others = [e for name, e in entries if family.has_no_use_for(name.removeprefix(_PREFIX)) and ".lora_A." not in name]
    return any(tensor_files.read_tensor(entry).any() for entry in others)


def with_current_names(config: AdapterConfig, entries: Mapping[str, Entry]) -> AdapterConfig:
    """Only where the file shows that the head's old name was in use: under transformers 5 it matches nothing."""
    if not any(entry.name.startswith(f"{_PREFIX}{_OLD_HEAD}.") for entry in entries.values()):
        return config
    saved, rows = config.json.get("modules_to_save"), config.json.get("trainable_token_indices")
    if saved:
        saved = [HEAD if name == _OLD_HEAD else name for name in saved]
    if isinstance(rows, dict):
        rows = {HEAD if name == _OLD_HEAD else name: ids for name, ids in rows.items()}
    return config.changed(modules_to_save=saved, trainable_token_indices=rows)


def table_entries(entries: Mapping[str, Entry], family: Family) -> dict[str, Entry]:
    """By our name of the table."""
    names = {ours: f"{_PREFIX}{name}.weight" for ours, name in table_names(family).items()}
    return {ours: entries[name] for ours, name in names.items() if name in entries}


def stored_vocab_size(entries: Mapping[str, Entry], family: Family) -> int | None:
    return next((entry.shape[0] for entry in table_entries(entries, family).values() if entry.shape), None)


def _skeleton(model: Decoder) -> Decoder:
    """The plain decoder of the same shape, whose weights are all parameters."""
    with torch.device("meta"):
        return Decoder(model.config)


def _base_layout(model: Decoder, family: Family) -> Layout:
    """All of the model's own weights under peft's names, of which a tied table has two."""
    layout = {}
    for name, place in model_layout(_skeleton(model), family).items():
        module, _, kind = name.rpartition(".")
        layout[f"{_PREFIX}{HEAD if module == family.modules['head'] else module}.{kind}"] = place
    layout.setdefault(f"{_PREFIX}{HEAD}.weight", TensorSlice("embedding.weight"))
    return layout


def _is_table(place: TensorSlice) -> bool:
    return place.parameter.startswith(("embedding.", "head."))


def _added_layout(model: Decoder, family: Family) -> Layout:
    """LoRA's factors and the trained rows."""
    layout = {}
    heads = {module.name: module.heads for module in stored_modules(model, family)}
    for ours, module in model.named_modules():
        if isinstance(module, lora.Adapter):
            layout[f"{_PREFIX}{module.name}.lora_A.weight"] = TensorSlice(f"{ours}.a")
            layout[f"{_PREFIX}{module.name}.lora_B.weight"] = TensorSlice(f"{ours}.b", heads=heads[module.name])
        elif isinstance(module, lora.PartlyTrainedTable):
            name = table_names(family)[ours]
            layout[f"{_PREFIX}{name}.token_adapter.trainable_tokens_delta"] = TensorSlice(f"{ours}.values")
    return layout


def adapter_layout(model: Decoder, family: Family) -> Layout:
    """All that is trained."""
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    whole = {name: place for name, place in _base_layout(model, family).items() if place.parameter in trained}
    return _added_layout(model, family) | whole


def _replaced_layout(model: Decoder, family: Family, config: AdapterConfig, entries: Mapping[str, Entry]) -> Layout:
    """The base model's weights that the adapter has its own values for."""
    if model.config.tied and model.config.head_bias and config.saved_tables(family, tied=True):
        raise UserError(
            f"under the ensure_weight_tying of {config.origin}, peft drops the head's bias, which is not implemented. "
            "Train the adapter without it."
        )
    layout = {}
    for name, place in _base_layout(model, family).items():
        is_saved = config.saves(name.removeprefix(_PREFIX).rpartition(".")[0])
        if is_saved and name not in entries:
            raise UserError(
                f"{config.origin} lacks {name}, which its modules_to_save names: its weights and its config do not "
                "belong together."
            )
        if is_saved or (_is_table(place) and name in entries):
            layout[name] = place
    stored = table_entries(entries, family)
    if model.config.tied and len(stored) == 2 and not torch.equal(*map(tensor_files.read_tensor, stored.values())):
        raise UserError(
            f"{config.origin} stores a head that differs from its embedding, but its base model ties them. Add "
            f"{HEAD} to modules_to_save, without ensure_weight_tying, in its {ADAPTER_CONFIG_FILE}."
        )
    return layout


def _replace(model: Decoder, place: TensorSlice, entry: Entry) -> None:
    """Nothing of the stored tensor is rounded, so a quantised matrix that gets one stays expanded."""
    owner, _, attribute = place.parameter.rpartition(".")
    module, stored = model.get_submodule(owner), tensor_files.read_tensor(entry)
    old = getattr(module, attribute)
    values = old.expanded() if isinstance(old, Quantized) else old.detach()
    values = values.to(torch.promote_types(values.dtype, entry.dtype or torch.float32))
    place.put({place.parameter: values}, stored)
    delattr(module, attribute)
    setattr(module, attribute, nn.Parameter(values, requires_grad=False))


def load_adapter(
    model: Decoder, family: Family, folder: Path, config: AdapterConfig, vocab_size: int | None = None
) -> None:
    """Puts it on its base model. `vocab_size` is needed only where the base is resized and the file has no table."""
    entries = read_entries(folder, config.origin, family)
    config = with_current_names(config, entries)
    lora.resize_tables(model, vocab_size or stored_vocab_size(entries, family) or model.config.vocab_size)
    if model.config.tied and config.unties(family):
        lora.untie_head(model)
    replaced = _replaced_layout(model, family, config, entries)
    replacements = {name: entries.pop(name) for name in replaced}
    tensor_files.check_entries(replacements, replaced, dict(_skeleton(model).named_parameters()), config.origin)
    for name, place in replaced.items():
        _replace(model, place, replacements[name])

    config.apply(model, family, seed=0)
    if model.config.tied:  # peft may store the embedding's rows for the head too
        entries.pop(f"{_PREFIX}{HEAD}.token_adapter.trainable_tokens_delta", None)
    layout = _added_layout(model, family)
    parameters = {part.parameter: model.get_parameter(part.parameter) for part in layout.values()}
    for name, values in tensor_files.read(entries, layout, parameters, config.origin):
        parameters[name].detach().copy_(values)


def _frozen_tables_layout(model: Decoder, family: Family) -> Layout:
    layout = {}
    for name, place in _base_layout(model, family).items():
        if _is_table(place) and not model.get_parameter(place.parameter).requires_grad:
            module, _, kind = name.rpartition(".")
            has_rows = isinstance(model.get_submodule(place.parameter.partition(".")[0]), lora.PartlyTrainedTable)
            layout[f"{module}{_UNDER_ROWS}.{kind}" if has_rows else name] = place
    return layout


def writer(
    model: Decoder, family: Family, config: AdapterConfig, generation: dict[str, Any], with_tables: bool = False
) -> FolderWriter:
    """For what is trained and, `with_tables`, a frozen embedding and head that are not the base model's."""
    records = {ADAPTER_CONFIG_FILE: config.json, "generation_config.json": generation}
    kept = _frozen_tables_layout(model, family) if with_tables else {}
    frozen = {place.parameter: model.get_parameter(place.parameter).detach() for place in kept.values()}
    layout = adapter_layout(model, family) | kept
    if alias := family.adapter_alias:  # given names that it does not expect, peft only warns, and adapts nothing
        layout |= {name.replace(*alias): place for name, place in layout.items()}
    return FolderWriter(weights_file=ADAPTER_FILE, layout=layout, json_files=records, frozen=frozen)
