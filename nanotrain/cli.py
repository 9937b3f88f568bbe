"""From a command line to flags, and from errors to one message."""

import dataclasses
import errno
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

from nanotrain import console, recipes, usage
from nanotrain.errors import Stopped, UserError
from nanotrain.resolve import resolve
from nanotrain.settings import Settings, flag


def _flags(kind: type[Settings], argv: Sequence[str]) -> dict[str, Any]:
    """The flags that were given, and no others."""
    import tyro

    names = {field.name for field in dataclasses.fields(kind)}
    arguments: list[str] = []
    given: list[str] = []
    for argument in argv:
        spelled, equals, value = argument.partition("=")
        name = spelled.removeprefix("--").replace("-", "_").removeprefix("no_")
        if argument.startswith("--") and name in names:
            if name in given and name in ("data", "eval_data", "lora_targets", "track"):
                raise UserError(f"{flag(name)} is given twice. Give it once, followed by all of its values.")
            given.append(name)
            prefix = spelled + equals
        else:
            prefix, value = "", argument
        count = recipes.parse_count(value) if given and given[-1] in recipes.COUNTS else None
        arguments.append(argument if count is None else f"{prefix}{count}")
    parsed = tyro.cli(kind, args=arguments, prog=f"nanotrain {kind.__name__.lower()}")
    return {name: getattr(parsed, name) for name in given}


def _explained(error: OSError) -> str:
    what = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "No space left" in what or "File too large" in what:
        return f"the disk is full ({what}). Earlier checkpoints are whole: free some space and run the command again."
    return f"{what}."


def main(kind: type[Settings], argv: Sequence[str] | None = None) -> int:
    """Runs nanotrain.jobs.<kind>, and returns the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        if usage.is_asked_for(kind, argv):
            print(usage.of_command(kind))
            return 0
        usage.check_spelling(kind, argv)
        settings = resolve(kind, _flags(kind, argv))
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
