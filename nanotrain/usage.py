"""--help, from the docstrings in settings.py, and the answer to a flag that does not exist."""

import ast
import dataclasses
import difflib
import inspect
import itertools
import shutil
import textwrap
import types
import typing
from collections.abc import Sequence
from typing import Any

from nanotrain import settings
from nanotrain.errors import UserError
from nanotrain.settings import Settings, flag

GROUPS = {
    "What to run": "recipe size model revision prompt system data out dry_run json",
    "Export": "merge gguf dtype",
    "LoRA": "lora lora_rank lora_alpha lora_dropout lora_targets rslora base_precision",
    "Data": "template text_column prompt_column response_column parse_special_tokens tokenizer vocab_size data_tokens "
    "eval_data eval_fraction",
    "Length": "steps epochs tokens minutes extend batch_size grad_accum seq_len",
    "Sampling": "max_new_tokens temperature top_k top_p",
    "Optimizer and randomness": "optimizer lr embedding_lr schedule warmup betas weight_decay clip seed",
    "Hardware": "device threads precision fp8_backend fp8_scaling state_precision recompute pass_tokens compile shard",
    "Saving and reporting": "eval_every save_every save_minutes keep stop_after_minutes log_every sample_prompt track",
    "Uploading": "push public",
}
_PLACEHOLDERS = {int: "N", float: "X", str: "TEXT"}


def _docstrings(kind: type[Settings]) -> dict[str, str]:
    classes = {
        node.name: node for node in ast.parse(inspect.getsource(settings)).body if isinstance(node, ast.ClassDef)
    }
    bodies = (classes[base.__name__].body for base in reversed(kind.__mro__[:-1]))
    return {
        ast.unparse(node.target): ast.literal_eval(after.value)
        for body in bodies
        for node, after in itertools.pairwise(body)
        if isinstance(node, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _placeholder(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return "|".join(parts)
    if origin is tuple:
        return f"{_placeholder(parts[0])} ..." if parts[-1] is ... else " ".join(map(_placeholder, parts))
    return _placeholder(parts[0]) if origin in (types.UnionType, typing.Union) else _PLACEHOLDERS[kind]


def _entry(field: dataclasses.Field[Any], text: str, width: int) -> str:
    default: Any = field.default
    if field.type is bool:
        heading = f"{flag(field.name)}, {flag('no_' + field.name)}" if default else flag(field.name)
    else:
        heading = f"{flag(field.name)} {_placeholder(field.type)}"
    if default is dataclasses.MISSING:
        text += " Required."
    elif default not in (None, ()) and default is not False:
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else "on" if default is True else default
        text += f" [{shown}]"
    body = textwrap.fill(text, width, initial_indent=" " * 28, subsequent_indent=" " * 28, break_on_hyphens=False)
    return f"  {heading:<26}{body[28:]}" if len(heading) < 25 else f"  {heading}\n{body}"


def of_command(kind: type[Settings]) -> str:
    fields, texts = {field.name: field for field in dataclasses.fields(kind)}, _docstrings(kind)
    width = max(60, min(120, shutil.get_terminal_size((120, 0)).columns))
    parts = [f"usage: nanotrain {kind.__name__.lower()} [flags]", textwrap.fill(kind.__doc__ or "", width)]
    for title, names in GROUPS.items():
        if entries := [_entry(fields[name], texts[name], width) for name in names.split() if name in fields]:
            parts.append("\n".join([f"{title}:", *entries]))
    return "\n\n".join(parts)


def _in_a_flags_place(kind: type[Settings], argv: Sequence[str]) -> list[str]:
    """Leaves out what directly follows a flag that takes a value."""
    takes_value = {flag(field.name) for field in dataclasses.fields(kind) if field.type is not bool}
    return [item for before, item in itertools.pairwise(["", *argv]) if before.replace("_", "-") not in takes_value]


def is_asked_for(kind: type[Settings], argv: Sequence[str]) -> bool:
    return bool({"-h", "--help"} & set(_in_a_flags_place(kind, argv)))


def unknown(kind: type[Settings], name: str, spell: typing.Callable[[str], str] = flag) -> UserError:
    names = [field.name for field in dataclasses.fields(kind)]
    close = difflib.get_close_matches(_ELSEWHERE.get(name, name), names, 1, 0.7)
    cure = (
        f"Did you mean {spell(close[0])}?" if close else f"`nanotrain {kind.__name__.lower()} --help` lists them all."
    )
    return UserError(f"{kind.__name__.lower()} has no {spell(name):.60}. {cure}")


_ELSEWHERE = {  # what transformers, peft and TRL call them
    "learning_rate": "lr",
    "output_dir": "out",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "gradient_checkpointing": "recompute",
    "max_length": "seq_len",
    "model_name_or_path": "model",
    "dataset_name": "data",
    "save_steps": "save_every",
    "eval_steps": "eval_every",
    "logging_steps": "log_every",
    "warmup_ratio": "warmup",
    "push_to_hub": "push",
    "bf16": "precision",
    "fp16": "precision",
    "r": "lora_rank",
}


def check_spelling(kind: type[Settings], argv: Sequence[str]) -> None:
    names = {field.name for field in dataclasses.fields(kind)}
    for item in _in_a_flags_place(kind, argv):
        name = item.partition("=")[0].removeprefix("--").replace("-", "_")
        if item.startswith("--") and name and name.removeprefix("no_") not in names:
            raise unknown(kind, name)
