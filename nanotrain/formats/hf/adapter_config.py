"""What an adapter_config.json means to peft, and so to us."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, files, validation
from nanotrain.formats.hf.hub import ADAPTER_CONFIG_FILE
from nanotrain.formats.hf.tensor_files import StoredModule, stored_modules
from nanotrain.model import Decoder, lora
from nanotrain.model.families.base import HEAD, Family

ALL_LINEAR = "all-linear"
_LARGEST_RANK = 1 << 14
_ONLY: dict[str, list[Any]] = {"peft_type": ["LORA"], "bias": ["none"], "init_lora_weights": [True, False, "gaussian"]}
_VARIANTS = ("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens")
_NOT_IMPLEMENTED = (*_VARIANTS, "lora_bias", "layer_replication", "target_parameters")
_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_TYPES = {"modules_to_save": list[str] | None, "trainable_token_indices": list[int] | dict[str, list[int]] | None}


def _matches(name: str, patterns: str | Sequence[str]) -> bool:
    """peft's rule: a list holds endings after a dot, and a string is a regular expression for the whole name."""
    if isinstance(patterns, str):
        return patterns == ALL_LINEAR or bool(re.fullmatch(patterns, name))
    return any(name == ending or name.endswith(f".{ending}") for ending in patterns)


def _linears(model: Decoder, family: Family) -> list[StoredModule]:
    return [module for module in stored_modules(model, family) if module.rows]


def table_names(family: Family) -> dict[str, str]:
    """peft's names for our two tables."""
    return {"embedding": family.modules["embedding"], "head": HEAD}


def target_names(model: Decoder, family: Family, wanted: Sequence[str]) -> list[str]:
    linears = [module.name for module in _linears(model, family)]
    real = list(dict.fromkeys(linear.rpartition(".")[2] for linear in linears))
    if not wanted:
        return [name for name in real if name not in family.untargeted]
    if list(wanted) == [ALL_LINEAR]:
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
        if raw.get("task_type") in _OTHER_TASKS:
            raise UserError(f"{origin} has the task_type {raw['task_type']}. Choose an adapter that writes text.")
        for key, kind in _TYPES.items():
            validation.parsed(raw.get(key), kind, f"{key} in the adapter config of {origin}", "Repair it.")
        if not isinstance(raw.get("base_model_name_or_path"), str) or not isinstance(raw.get("revision") or "", str):
            raise UserError(f"{origin} names no base model. Set base_model_name_or_path in {ADAPTER_CONFIG_FILE}.")
        return cls(raw, origin)

    def changed(self, **keys: Any) -> "AdapterConfig":
        return AdapterConfig(self.json | keys, self.origin)

    @property
    def _modules_to_save(self) -> list[str]:
        return self.json.get("modules_to_save") or []

    def saves(self, module: str) -> bool:
        """Whether modules_to_save names this module, or one that holds it."""
        return any(f".{saved}." in f".{module}." for saved in self._modules_to_save)

    @property
    def _keeps_tie(self) -> bool:
        names_table = any(name.rpartition(".")[2] in ("embed_tokens", HEAD) for name in self._modules_to_save)
        return bool(self.json.get("ensure_weight_tying")) and names_table

    def saved_tables(self, family: Family, tied: bool) -> set[str]:
        """Our names of the tables that are trained whole. `tied` is the base model's."""
        saved = {ours for ours, name in table_names(family).items() if self.saves(name)}
        return {"embedding", "head"} if tied and self._keeps_tie else saved

    def unties(self, family: Family) -> bool:
        """Whether peft gives the head of a tied model other values than its embedding."""
        if self.saved_tables(family, tied=True):
            return not self._keeps_tie
        rows = self.listed_rows(family)
        return "head" in rows and rows["head"] != rows.get("embedding")

    def _for_module(self, key: str, patterns: str, name: str) -> Any:
        overrides = (self.json.get(patterns) or {}).items()
        return next((v for k, v in overrides if re.fullmatch(rf"(.*\.)?({k})", name)), self.json.get(key, 8))

    def _targets(self, model: Decoder, family: Family) -> list[lora.Target]:
        wanted, layers = self.json["target_modules"], self.json.get("layers_to_transform")
        layers = [layers] if isinstance(layers, int) else layers
        tables = [name for name in table_names(family).values() if not self.saves(name)]
        if wanted != ALL_LINEAR and any(_matches(name, wanted) for name in tables):
            raise UserError(f"{self.origin} has LoRA on the embedding or head, which is not implemented.")
        targets = []
        for module in stored_modules(model, family):
            is_excluded = _matches(module.name, self.json.get("exclude_modules") or []) or self.saves(module.name)
            if not module.rows or not _matches(module.name, wanted) or is_excluded:
                continue
            if layers and not module.ours.startswith(tuple(f"blocks.{index}." for index in layers)):
                continue
            rank = self._for_module("r", "rank_pattern", module.name)
            if type(rank) is not int or not 0 < rank <= _LARGEST_RANK:
                raise ValueError(f"the rank is {rank!r:.20}")
            alpha = self._for_module("lora_alpha", "alpha_pattern", module.name)
            scale = alpha / (math.sqrt(rank) if self.json.get("use_rslora") else rank)
            targets.append(lora.Target(name=module.name, linear=module.ours, rows=module.rows, rank=rank, scale=scale))
        return targets

    def listed_rows(self, family: Family) -> dict[str, list[int]]:
        """trainable_token_indices, by our name of each table."""
        listed = self.json.get("trainable_token_indices") or {}
        if not isinstance(listed, dict):
            return {"embedding": listed}
        rows = {}
        for name, ids in listed.items():
            if name in (HEAD, family.modules["head"]):
                rows["head"] = ids
            elif _matches(family.modules["embedding"], [name]):
                rows["embedding"] = ids
            else:
                raise UserError(
                    f"{self.origin} has trainable_token_indices for {name!r:.40}, which is neither the embedding nor "
                    "the head. Merge it with peft first."
                )
        return rows

    def rows(self, model: Decoder, family: Family) -> dict[str, list[int]]:
        """The trained token ids of each table that `model` has."""
        rows = self.listed_rows(family)
        for table, ids in rows.items():
            if not all(0 <= id_ < model.config.vocab_size for id_ in ids) or len(set(ids)) < len(ids):
                raise ValueError("a trainable token index is repeated or outside the vocabulary")
            if table in self.saved_tables(family, model.config.tied):
                raise ValueError(f"the {table} is in both modules_to_save and trainable_token_indices")
        return {table: ids for table, ids in rows.items() if ids and getattr(model, table)}

    def tables_for_rows(self, family: Family, tied: bool) -> list[str]:
        """Those in which peft could train more rows. Rows of a tied embedding would tie the head to it again."""
        tables = ["embedding", "head"]
        if tied:
            tables = ["head"] if self.unties(family) else ["embedding"]
        return [table for table in tables if table not in self.saved_tables(family, tied)]

    def with_rows(self, base: Decoder, family: Family, ids: Sequence[int]) -> "AdapterConfig":
        """`base` is the model without the adapter."""
        tied, rows = base.config.tied, self.listed_rows(family)
        tables = self.tables_for_rows(family, tied)
        if not tables:
            return self
        rows |= {table: sorted({*rows.get(table, ()), *ids}) for table in tables}
        if tied and tables == ["embedding"]:
            return self.changed(trainable_token_indices=rows["embedding"])
        if tied and rows["head"] == rows.get("embedding"):  # peft would tie tables whose lists are equal
            rows["head"].reverse()
        names = {table: name.rpartition(".")[2] for table, name in table_names(family).items()}
        return self.changed(trainable_token_indices={names[table]: ids for table, ids in rows.items()})

    def _saved_modules(self, model: Decoder, family: Family) -> dict[str, list[bool]]:
        """For each of our modules, whether modules_to_save names each of the stored ones that it fuses."""
        tables, saved = self.saved_tables(family, model.config.tied), defaultdict(list)
        for module in stored_modules(model, family):
            is_table = module.ours in table_names(family)
            saved[module.ours].append(module.ours in tables if is_table else self.saves(module.name))
        return saved

    def check_trainable(self, model: Decoder, family: Family) -> None:
        if any(any(parts) and not all(parts) for parts in self._saved_modules(model, family).values()):
            raise UserError(
                f"{self.origin} has some of q, k and v, or one of gate and up, in its modules_to_save, and here they "
                "can only be trained together. Merge it with `nanotrain export --merge`, and fine-tune the result."
            )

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
        lora.train_whole(model, [name for name, parts in self._saved_modules(model, family).items() if all(parts)])
