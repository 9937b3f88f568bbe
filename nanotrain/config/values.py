"""One setting, as people type it on a command line, in a recipe or in Python."""

import codecs
import math
import os
import re
import tomllib
import typing
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, did_you_mean, validation
from nanotrain.config.settings import Settings, flag

COUNTS = ("tokens", "data_tokens")  # may be written 334M or 1e9
_COUNT = re.compile(r"(\d[\d_]{0,24}(?:\.\d{1,12})?(?:e\+?\d\d?)?)([kmbt]?)", re.IGNORECASE)
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
PATHS = ("data", "eval_data", "model", "tokenizer", "template", "recipe", "out", "choices", "schema", "teacher")
_COLUMNS = ("prompt", "response", "text", "messages", "chosen", "rejected")
SOURCE_OPTIONS = (*_COLUMNS, "marks", "split", "encoding", "format", "sheet")
_FORMATS = ("text", "json", "csv", "tsv")


def _normalized(name: str, value: Any, label: str) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif getattr(value, "shape", None) == ():  # numpy's numbers
        value = value.item()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e19:
        return int(value)  # 1e3 is a number of steps too
    if not isinstance(value, str):
        return value
    if "\0" in value:
        raise UserError(f"{label} holds a zero byte. Remove it.")
    if name in COUNTS and (count := _COUNT.fullmatch(value)):
        return int(Decimal(count[1].replace("_", "")) * _MULTIPLES[count[2].lower()])
    return os.path.expanduser(value) if name in PATHS else value  # no shell has expanded a ~ in a recipe


def setting(kind: type[Settings], name: str, value: Any, label: str) -> Any:
    """The value, checked, and as its field of `kind` holds it. `label` names it in a message."""
    field_type = kind.flags()[name].type
    if typing.get_origin(field_type) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return validation.checked([_normalized(name, item, label) for item in items], field_type, label)
    return validation.checked(_normalized(name, value, label), field_type, label)


def unknown(kind: type[Settings], name: str, spell: Callable[[str], str] = flag) -> UserError:
    other_names = tomllib.loads(Path(__file__).with_name("other_names.toml").read_text(encoding="utf-8"))
    known = list(kind.flags())
    if spell is flag and name.startswith("no_"):  # the nearest name alone would be the opposite of what was meant
        known = [f"no_{key}" for key, field in kind.flags().items() if field.type in (bool, bool | None)]
    cure = did_you_mean(other_names.get(name, name), known, spell, cutoff=0.7)
    cure = cure or f"`nanotrain {kind.command()} --help` lists them all."
    return UserError(f"{kind.command()} has no {spell(name):.60}. {cure}")


def _split_weight(text: str) -> tuple[str, float | None]:
    name, at, weight = text.rpartition("@")
    if not at or os.path.exists(text):
        return text, None
    try:
        value = float(weight.removesuffix("%"))
    except ValueError:
        return text, None
    if not (math.isfinite(value) and 1e-9 <= value <= 1e15):
        raise UserError(f"the weight in {text} must be a positive number. To leave a source out, remove it.")
    return name, value


def checked_encoding(name: str) -> str:
    try:
        "a".encode(name)  # refuses codecs that are not for text
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise UserError(f"there is no encoding '{name:.40}'. Use a name such as utf-8, cp1252 or shift-jis.") from None


def split_source(text: str) -> tuple[str, dict[str, str], float | None]:
    """The name, options and weight in a.csv#prompt=question,response=answer@2."""
    name, weight = _split_weight(text)
    match = None if os.path.exists(name) else re.fullmatch(r"(.*?)#([\w-]+=.*)", name)
    if not match:
        return name, {}, weight
    options = {}
    for option in re.split(r"[,#] *(?=[\w-]+=)", match[2]):
        key, _, value = option.partition("=")
        key = re.sub("[-_]column$", "", key.lower())
        if key not in SOURCE_OPTIONS or key in options or not value:
            raise UserError(f"{text} has the option '{option}'. Give a value, once, to: {', '.join(SOURCE_OPTIONS)}.")
        if key == "format" and value not in _FORMATS:
            raise UserError(f"{text} names the format '{value}'. Use one of: {', '.join(_FORMATS)}.")
        options[key] = checked_encoding(value) if key == "encoding" else value
    name, weight = (match[1], weight) if weight else _split_weight(match[1])
    return name, options, weight
