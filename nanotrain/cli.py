"""From a command line to settings (defaults, then the recipe, then flags), and from errors to one message."""

import dataclasses
import errno
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import tyro

from nanotrain import console, recipes
from nanotrain.errors import Stopped, UserError
from nanotrain.settings import LENGTHS, Finetune, Prepare, Pretrain, Settings, Tokenizing, flag

S = TypeVar("S", bound=Settings)

_PATHS = ("data", "eval_data", "model", "tokenizer", "template", "recipe", "out")
_WITHOUT_DATA = {Pretrain: "python-stdlib", Finetune: "smollm2-examples"}


def _flags(kind: type[Settings], argv: Sequence[str]) -> dict[str, Any]:
    """The flags that were given, and no others."""
    names = {field.name for field in dataclasses.fields(kind)}
    arguments: list[str] = []
    given: list[str] = []
    for argument in argv:
        spelled, equals, value = argument.partition("=")
        name = spelled.removeprefix("--").replace("-", "_").removeprefix("no_")
        if argument.startswith("--") and name in names:
            if name in given and name in ("data", "eval_data", "lora_targets"):
                raise UserError(f"{flag(name)} is given twice. Give it once, followed by all of its values.")
            given.append(name)
            prefix = spelled + equals
        else:
            prefix, value = "", argument
        count = recipes.parse_count(value) if given and given[-1] in recipes.COUNTS else None
        arguments.append(argument if count is None else f"{prefix}{count}")
    parsed = tyro.cli(kind, args=arguments, prog=f"python -m nanotrain.{kind.__name__.lower()}")
    return {name: getattr(parsed, name) for name in given}


def _with_home(values: dict[str, Any]) -> dict[str, Any]:
    """No shell has expanded the ~ in a recipe, in quotes or after an = sign."""
    paths = {name: value for name, value in values.items() if name in _PATHS and value}
    expand = os.path.expanduser
    return values | {name: expand(v) if isinstance(v, str) else tuple(map(expand, v)) for name, v in paths.items()}


def resolve(kind: type[S], flags: dict[str, Any]) -> S:
    name = _with_home(flags).get("recipe") or (None if flags.get("data") else _WITHOUT_DATA.get(kind))
    values = recipes.values_for(name, kind, Pretrain if kind is Prepare else None) if name else {}
    if flags.keys() & LENGTHS:
        values = {key: value for key, value in values.items() if key not in LENGTHS}
    if flags.get("lora") is False:
        values = {key: value for key, value in values.items() if "lora" not in key}
    if name == _WITHOUT_DATA[Finetune] and flags.get("lora"):
        values["lr"] = 1e-3
    settings = kind(**_with_home(values | flags | ({"recipe": name} if name else {})))
    settings.from_recipe = frozenset(values.keys() - flags.keys())
    settings.check()
    if isinstance(settings, Tokenizing) and not settings.data:
        raise UserError("there is no data. Name files, folders or Hub data sets with --data.")
    return settings


def _explained(error: OSError) -> str:
    what = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "No space left" in what or "File too large" in what:
        return f"the disk is full ({what}). Earlier checkpoints are whole: free some space and run the command again."
    return f"{what}."


def main(kind: type[Settings], argv: Sequence[str] | None = None) -> int:
    """Runs nanotrain.jobs.<kind>, and returns the exit status."""
    try:
        settings = resolve(kind, _flags(kind, sys.argv[1:] if argv is None else argv))
        importlib.import_module(f"nanotrain.jobs.{kind.__name__.lower()}").run(settings)
        return 0
    except Stopped as stop:
        return stop.status
    except KeyboardInterrupt:
        console.say("\nInterrupted.")
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit would complain
        return 141
    except UserError as error:
        message = str(error)
    except OSError as error:
        message = _explained(error)
    console.say(f"error: {message}")
    return 2
