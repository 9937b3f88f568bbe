"""Recognises a row from its fields, and brings it into one of two forms: text, or a conversation."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nanotrain.common import UserError
from nanotrain.data.readers.json_rows import parse_cell
from nanotrain.data.readers.row import LARGEST_ROW, Row, by_plain_name, plain_name, too_large

Message = dict[str, Any]  # role and content; perhaps context, tool_calls, or weight 0 for a turn that is not scored

_CONVERSATIONS = ("messages", "conversations", "conversation")
_RESPONSES = ("response", "output", "completion", "answer")
_PROMPTS = ("instruction", "prompt", "question", "input")
_CONTEXTS = ("context", "input", "question")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    where: str = field(default="the prompt", compare=False)


class Content(NamedTuple):
    names: tuple[str, ...]  # of the fields that it was recognised by
    value: str | Conversation
    used: tuple[str, ...] = ()  # further fields


def as_text(value: Any, name: str, where: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        parts = [by_plain_name(part.items(), where) for part in value]
        if other := next((part for part in parts if part.get("text") is None), None):
            raise UserError(f"{where}: {name} has a part of type {other.get('type')!r:.40}, not text. Remove it.")
        return "".join(as_text(part["text"], name, where) for part in parts)
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{where}: {name} should be text, and is {value!r:.60}. Convert it, or name another column.")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if len(text) > LARGEST_ROW:
        raise too_large(where)
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: {name} holds {text[error.start]!a}, half of a character. Remove it.") from None
    return text


def _check_characters(value: Any, name: str, where: str) -> None:
    as_text(json.dumps(value, ensure_ascii=False, default=str), name, where)


def _as_list(value: Any, name: str, where: str) -> list[Any]:
    if isinstance(value, str) and value.strip():
        value = parse_cell(value, name, where)
    if value and not isinstance(value, list):
        raise UserError(f"{where}: {name} should be a list, and is {value!r:.60}. Repair it.")
    return value or []


def _as_object(value: Any, name: str, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{where}: {name} should be an object, and is {value!r:.60}. Repair it.")
    return {key: item for key, item in by_plain_name(value.items(), where).items() if item is not None}


def _tool_call(value: Any, where: str) -> dict[str, Any]:
    call = _as_object(value, "a tool call", where)
    function = _as_object(call.get("function", call), "a tool call's function", where)
    if not isinstance(function.get("name"), str):
        raise UserError(f"{where}: a tool call has no name. Repair it.")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):  # as OpenAI writes them; templates would quote the string
        arguments = parse_cell(arguments, "a tool call's arguments", where)
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(value: Any, where: str) -> Message:
    turn = _as_object(value, "a turn", where)
    named = plain_name(turn.pop("role", None) or turn.pop("from", None))
    if named not in _ROLES:
        raise UserError(f"{where}: a turn has the role '{named:.40}'. Use system, user, assistant or tool.")
    content = turn.pop(next((key for key in ("content", "value", "text") if key in turn), ""), None)
    content = as_text(content, "a turn's content", where)
    calls = _as_list(turn.pop("tool_calls", None), "tool_calls", where)
    if "function_call" in turn:
        calls = [*calls, turn.pop("function_call")]
    if named == "function_call":
        called = parse_cell(content, "a function_call turn", where)
        calls, content = called if isinstance(called, list) else [called], ""
    if calls:
        turn["tool_calls"] = [_tool_call(call, where) for call in calls]
    if turn.get("weight", 1) not in (0, 1):
        raise UserError(f"{where}: a turn has the weight {turn['weight']!r:.20}. Use the number 0 or 1.")
    if turn:
        _check_characters(turn, "a turn", where)
    return {"role": _ROLES[named], "content": content, **turn}


def _exchange(prompt: Any, response: Any, where: str, context: str = "") -> list[Message]:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict) and "role" in prompt[0]:
        earlier = [_message(turn, where) | {"weight": 0} for turn in prompt]  # only the completion is scored
        answer = response if isinstance(response, list) else [{"role": "assistant", "content": response}]
        return earlier + [_message(turn, where) for turn in answer]
    return [
        {"role": "user", "content": as_text(prompt, "the prompt", where), **({"context": context} if context else {})},
        {"role": "assistant", "content": as_text(response, "the response", where)},
    ]


def _with_context_and_history(row: Row, prompt: str, response: str) -> tuple[list[Message], list[str]]:
    """The turns, and the further fields that went into them."""
    fields, where = {name: value for name, value in row.fields.items() if name not in (prompt, response)}, row.where
    if prompt == response:
        raise UserError(f"{where}: {prompt} would be both prompt and response. Name both of their columns.")
    contexts = {name: text for name in _CONTEXTS if (text := as_text(fields.get(name), name, where))}
    messages = _exchange(row.fields[prompt], row.fields[response], where, "\n\n".join(contexts.values()))
    history = fields.get("history")
    if isinstance(history, str) and not history.lstrip().startswith("["):  # prose that only shares the name
        return messages, list(contexts)
    for pair in reversed(_as_list(history, "history", where)):
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError(f"{where}: history should hold [prompt, response] pairs. Repair it.")
        messages = _exchange(pair[0], pair[1], where) + messages
    return messages, [*contexts, "history"]


@dataclass(frozen=True)
class Columns:
    """The columns that the user named, if any. With `text_only`, nothing but text is recognised."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    text_only: bool = False

    def __post_init__(self) -> None:
        if self.text and (self.prompt or self.response):
            raise UserError("--text-column trains on all of a text, and the other column flags on responses. Give one.")

    def recognise(self, names: Collection[str]) -> tuple[str, ...]:
        """(text,), (conversation,), (prompt, response), or nothing."""

        def first(chosen: str | None, usual: tuple[str, ...]) -> str | None:
            return next((name for name in ([plain_name(chosen)] if chosen else usual) if name in names), None)

        if not (self.text or self.text_only):
            prompt, response = first(self.prompt, _PROMPTS), first(self.response, _RESPONSES)
            if not (self.prompt or self.response) and (conversation := first(None, _CONVERSATIONS)):
                return (conversation,)
            if prompt and response:
                return prompt, response
            if self.prompt or self.response:
                return ()
        text = first(self.text, ("text",))
        return (text,) if text else ()

    def usable(self, names: Collection[str]) -> bool:
        return bool(self.recognise(names))

    def _unrecognised(self, row: Row) -> UserError:
        named = " and ".join(f"'{name}'" for name in (self.text, self.prompt, self.response) if name)
        if self.text_only:
            wanted, cure = named or "'text'", "--text-column"
        else:
            wanted = named or "messages, conversations, instruction and response, prompt and completion, or text"
            cure = "--prompt-column and --response-column, or --text-column"
        found = ", ".join(row.fields) or "none"
        return UserError(f"{row.where}: expected {wanted}; the columns found are: {found:.400}. Choose with {cure}.")

    def read(self, row: Row) -> Content:
        fields, where = row.fields, row.where
        if row.is_plain:
            return Content(("plain text",), fields["text"], ("text",))
        # A table that joins several forms has all their columns, and null where a row is of another.
        names = self.recognise([name for name in fields if fields[name] is not None]) or self.recognise(fields)
        if not names:
            raise self._unrecognised(row)
        if len(names) == 2:
            messages, used = _with_context_and_history(row, *names)
        elif self.text or names[0] not in _CONVERSATIONS:
            return Content(names, as_text(fields[names[0]], names[0], where))
        else:
            messages, used = [_message(turn, where) for turn in _as_list(fields[names[0]], names[0], where)], []

        def first(*usual: str) -> Any:
            used.extend(found := [name for name in usual if name not in names and fields.get(name)][:1])
            return fields[found[0]] if found else None

        if messages and messages[0]["role"] != "system" and (system := first("system", "system_prompt")):
            messages = [{"role": "system", "content": as_text(system, "system", where)}, *messages]
        if tools := _as_list(first("tools", "functions"), "tools", where):
            _check_characters(tools, "tools", where)
        return Content(names, Conversation(messages, tools or None, where), tuple(used))
