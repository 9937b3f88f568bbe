"""Adapter folders as peft reads and writes them."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, files
from nanotrain.formats import tensor_files
from nanotrain.formats.hub import ADAPTER_CONFIG_FILE, ADAPTER_FILE
from nanotrain.formats.layout import Layout, StoredModule, TensorSlice, stored_modules
from nanotrain.formats.tensor_files import FolderWriter
from nanotrain.model import Decoder, lora
from nanotrain.model.families.base import Family

ALL_LINEAR = "all-linear"
_PREFIX = "base_model.model."
_HEAD = "lm_head"  # peft goes by transformers' module, which is not always the stored name
_LARGEST_RANK = 1 << 14
_ONLY: dict[str, list[Any]] = {"peft_type": ["LORA"], "bias": ["none"], "init_lora_weights": [True, False, "gaussian"]}
_VARIANTS = ("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens")
_NOT_IMPLEMENTED = (*_VARIANTS, "modules_to_save", "lora_bias", "layer_replication", "target_parameters")


def _matches(name: str, patterns: str | Sequence[str]) -> bool:
    """peft's rule: a list holds endings after a dot, and a string is a regular expression for the whole name."""
    if isinstance(patterns, str):
        return patterns == ALL_LINEAR or bool(re.fullmatch(patterns, name))
    return any(name == ending or name.endswith(f".{ending}") for ending in patterns)


def _linears(model: Decoder, family: Family) -> list[StoredModule]:
    return [module for module in stored_modules(model, family) if module.rows]


def target_names(model: Decoder, family: Family, wanted: Sequence[str]) -> list[str]:
    linears = [module.name for module in _linears(model, family)]
    real = list(dict.fromkeys(linear.rpartition(".")[2] for linear in linears))
    if not wanted or list(wanted) == [ALL_LINEAR]:
        return real
    if unmatched := [name for name in wanted if not any(_matches(linear, [name]) for linear in linears)]:
        raise UserError(
            f"--lora-targets {' '.join(unmatched)} matches no linear layer in this model's blocks. "
            f"They are: {' '.join(real)}."
        )
    return list(wanted)


@dataclass(frozen=True)
class AdapterConfig:
    """An adapter_config.json that holds nothing but what is implemented."""

    json: dict[str, Any]
    origin: str

    @classmethod
    def new(cls, base: str, revision: str | None, targets: list[str], **settings: Any) -> "AdapterConfig":
        names = {"base_model_name_or_path": base, "revision": revision, "target_modules": targets}
        return cls({"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none", **names, **settings}, "the adapter")

    @classmethod
    def read(cls, folder: Path, origin: str) -> "AdapterConfig":
        raw = files.read_json(folder / ADAPTER_CONFIG_FILE)
        refused = [key for key, value in raw.items() if value and (key in _NOT_IMPLEMENTED or key.endswith("_config"))]
        refused += [f"{key} {raw[key]!r:.40}" for key, values in _ONLY.items() if raw.get(key, values[0]) not in values]
        if refused:
            raise UserError(f"{origin} uses {', '.join(refused)}, which is not implemented. Merge it with peft first.")
        if not isinstance(raw.get("base_model_name_or_path"), str) or not isinstance(raw.get("revision") or "", str):
            raise UserError(f"{origin} names no base model. Set base_model_name_or_path in {ADAPTER_CONFIG_FILE}.")
        return cls(raw, origin)

    def _for_module(self, key: str, patterns: str, name: str) -> Any:
        overrides = (self.json.get(patterns) or {}).items()
        return next((v for k, v in overrides if re.fullmatch(rf"(.*\.)?({k})", name)), self.json.get(key, 8))

    def _targets(self, model: Decoder, family: Family) -> list[lora.Target]:
        wanted, layers = self.json["target_modules"], self.json.get("layers_to_transform")
        layers = [layers] if isinstance(layers, int) else layers
        if wanted != ALL_LINEAR and any(_matches(name, wanted) for name in (family.modules["embedding"], _HEAD)):
            raise UserError(f"{self.origin} has LoRA on the embedding or head, which is not implemented.")
        targets = []
        for module in stored_modules(model, family):
            is_excluded = _matches(module.name, self.json.get("exclude_modules") or [])
            if not module.rows or not _matches(module.name, wanted) or is_excluded:
                continue
            if layers and int(module.ours.split(".")[1]) not in layers:
                continue
            rank = self._for_module("r", "rank_pattern", module.name)
            if type(rank) is not int or not 0 < rank <= _LARGEST_RANK:
                raise ValueError(f"the rank is {rank!r:.20}")
            alpha = self._for_module("lora_alpha", "alpha_pattern", module.name)
            scale = alpha / (math.sqrt(rank) if self.json.get("use_rslora") else rank)
            targets.append(lora.Target(name=module.name, linear=module.ours, rows=module.rows, rank=rank, scale=scale))
        return targets

    def rows(self, model: Decoder, family: Family) -> dict[str, list[int]]:
        """The trained token ids, by our name of their table."""
        wanted = self.json.get("trainable_token_indices") or {}
        wanted = wanted if isinstance(wanted, dict) else {family.modules["embedding"]: wanted}
        rows = {}
        for name, ids in wanted.items():
            are_known = all(type(id_) is int and 0 <= id_ < model.config.vocab_size for id_ in ids)
            if not are_known or len(set(ids)) < len(ids):
                raise ValueError("a trainable token index is repeated or outside the vocabulary")
            rows["head" if name in (_HEAD, family.modules["head"]) and model.head else "embedding"] = ids
        return rows

    def with_rows(self, model: Decoder, family: Family, ids: Sequence[int]) -> "AdapterConfig":
        old = self.rows(model, family)
        embedding = family.modules["embedding"].rpartition(".")[2]
        tables = {"embedding": embedding, "head": _HEAD} if model.head else {"embedding": embedding}
        rows = {name: sorted({*old.get(ours, ()), *ids}) for ours, name in tables.items()}
        value = rows if model.head else rows[embedding]
        return AdapterConfig(self.json | {"trainable_token_indices": value}, self.origin)

    def apply(self, model: Decoder, family: Family, seed: int) -> None:
        try:
            targets, rows = self._targets(model, family), self.rows(model, family)
            dropout = float(self.json.get("lora_dropout", 0))
            if not targets or not 0 <= dropout < 1:
                raise ValueError("lora_dropout is out of range" if targets else "target_modules matches nothing")
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError, re.error) as error:
            raise UserError(f"the adapter config of {self.origin} is not valid ({error}). Repair it.") from None
        lora.add_adapters(model, targets, dropout, seed)
        lora.train_rows(model, rows)


def adapter_layout(model: Decoder, family: Family) -> Layout:
    layout = {}
    heads = {module.name: module.heads for module in _linears(model, family)}
    for ours, module in model.named_modules():
        if isinstance(module, lora.Adapter):
            layout[f"{_PREFIX}{module.name}.lora_A.weight"] = TensorSlice(f"{ours}.a")
            layout[f"{_PREFIX}{module.name}.lora_B.weight"] = TensorSlice(f"{ours}.b", heads=heads[module.name])
        elif isinstance(module, lora.PartlyTrainedTable):
            name = _HEAD if ours == "head" else family.modules[ours]
            layout[f"{_PREFIX}{name}.token_adapter.trainable_tokens_delta"] = TensorSlice(f"{ours}.values")
    return layout


def load_adapter(model: Decoder, family: Family, folder: Path, config: AdapterConfig) -> None:
    if not (folder / ADAPTER_FILE).exists():
        raise UserError(f"{config.origin} has no {ADAPTER_FILE}. Pickled adapters can run code and are never loaded.")
    config.apply(model, family, seed=0)
    entries = tensor_files.read_headers(folder / ADAPTER_FILE)
    entries = {name: entry for name, entry in entries.items() if not (model.config.tied and f".{_HEAD}.token_" in name)}
    layout = adapter_layout(model, family)
    parameters = {part.parameter: model.get_parameter(part.parameter) for part in layout.values()}
    for name, values in tensor_files.read(entries, layout, parameters, config.origin):
        parameters[name].detach().copy_(values)


def writer(model: Decoder, family: Family, config: AdapterConfig, generation: dict[str, Any]) -> FolderWriter:
    """For what LoRA trains."""
    records = {ADAPTER_CONFIG_FILE: config.json, "generation_config.json": generation}
    return FolderWriter(weights_file=ADAPTER_FILE, layout=adapter_layout(model, family), json_files=records)
