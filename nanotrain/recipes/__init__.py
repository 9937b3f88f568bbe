"""Recipes: TOML files whose keys are flags, and whose [model] table is a config.json."""

import difflib
import os
import re
import tomllib
import types
import typing
from decimal import Decimal
from pathlib import Path
from typing import Any

from nanotrain.errors import UserError
from nanotrain.files import check_version

VERSION = 1
COUNTS = ("tokens", "data_tokens")  # may be written 334M or 1e9

_FOLDER = Path(__file__).parent
_COUNT = re.compile(r"(\d[\d_]{0,24}(?:\.\d{1,12})?(?:e\+?\d\d?)?)([kmbt]?)", re.IGNORECASE)
_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def built_in() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def parse_count(text: str) -> int | None:
    match = _COUNT.fullmatch(text)
    return int(Decimal(match[1].replace("_", "")) * 1000 ** " kmbt".index(match[2].lower() or " ")) if match else None


def of_size(size: str) -> str:
    """The recipe behind --size."""
    return str(_FOLDER / "sizes" / f"{size}.toml")


def read(name: str) -> dict[str, Any]:
    path = _FOLDER / f"{name}.toml" if name in built_in() else Path(name)
    if not os.path.isfile(path):
        raise UserError(f"there is no recipe {name}. Name a TOML file, or one of: {', '.join(built_in())}.")
    try:
        raw = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid TOML in UTF-8 ({error}). Repair it.") from None
    recipe = {key.replace("-", "_"): value for key, value in raw.items()}
    if len(recipe) < len(raw):
        raise UserError(f"{name} has a key twice, once with - and once with _. Remove one.")
    check_version(path, recipe.pop("version", VERSION), VERSION)
    return recipe


def _converted(value: Any, kind: Any) -> Any:
    """Raises a ValueError that says what was wanted."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif getattr(value, "shape", None) == ():  # numpy's numbers
        value = value.item()
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _converted(value, parts[0])
    if origin is typing.Literal:
        if value not in parts:
            raise ValueError(f"one of {', '.join(parts)}")
        return value
    if origin is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        if parts[-1] is not ... and len(items) != len(parts):
            raise ValueError(f"a list of {len(parts)}")
        return tuple(_converted(item, parts[0]) for item in items)
    if {kind, type(value)} == {int, float} and abs(value) < 1e19 and value % 1 == 0:
        return kind(value)
    if type(value) is not kind or (kind is str and "\0" in value):
        raise ValueError(_DESCRIPTIONS[kind])
    return value


def checked(key: str, value: Any, kind: Any, where: str = "") -> Any:
    """The value of a setting as its flag would give it."""
    try:
        return _converted((parse_count(value) or value) if key in COUNTS and isinstance(value, str) else value, kind)
    except ValueError as error:
        raise UserError(f"{where}{key} is {value!r:.60}, and must be {error}.") from None


def values_for(name: str, settings: type, also_known: type | None = None) -> dict[str, Any]:
    """The recipe as arguments of `settings`. Keys that only `also_known` has are passed over."""
    kinds, values = typing.get_type_hints(also_known or settings), {}
    for key, value in read(name).items():
        if key == "model" and isinstance(value, dict):
            if "vocab_size" not in kinds:
                raise UserError(f"the recipe {name} has a [model] table, so it is one for nanotrain.pretrain.")
            value = name  # --model takes a recipe for its shape
        if key not in kinds or key == "recipe":
            close = difflib.get_close_matches(key, kinds, 1)
            cure = f"Did you mean {close[0]}?" if close and close[0] != key else "See --help for this command's flags."
            if key.startswith(("lora", "template")) and "lora" not in kinds:
                cure = "It is one for nanotrain.finetune."
            raise UserError(f"the recipe {name} has the unknown key '{key:.60}'. {cure}")
        values[key] = checked(key, value, kinds[key], f"in the recipe {name}, ")
    return {key: value for key, value in values.items() if key in typing.get_type_hints(settings)}
