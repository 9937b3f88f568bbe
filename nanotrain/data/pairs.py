"""Recognises a row of preferences, and brings it into two conversations that have the same prompt."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nanotrain.common import UserError
from nanotrain.data import turns
from nanotrain.data.fields import Columns, Conversation, pair_columns
from nanotrain.data.readers.row import Row, plain_name
from nanotrain.data.turns import Message

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # of Anthropic's HH-RLHF


class Preference(NamedTuple):
    names: tuple[str, ...]  # of the fields that it was recognised by
    chosen: Conversation
    rejected: Conversation
    used: tuple[str, ...]  # further fields


def answer_columns(names: Collection[str], options: Mapping[str, str]) -> tuple[str, str] | None:
    """Those of the chosen and the rejected answer. `options` are a source's, and may name them."""
    if not options.keys() & {"chosen", "rejected"}:
        return pair_columns(names)
    chosen, rejected = (plain_name(options.get(side, side)) for side in ("chosen", "rejected"))
    return (chosen, rejected) if chosen in names and rejected in names else None


def _as_turns(value: Any, name: str, where: str) -> Any:
    """Text stays text."""
    if isinstance(value, str) and turns.holds_turns(f"[{value}]"):
        value = f"[{value}]"
    if isinstance(value, str) and turns.holds_turns(value):
        value = turns.as_list(value, name, where)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        is_turn = not {"role", "from"}.isdisjoint(map(plain_name, value[0]))
        return turns.as_messages(value, name, where) if is_turn else value
    is_turn = isinstance(value, dict) and not {"role", "from"}.isdisjoint(map(plain_name, value))
    return turns.as_messages([value], name, where) if is_turn else value


def _transcript(value: Any) -> list[Message] | None:
    if not isinstance(value, str) or not (first := _SPEAKER.match(value)) or first[1] != "Human":
        return None
    parts = _SPEAKER.split(value)[1:]
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return [{"role": role, "content": text} for role, text in zip(roles, parts[1::2], strict=True)]


def _is_whole_chat(value: Any) -> bool:
    return turns.holds_turns(value) and value[0]["role"] != "assistant"


def _side(row: Row, columns: Columns, own: str, other: str) -> tuple[tuple[str, ...], Conversation, tuple[str, ...]]:
    fields = {name: value for name, value in row.fields.items() if name != other}
    if isinstance(fields.get("input"), dict) and "messages" in fields["input"]:  # OpenAI's
        fields |= fields.pop("input")
    fields[own] = _as_turns(fields[own], own, row.where)
    as_response = replace(columns, response=own)
    has_prompt = as_response.usable(fields)
    if not has_prompt:
        fields[own] = _transcript(fields[own]) or fields[own]
    if _is_whole_chat(fields[own]):
        if fields[own][-1]["role"] != "assistant":
            raise UserError(f"{row.where}: {own} does not end with the assistant's answer. Repair it.")
        as_response = replace(columns, messages=own, prompt=None, response=None)
    elif not has_prompt:
        wanted = " and ".join(f"'{name}'" for name in columns.names) or "a prompt"
        raise UserError(
            f"{row.where}: expected {wanted} beside the two answers, or two whole chats; the columns are: "
            f"{', '.join(row.fields):.400}. Name the prompt with --prompt-column."
        )
    names, conversation, used = as_response.read(row._replace(fields=fields))
    assert isinstance(conversation, Conversation)
    return tuple(name for name in names if name != own), conversation, used


def _without_weight(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "weight"}


def _prompt_length(chosen: list[Message], rejected: list[Message], where: str) -> int:
    """The turns before the first in which they differ."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    differing = (at for at, (one, other) in enumerate(pairs) if _without_weight(one) != _without_weight(other))
    length = next(differing, min(len(chosen), len(rejected)) - 1)
    if any(messages[length]["role"] != "assistant" for messages in (chosen, rejected)):
        raise UserError(
            f"{where}: the chosen and the rejected chat differ in turn {length + 1}, before their answers. Give both "
            "the same prompt."
        )
    return length


def read(row: Row, columns: Columns, options: Mapping[str, str]) -> Preference:
    """Only what follows the prompt is scored."""
    if not (sides := answer_columns(row.fields, options)):
        wanted = " and ".join(options.get(side, side) for side in ("chosen", "rejected"))
        raise UserError(
            f"{row.where}: expected a pair, in the columns {wanted:.200}; the columns found are: "
            f"{', '.join(row.fields) or 'none':.400}. Name them with FILE#chosen=A,rejected=B."
        )
    names, chosen, used = _side(row, columns, *sides)
    _, rejected, _ = _side(row, columns, *reversed(sides))
    length = _prompt_length(chosen.messages, rejected.messages, row.where)
    prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in chosen.messages[:length]]
    chosen, rejected = (replace(side, messages=prompt + side.messages[length:]) for side in (chosen, rejected))
    return Preference((*names, *sides), chosen, rejected, used)
