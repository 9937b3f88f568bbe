"""Brings text, turns and tool calls, however a file spells them, into the form that chat templates take."""

import ast
import contextlib
import json
import math
import re
from typing import Any

from nanotrain.common import UserError
from nanotrain.data import marks
from nanotrain.data.readers import json_rows
from nanotrain.data.readers.row import LARGEST_ROW, by_plain_name, plain_name, too_large

# role and content; perhaps context, reasoning_content, tool_calls, or weight 0 for a turn that is not scored
Message = dict[str, Any]

REASONINGS = ("reasoning_content", "reasoning", "thinking", "thought", "thoughts", "chain_of_thought")
_CONTENTS = ("content", "value", "text", "parts", "message")
_ARGUMENTS = ("arguments", "parameters", "args", "params", "input")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
_STARTS_AS_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


def _parsed(text: str, name: str, where: str) -> Any:
    """JSON inside a string or, as pandas writes lists into a CSV cell, Python's and numpy's spelling of it."""
    try:
        return json_rows.shallow(json_rows.DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(text.strip().replace("}\n {", "}, {"))
            return json_rows.shallow(json.loads(json.dumps(value)))
        raise UserError(f"{where}: {name} should hold JSON, and does not ({error}). Repair it.") from None


def _part_text(part: Any, name: str, where: str) -> str:
    if isinstance(part, str):
        return as_text(part, name, where)
    part = _as_object(part, f"a part of {name}", where)
    kind, key = plain_name(str(part.get("type", "text"))), next((key for key in _CONTENTS if key in part), None)
    if not key or not (key == "text" or kind.endswith("text")):
        raise UserError(f"{where}: {name} has a part of type {part.get('type')!r:.40}, not text. Remove it.")
    return as_text(part[key], name, where)


def as_text(value: Any, name: str, where: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(_part_text(part, name, where) for part in value)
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


def as_list(value: Any, name: str, where: str) -> list[Any]:
    if isinstance(value, str) and value.strip():
        value = _parsed(value, name, where)
    if value and not isinstance(value, list) and value == value:  # pandas writes an empty cell as NaN
        raise UserError(f"{where}: {name} should be a list, and is {value!r:.60}. Repair it.")
    return value if isinstance(value, list) else []


def _as_object(value: Any, name: str, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{where}: {name} should be an object, and is {value!r:.60}. Repair it.")
    return {key: item for key, item in by_plain_name(value.items(), where).items() if item is not None}


def _tool_call(value: Any, where: str) -> dict[str, Any]:
    call = _as_object(value, "a tool call", where)
    function = _as_object(call.get("function", call), "a tool call's function", where)
    if not isinstance(function.get("name"), str):
        raise UserError(f"{where}: a tool call has no name. Repair it.")
    given = [holder[key] for holder in (function, call) for key in _ARGUMENTS if holder.get(key)]
    others = sorted(key for key in function.keys() - {"name", "type", "index", "description"} if not key.endswith("id"))
    if not given and (unknown := [key for key in others if function[key]]):
        raise UserError(f"{where}: a tool call has no arguments, but has '{unknown[0]:.40}'. Call that key arguments.")
    arguments = given[0] if given else {}
    if isinstance(arguments, str):  # as OpenAI writes them; templates would quote the string
        arguments = _parsed(arguments, "a tool call's arguments", where)
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _without_null_properties(schema: Any, name: str = "") -> Any:
    """A data set that has been through Arrow gives every tool the properties of all the others, as null."""
    if not isinstance(schema, dict):
        return schema
    kept = {key: item for key, item in schema.items() if item is not None or name != "properties"}
    return {key: _without_null_properties(item, key) for key, item in kept.items()}


def as_tools(value: Any, where: str) -> list[Any]:
    tools = as_list(value, "tools", where)
    _check_characters(tools, "tools", where)
    return [_without_null_properties(_parsed(t, "a tool", where) if isinstance(t, str) else t) for t in tools]


def _split_parts(parts: list[Any], where: str) -> tuple[str, str]:
    """The content and the reasoning."""
    texts, thoughts = [], []
    for part in parts:
        fields = _as_object(part, "a part of a turn", where) if isinstance(part, dict) else {}
        if fields.get("type") in REASONINGS or fields.get("thought") is True:
            key = next((key for key in (*_CONTENTS, *REASONINGS) if key in fields), "")
            thoughts.append(as_text(fields.get(key), "a turn's reasoning", where))
        else:
            texts.append(_part_text(part, "a turn's content", where))
    return "".join(texts), "".join(thoughts)


def _message(value: Any, where: str) -> Message:
    turn = _as_object(value, "a turn", where)
    named = plain_name(str(turn.pop("role", None) or turn.pop("from", None)))
    if named not in _ROLES:
        raise UserError(f"{where}: a turn has the role '{named:.40}'. Use system, user, assistant or tool.")
    calls = as_list(turn.pop("tool_calls", None), "tool_calls", where)
    calls = [*calls, *(turn.pop(key) for key in ("function_call", "tool_call") if key in turn)]
    reasonings = [as_text(turn.pop(key), key, where) for key in REASONINGS if isinstance(turn.get(key), str | list)]
    key = next((key for key in _CONTENTS if key in turn), "")
    if not key and not calls and (other := [k for k in turn.keys() - {"name", "id"} if isinstance(turn[k], str)]):
        raise UserError(f"{where}: a turn has no content, but has '{min(other):.40}'. Call the turn's text content.")
    content = turn.pop(key, None)
    if isinstance(content, list):
        content, thoughts = _split_parts(content, where)
        reasonings.append(thoughts)
    content = as_text(content, "a turn's content", where)
    if named == "function_call":
        called = _parsed(content, "a function_call turn", where)
        calls, content = called if isinstance(called, list) else [called], ""
    if turn and marks.is_switched_off(turn, where):
        turn["weight"] = 0
    if calls:
        turn["tool_calls"] = [_tool_call(call, where) for call in calls]
    if any(reasonings):
        turn["reasoning_content"] = "\n\n".join(dict.fromkeys(filter(None, reasonings)))
    if turn:
        _check_characters(turn, "a turn", where)
    return {"role": _ROLES[named], "content": content, **turn}


def as_messages(value: Any, name: str, where: str) -> list[Message]:
    return [_message(turn, where) for turn in as_list(value, name, where)]


def holds_turns(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_STARTS_AS_TURNS.match(value)) and value.rstrip().endswith("]")
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and not {"role", "from"}.isdisjoint(value[0])
    )


def answered(earlier: list[Message], response: Any, where: str) -> list[Message]:
    """Only the response is scored. It may be text, or turns, which may repeat the earlier ones."""
    if holds_turns([response]):
        response = [response]
    turns = response if holds_turns(response) else [{"role": "assistant", "content": response}]
    later = as_messages(turns, "the response", where)
    if later[: len(earlier)] == earlier:
        later = later[len(earlier) :]
    return [message | {"weight": 0} for message in earlier] + later
