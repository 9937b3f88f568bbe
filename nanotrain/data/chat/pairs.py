"""Recognises a row of preferences, and brings it into two conversations that have the same prompt."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nanotrain.common import UserError
from nanotrain.data.chat import turns
from nanotrain.data.chat.fields import Columns, Conversation, pair_columns
from nanotrain.data.chat.turns import Message
from nanotrain.data.read.row import Row, plain_name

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


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and not {"role", "from"}.isdisjoint(map(plain_name, value))


def _as_turns(value: Any, name: str, where: str) -> Any:
    """Text stays text."""
    if isinstance(value, str) and turns.holds_turns(f"[{value}]"):
        with contextlib.suppress(UserError):  # an answer in JSON may well have a key called "from"
            found = turns.as_messages(f"[{value}]", name, where)
            return found if found[0]["role"] == "assistant" and found[0]["content"] else value
    if _is_turn(value):
        value = [value]
    is_list = isinstance(value, list) and bool(value) and _is_turn(value[0])
    return turns.as_messages(value, name, where) if is_list or turns.holds_turns(value) else value


def _transcript(value: Any) -> list[Message] | None:
    if not isinstance(value, str) or not (first := _SPEAKER.match(value)) or first[1] != "Human":
        return None
    parts = _SPEAKER.split(value)[1:]
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return [{"role": role, "content": text} for role, text in zip(roles, parts[1::2], strict=True)]


def _is_whole_chat(value: Any) -> bool:
    return turns.holds_turns(value) and value[0]["role"] != "assistant"


def _prompt_turns(prompt: list[Message], answers: Sequence[Any], name: str, where: str) -> list[Message]:
    """Without a last turn that repeats one of the answers, or only opens one."""
    if prompt[-1]["role"] != "assistant":
        return prompt
    texts = [answer[-1]["content"] if turns.holds_turns(answer) else str(answer) for answer in answers]
    if prompt[-1]["content"].strip() not in ("", *map(str.strip, texts)):
        raise UserError(f"{where}: {name} ends with an answer that is neither of the pair's. Remove that turn.")
    return prompt[:-1]


def _side(row: Row, columns: Columns, own: str, other: str) -> tuple[tuple[str, ...], Conversation, tuple[str, ...]]:
    """Reads the row as if the column `own` held its only answer. Returns what `Columns.read` does."""
    where, left_out = row.where, (own, other, *turns.REASONINGS)  # one reasoning cannot be that of both answers
    fields = {name: value for name, value in row.fields.items() if name not in left_out}
    if isinstance(fields.get("input"), dict) and "messages" in fields["input"]:  # OpenAI's
        fields |= fields.pop("input")
    as_response, as_chat = replace(columns, response=own), replace(columns, messages=own, prompt=None, response=None)
    name = next(iter(as_response.recognise([*fields, own])), None)  # of the prompt
    answer, rival = (_as_turns(row.fields[side], side, where) for side in (own, other))
    prompt = name and (_transcript(fields[name]) or _as_turns(fields[name], name, where))
    if not name:
        answer, rival = _transcript(answer) or answer, _transcript(rival) or rival
        if _is_whole_chat(rival) and not _is_whole_chat(answer):
            answer = turns.answered(rival[:-1], answer, where)

    if _is_whole_chat(answer):
        if answer[-1]["role"] != "assistant":
            raise UserError(f"{where}: {own} does not end with the assistant's answer. Repair it.")
        if prompt and turns.holds_turns(prompt) and prompt[0]["role"] == "system" and answer[0]["role"] != "system":
            answer = [prompt[0], *answer]
    elif not name:
        wanted = f"{columns.wanted or 'a prompt'} beside the two answers, or two whole chats"
        raise row.lacks(wanted, "Name the prompt with --prompt-column")
    elif prompt and turns.holds_turns(prompt):
        if isinstance(answer, str) and _transcript(fields[name]):
            answer = answer.lstrip()
        fields[name] = _prompt_turns(prompt, (answer, rival), name, where)
    reader = as_chat if _is_whole_chat(answer) else as_response
    names, conversation, used = reader.read(row._replace(fields=fields | {own: answer}))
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
        raise row.lacks(f"a pair, in the columns {wanted:.200}", "Name them with FILE#chosen=A,rejected=B")
    names, chosen, used = _side(row, columns, *sides)
    _, rejected, _ = _side(row, columns, *reversed(sides))
    length = _prompt_length(chosen.messages, rejected.messages, row.where)
    prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in chosen.messages[:length]]
    chosen, rejected = (replace(side, messages=prompt + side.messages[length:]) for side in (chosen, rejected))
    return Preference((*names, *sides), chosen, rejected, used)
