"""nanotrain/keywords.pyi and docs/flags.md follow from the settings: `python tests/test_keywords.py` writes them."""

import collections
import types
import typing
from pathlib import Path

from nanotrain import cli
from nanotrain.config import settings, values

STUB = Path(settings.__file__).parents[1] / "keywords.pyi"
PAGE = Path(__file__).parents[1] / "docs/flags.md"
PAGE_HEAD = """# Flags

This page is generated from the settings. Defaults are in brackets, and `--no-NAME` turns a switch off."""
HEAD = '''"""The flags as keywords, for type checkers and editors. `python tests/test_keywords.py` writes this file."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict
'''
CLASSES = {  # with their settings, and the flags that are parameters of their own or only for the command
    "Pretrain": (settings.Pretrain, {"data", "eval_data"}),
    "Trainer": (settings.Finetune, {"model", *settings.ONLY_FOR_RUNS}),
    "Finetune": (settings.Finetune, {"data", "eval_data"}),
    "Sampling": (settings.Generate, settings.Generate.flags().keys() - set(settings.SAMPLING)),
    "Load": (settings.Generate, {"model", *settings.ONLY_FOR_COMMAND}),
    "Evaluate": (settings.Evaluate, {"model", "data", "json"}),
    "Export": (settings.Export, {"model", "data"}),
}
ALSO = {  # what Python may give in place of what a command line does
    **dict.fromkeys(values.PATHS, " | PathLike[str]"),
    **dict.fromkeys(values.COUNTS, " | float | str"),
    **dict.fromkeys(["reward", "loss"], " | Callable[..., Any]"),
    "schema": " | PathLike[str] | dict[str, Any] | type",
    "choices": " | PathLike[str] | Sequence[str]",
}


def spelled(kind, also):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return f"Literal[{', '.join(map(repr, parts))}]".replace("'", '"')
    if origin is tuple:
        item = spelled(parts[0], also)
        return f"{item} | Sequence[{item}]" if parts[-1] is ... else f"Sequence[{item}]"
    return spelled(parts[0], also) if origin in (typing.Union, types.UnionType) else kind.__name__ + also


def stub():
    lines = [HEAD]
    for name, (kind, others) in CLASSES.items():
        hints = typing.get_type_hints(kind)
        lines.append(f"class {name}Keywords(TypedDict, total=False):")
        lines += [f"    {f}: {spelled(hints[f], ALSO.get(f, ''))} | None" for f in kind.flags() if f not in others]
        lines.append("")
    return "\n".join(lines)


def flags_page():
    """A flag whose help differs between commands has a row for each."""
    groups = {title: collections.defaultdict(list) for title in settings.GROUPS}
    for command, kind in settings.COMMANDS.items():
        hints = typing.get_type_hints(kind)
        for name, field in kind.flags().items():
            choices = cli._syntax(hints[name]).get("metavar", "")
            shown = name if name in settings.POSITIONAL else settings.flag(name)
            shown += " " + choices.replace("|", "/") if "|" in choices else ""
            groups[field.metadata["group"]][shown, cli._help(field)].append(command)
    lines = [PAGE_HEAD]
    for title, rows in groups.items():
        lines.append(f"\n## {title}\n\n| Flag | Commands | Meaning |\n|---|---|---|")
        lines += [f"| `{shown}` | {', '.join(rows[shown, text])} | {text} |" for shown, text in sorted(rows)]
    return "\n".join(lines) + "\n"


def test_the_stub_and_the_page_are_up_to_date():
    assert STUB.read_text() == stub() and PAGE.read_text() == flags_page()


if __name__ == "__main__":
    STUB.write_text(stub())
    PAGE.write_text(flags_page())
