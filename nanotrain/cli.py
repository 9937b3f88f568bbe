"""From a command line to flags, and from errors to one message."""

import argparse
import dataclasses
import errno
import functools
import importlib
import os
import re
import sys
import typing
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from nanotrain.common import Stopped, UserError, console
from nanotrain.config import values
from nanotrain.config.resolve import resolve
from nanotrain.config.settings import COMMANDS, GROUPS, POSITIONAL, Settings, flag, name_of

_PLACEHOLDERS = {int: "N", float: "X", str: "TEXT"}
_VALUE = "\0"  # marks an argument that is no flag, whatever it starts with


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.replace(_VALUE, ''):.300}. See `{self.prog} --help`.")


class _Once(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, items: Any, option_string: str | None = None) -> None:
        if hasattr(namespace, self.dest):
            raise UserError(f"{flag(self.dest)} is given twice. Give it once, followed by all of its values.")
        setattr(namespace, self.dest, items)


def _from_text(text: str, kind: Any, is_optional: bool) -> Any:
    text = text.removeprefix(_VALUE)
    try:
        return None if is_optional and text == "None" else kind(text)
    except ValueError:
        return text  # it may be a count such as 1B; if not, checking it gives the message


def _syntax(kind: Any) -> dict[str, Any]:
    """How argparse reads a flag of this type."""
    parts, syntax = typing.get_args(kind), dict[str, Any]()
    is_optional = type(None) in parts
    if typing.get_origin(kind) is tuple:
        syntax = {"nargs": "*", "action": _Once} if parts[-1] is ... else {"nargs": len(parts)}
    item = parts[0] if syntax or is_optional else kind
    if item is bool:
        return {"action": argparse.BooleanOptionalAction}
    choices = typing.get_args(item)
    convert = functools.partial(_from_text, kind=str if choices else item, is_optional=is_optional)
    return syntax | {"type": convert, "metavar": "|".join(choices) or _PLACEHOLDERS[item]}


def _help(field: dataclasses.Field[Any]) -> str:
    text, default = field.metadata["help"], field.default
    if default is dataclasses.MISSING:
        return f"{text} Required."
    if default is None or default is False or default == ():
        return text
    shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
    return f"{text} [{'on' if default is True else shown}]"


def _parser(kind: type[Settings]) -> _Parser:
    parser = _Parser(
        prog=f"nanotrain {kind.command()}",
        usage="%(prog)s RUN... [flags]" if kind.flags().keys() & POSITIONAL else "%(prog)s [flags]",
        description=kind.__doc__,
        argument_default=argparse.SUPPRESS,  # so that only the flags that were given come back
        allow_abbrev=False,
    )
    groups, types = {title: parser.add_argument_group(title) for title in GROUPS}, typing.get_type_hints(kind)
    for name, field in kind.flags().items():
        group, required = groups[field.metadata["group"]], field.default is dataclasses.MISSING
        if name in POSITIONAL:
            convert = _syntax(types[name])["type"]
            group.add_argument(name, help=_help(field), nargs="*", default=[], type=convert, metavar="RUN")
        else:
            group.add_argument(flag(name), help=_help(field), required=required, **_syntax(types[name]))
    return parser


def _respelled(kind: type[Settings], argv: Sequence[str]) -> Iterator[str]:
    """argparse takes neither --batch_size, --data=a b nor a value such as ->, and does not suggest a flag."""
    for argument in argv:
        option, equals, value = argument.partition("=")
        if not re.fullmatch(r"--\w[\w-]*", option):
            yield from [] if argument == "--" else [_VALUE + argument]
        elif name_of(option).removeprefix("no_") not in kind.flags():
            raise values.unknown(kind, name_of(option))
        else:
            yield option.replace("_", "-")
            yield from [_VALUE + value] if equals else []


def _explained(error: OSError) -> str:
    what = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or "No space left" in what or "File too large" in what:
        return f"the disk is full ({what}). Earlier checkpoints are whole: free some space and run the command again."
    return f"{what}."


def run(command: str, argv: Sequence[str] | None = None) -> int:
    """Runs nanotrain.jobs.<command>, and returns the exit status."""
    kind, argv = COMMANDS[command], sys.argv[1:] if argv is None else argv
    console.use_utf8()
    try:
        if "-h" in argv or "--help" in argv:
            _parser(kind).print_help()
            return 0
        given = vars(_parser(kind).parse_intermixed_args(list(_respelled(kind, argv))))
        flags = {name: values.setting(kind, name, value, flag(name)) for name, value in given.items()}
        settings = resolve(kind, flags)
        importlib.import_module(f"nanotrain.jobs.{command}").run(settings)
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
