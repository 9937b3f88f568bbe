"""Recipes: TOML files whose keys are flags, and whose [model] table is a config.json."""

import os
import tomllib
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, did_you_mean, files
from nanotrain.config.settings import Prepare, Pretrain, Settings
from nanotrain.config.values import setting

VERSION = 1
FOLDER = Path(__file__).parent
DEFAULT_SHAPE = "python-stdlib"


def built_in() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def of_size(size: str) -> str:
    """The name of the recipe behind --size."""
    return f"builtin:{size}"


def built_in_path(name: str) -> Path | None:
    sizes = {of_size(path.stem): path for path in FOLDER.glob("sizes/*.toml")}
    return FOLDER / f"{name}.toml" if name in built_in() else sizes.get(name)


def is_recipe(model: str, recipe: str | None) -> bool:
    """Whether --model names a recipe, for its shape."""
    return model == recipe or model.endswith(".toml") or bool(built_in_path(model))


def is_shape(model: str | None, recipe: str | None) -> bool:
    """Whether --model names a shape to train from scratch, rather than weights."""
    return not model or is_recipe(model, recipe) or model.endswith(".json") or os.path.isfile(model)


def read(name: str) -> dict[str, Any]:
    path = built_in_path(name) or Path(name)
    if not os.path.isfile(path):
        raise UserError(f"there is no recipe {name}. Name a TOML file, or one of: {', '.join(built_in())}.")
    try:
        raw = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid TOML in UTF-8 ({error}). Repair it.") from None
    recipe = {key.replace("-", "_"): value for key, value in raw.items()}
    if len(recipe) < len(raw):
        raise UserError(f"{name} has a key twice, once with - and once with _. Remove one.")
    files.check_version(path, recipe.pop("version", VERSION), VERSION)
    return recipe


def values_for(name: str, kind: type[Settings]) -> dict[str, Any]:
    """The recipe as arguments of `kind`. prepare takes pretrain's recipes, and passes over what is for training."""
    written_for = Pretrain if kind is Prepare else kind
    known, values = written_for.flags().keys() - {"recipe"}, {}
    for key, value in read(name).items():
        if key == "model" and isinstance(value, dict):
            if written_for is not Pretrain:
                raise UserError(f"the recipe {name} has a [model] table, so it is one for nanotrain.pretrain.")
            value = name  # --model takes a recipe for its shape
        if key not in known:
            cure = did_you_mean(key, known) or "See --help for this command's flags."
            if key.startswith(("lora", "template")) and "lora" not in known:
                cure = "It is one for nanotrain.finetune."
            raise UserError(f"the recipe {name} has the unknown key '{key:.60}'. {cure}")
        values[key] = setting(written_for, key, value, f"in the recipe {name}, {key}")
    return {key: value for key, value in values.items() if key in kind.flags()}
