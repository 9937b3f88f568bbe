"""From flags to settings: the defaults, then the recipe, then --size, then the flags."""

import contextlib
import os
from pathlib import Path
from typing import Any, TypeVar

from nanotrain import recipes
from nanotrain.errors import UserError
from nanotrain.files import read_json
from nanotrain.settings import LENGTHS, Finetune, Prepare, Pretrain, Settings, Tokenizing

S = TypeVar("S", bound=Settings)

_PATHS = ("data", "eval_data", "model", "tokenizer", "template", "recipe", "out")
_WITHOUT_DATA = {Pretrain: "python-stdlib", Finetune: "smollm2-examples"}
# What built-in recipes said in release 0.1, whose runs go on as they began.
_IN_RELEASE_1: dict[str, dict[str, Any]] = {
    "python-stdlib": {"optimizer": "adamw", "lr": 3e-3},
    "llama-guanaco": {"state_precision": "fp32"},
}


def _with_home(values: dict[str, Any]) -> dict[str, Any]:
    """No shell has expanded the ~ in a recipe, in quotes or after an = sign."""
    paths = {name: value for name, value in values.items() if name in _PATHS and value}
    expand = os.path.expanduser
    return values | {name: expand(v) if isinstance(v, str) else tuple(map(expand, v)) for name, v in paths.items()}


def _is_from_release_1(out: Path) -> bool:
    for path in (out / "run.json", *out.glob("checkpoints/step-*/state.json")):
        with contextlib.suppress(UserError, KeyError, TypeError):
            record = read_json(path)
            return "state_precision" not in record.get("run", record)["identity"]
    return False


def _is_meant_as_before(name: str, flags: dict[str, Any]) -> bool:
    """Whether the flags were chosen for what the recipe said then, or go only with that."""
    if name == "llama-guanaco":
        return bool(flags.get("lora")) or flags.get("optimizer") == "muon"
    usual = "adamw" if flags.keys() & {"model", "lr", "shard", "state_precision"} else "muon"
    return "size" not in flags and flags.get("optimizer", usual) == "adamw"


def _recipe_values(kind: type[Settings], name: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    also_known = Pretrain if kind is Prepare else None
    values = recipes.values_for(name, kind, also_known) if name else {}
    out = Path(flags.get("out") or f"runs/{name}")
    if name in _IN_RELEASE_1 and kind is not Prepare and (_is_meant_as_before(name, flags) or _is_from_release_1(out)):
        values |= _IN_RELEASE_1[name]
    if size := flags.get("size", values.get("size")):
        if "model" in flags and "size" in flags:
            raise UserError("--size and --model each choose the model. Give one.")
        sized = recipes.values_for(recipes.of_size(size), kind, also_known)
        values = values | sized if "size" in flags else sized | values
    if flags.keys() & LENGTHS:
        values = {key: value for key, value in values.items() if key not in LENGTHS}
    if flags.get("lora") is False:
        values = {key: value for key, value in values.items() if "lora" not in key}
    if name == _WITHOUT_DATA[Finetune] and flags.get("lora"):
        values["lr"] = 1e-3
    return values


def resolve(kind: type[S], flags: dict[str, Any]) -> S:
    flags = _with_home(flags)
    name = flags.get("recipe") or (None if flags.get("data") else _WITHOUT_DATA.get(kind))
    values = _with_home(_recipe_values(kind, name, flags))
    settings = kind(**values | flags | ({"recipe": name} if name else {}))
    settings.from_recipe, settings.from_flags = frozenset(values.keys() - flags.keys()), frozenset(flags)
    settings.check()
    if isinstance(settings, Tokenizing) and not settings.data:
        raise UserError("there is no data. Name files, folders or Hub data sets with --data.")
    return settings
