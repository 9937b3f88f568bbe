"""Brings text, turns and tool calls, however a file spells them, into the form that chat templates take."""

import ast
import contextlib
import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from nanotrain.common import UserError
from nanotrain.data.chat import marks
from nanotrain.data.read import json_rows
from nanotrain.data.read.row import LARGEST_ROW, by_plain_name, plain_name, too_large
from nanotrain.data.read.table_rows import UnknownText

# role and content; perhaps context, reasoning_content, tool_calls, or weight 0 for a turn that is not scored
Message = dict[str, Any]

REASONINGS: tuple[str, ...] = ("reasoning_content", "reasoning", "thinking", "thought", "thoughts", "chain_of_thought")
REASONINGS += ("reasoning_text", "reasoning_trace", "reasoning_details", "thinking_content", "thinking_blocks")
REASONINGS += ("think", "cot", "complex_cot")
_CONTENTS = ("content", "value", "text", "parts", "message")
_ARGUMENTS = ("arguments", "parameters", "args", "params", "input")
_CALLS = ("tool_calls", "function_calls", "function_call", "tool_call", "tool_use")
_RESULTS = ("tool_result", "function_response", "tool_response", "function_call_output")
_USUAL_SPELLING = {marks.bare_name(key): key for key in (*REASONINGS, *_CALLS, *_RESULTS, "tool_call_id")}
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", *_CALLS], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", *_RESULTS], "tool"),
}
_REASONING_MODE = re.compile(r"true|false|on|off|yes|no|[01]|(en|dis)abled|none|low|medium|high", re.IGNORECASE)
_STARTS_AS_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


def _parsed(text: str, name: str, where: str) -> Any:
    """JSON inside a string or, as pandas writes lists into a CSV cell, Python's and numpy's spelling of it."""
    try:
        return json_rows.shallow(json_rows.DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(text.strip().replace("}\n {", "}, {"))
            return json_rows.shallow(json.loads(json.dumps(value)))
        cure = "Repair it, or leave its column out with --ignore-columns."
        raise UserError(f"{where}: {name} should hold JSON, and does not ({error}). {cure}") from None


def _text_key(part: dict[str, Any]) -> str | None:
    """Where a part has its text. An object such as {"text": "Paris", "label": "LOC"} is data, and no part."""
    key = next((key for key in _CONTENTS if key in part), None)
    if "type" in part:
        return key if plain_name(str(part["type"])).endswith("text") else None
    return key if part.keys() - {"thought", "thoughtsignature", "cache_control"} == {key} else None


def _part_text(part: Any, name: str, where: str) -> str:
    if isinstance(part, str):
        return as_text(part, name, where)
    part = _as_object(part, f"a part of {name}", where)
    if marks.is_switched_off(part, False, where):
        raise UserError(f"{where}: a part of {name} is switched off, and only whole turns can be. Remove that mark.")
    if key := _text_key(part):
        return as_text(part[key], name, where)
    if "type" in part:
        raise UserError(f"{where}: {name} has a part of type {part['type']!r:.40}, not text. Remove it.")
    raise UserError(f"{where}: {name} should be text, and holds {part!r:.60}. Convert it, or name another column.")


def as_text(value: Any, name: str, where: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        return "".join(_part_text(part, name, where) for part in value)
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{where}: {name} should be text, and is {value!r:.60}. Convert it, or name another column.")
    if isinstance(value, UnknownText):
        raise UserError(f"{where}: {name} is {value:.60}, in a format that cannot be read. Save the sheet as CSV.")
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
        value = _parsed(value, name, where)
    if value and not isinstance(value, list) and value == value:  # pandas writes an empty cell as NaN
        raise UserError(f"{where}: {name} should be a list, and is {value!r:.60}. Repair it.")
    return value if isinstance(value, list) else []


def _as_object(value: Any, name: str, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{where}: {name} should be an object, and is {value!r:.60}. Repair it.")
    fields = by_plain_name(value.items(), where).items()
    return {_USUAL_SPELLING.get(key, key): item for key, item in fields if item is not None}


def as_reasoning(value: Any, where: str) -> str:
    """Text, steps, or the blocks in which an API returns it. A mode, such as "on", is none."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, (as_reasoning(item, where) for item in value)))
    if isinstance(value, dict):
        fields = _as_object(value, "the reasoning", where)
        key = next((key for key in (*_CONTENTS, *REASONINGS, "summary") if isinstance(fields.get(key), str | list)), "")
        if key or "type" in fields or not fields:  # a typed block without text is encrypted
            return as_reasoning(fields.get(key), where)
    text = as_text(value, "the reasoning", where)
    return "" if _REASONING_MODE.fullmatch(text) else text


def as_tool_calls(value: Any, where: str) -> list[dict[str, Any]]:
    """One call or several, each perhaps as JSON in a string."""
    if isinstance(value, str) and value.strip():
        value = _parsed(value, "a tool call", where)
    calls = [value] if value and isinstance(value, dict) else _as_list(value, "tool_calls", where)
    _check_characters(calls, "a tool call", where)
    return [_tool_call(_parsed(call, "a tool call", where) if isinstance(call, str) else call, where) for call in calls]


def _tool_call(value: Any, where: str) -> dict[str, Any]:
    call = _as_object(value, "a tool call", where)
    if isinstance(call.get("function"), str):
        call["name"] = call.pop("function")
    function = _as_object(call.get("function", call), "a tool call's function", where)
    if not isinstance(function.get("name"), str):
        raise UserError(f"{where}: a tool call has no name. Repair it.")
    given = [holder[key] for holder in (function, call) for key in _ARGUMENTS if holder.get(key)]
    others = {key for key, item in (call | function).items() if item and not key.endswith("id")}
    if not given and (unknown := sorted(others - {"name", "function", "type", "index", "description"})):
        raise UserError(f"{where}: a tool call has no arguments, but has '{unknown[0]:.40}'. Call that key arguments.")
    arguments = given[0] if given else {}
    if isinstance(arguments, str):  # as OpenAI writes them; templates would quote the string
        arguments = _parsed(arguments, "a tool call's arguments", where) or {}
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):  # dumped twice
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
    tools = _as_list(value, "tools", where)
    _check_characters(tools, "tools", where)
    return [_without_null_properties(_parsed(t, "a tool", where) if isinstance(t, str) else t) for t in tools]


def as_text_or_json(value: Any, name: str, where: str) -> str:
    """A list or an object, such as a tool's result or a question's choices, is written as JSON."""
    is_parts = isinstance(value, list) and value and all(isinstance(part, dict) and _text_key(part) for part in value)
    if isinstance(value, list | dict) and not is_parts:
        value = json.dumps(value, ensure_ascii=False, default=str)
    return as_text(value, name, where)


def _result(part: dict[str, Any], where: str) -> Message:
    content = as_text_or_json(part.get("content", part.get("response")), "a tool's result", where)
    names = {"name": part.get("name"), "tool_call_id": part.get("tool_use_id", part.get("id"))}
    return {"role": "tool", "content": content} | {
        key: as_text(name, key, where) for key, name in names.items() if name
    }


@dataclass
class _Parts:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)

    def add(self, part: Any, where: str) -> None:
        """Anthropic's parts have a type, and Gemini's one key that names it."""
        fields = _as_object(part, "a part of a turn", where) if isinstance(part, dict) else {}
        kind = fields.get("type") or next((key for key in (*_CALLS, *_RESULTS) if key in fields), "")
        if kind in REASONINGS or fields.get("thought") is True:
            self.thoughts.append(as_reasoning(fields, where))
        elif kind in _CALLS:
            self.calls += as_tool_calls(fields.get(kind, fields), where)
        elif kind in _RESULTS:
            self.results.append(_result(_as_object(fields.get(kind, fields), "a tool's result", where), where))
        else:
            self.texts.append(_part_text(part, "a turn's content", where))


def _messages(value: Any, where: str) -> list[Message]:
    """The turn, after any results of tools that it carries."""
    turn, parts = _as_object(value, "a turn", where), _Parts()
    turn = _as_object(turn.pop("additional_kwargs", {}), "additional_kwargs", where) | turn  # LangChain's
    named = plain_name(str(turn.pop("role", None) or turn.pop("from", None) or turn.pop("type", "")))
    if not named:
        raise UserError(f"{where}: a turn has no role, but has {', '.join(turn):.80}. Give it a role and a content.")
    if named not in _ROLES:
        raise UserError(f"{where}: a turn has the role '{named:.40}'. Use system, user, assistant or tool.")
    spellings = [as_tool_calls(turn.pop(key), where) for key in _CALLS if key in turn]
    parts.calls += next(filter(None, spellings), [])
    reasonings = [as_reasoning(turn.pop(k), where) for k in REASONINGS if isinstance(turn.get(k), str | list | dict)]
    key = next((key for key in _CONTENTS if key in turn), "")
    if not key and named in _CALLS and not parts.calls:  # an item of OpenAI's Responses API, as is an `output`
        turn, key = {"content": turn}, "content"
    elif not key and named in _RESULTS and "output" in turn:
        key = "output"
    if not key and not parts.calls and (other := [k for k in turn.keys() - {"name", "id"} if isinstance(turn[k], str)]):
        raise UserError(f"{where}: a turn has no content, but has '{min(other):.40}'. Call the turn's text content.")
    content, given_calls = turn.pop(key, None), list(parts.calls)
    if named in _CALLS:
        parts.calls += as_tool_calls(content, where)
    elif _ROLES[named] == "tool" and not _carries_results(content):
        parts.texts.append(as_text_or_json(content, "a tool's result", where))
    elif isinstance(content, list):
        for part in content:
            parts.add(part, where)
    else:
        parts.texts.append(as_text(content, "a turn's content", where))
    if turn and marks.is_switched_off(turn, _ROLES[named] == "assistant", where):
        turn["weight"] = 0
    if parts.calls:
        turn["tool_calls"] = given_calls or parts.calls  # LangChain has them in both places
    if any(reasonings := [*reasonings, "".join(parts.thoughts)]):
        turn["reasoning_content"] = "\n\n".join(dict.fromkeys(filter(None, reasonings)))
    if turn:
        _check_characters(turn, "a turn", where)
    message = {"role": _ROLES[named], "content": "".join(parts.texts), **turn}
    if parts.results and not message["content"]:
        return parts.results
    return [*parts.results, message]


def _carries_results(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content and isinstance(content[0], dict) else {}
    return any(_USUAL_SPELLING.get(marks.bare_name(str(key))) in _RESULTS for key in (first.get("type"), *first))


def as_messages(value: Any, name: str, where: str) -> list[Message]:
    columns = list(value.values()) if isinstance(value, dict) else []  # as a Sequence of `datasets` stores turns
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        value = [dict(zip(value, turn, strict=True)) for turn in zip(*columns, strict=True)]
    messages: list[Message] = []
    for message in (message for turn in _as_list(value, name, where) for message in _messages(turn, where)):
        if messages and messages[-1].get("channel") == "analysis" and message["role"] == "assistant":  # gpt-oss's
            message["reasoning_content"] = messages.pop()["content"]
        messages.append(message)
    return messages


def holds_turns(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_STARTS_AS_TURNS.match(value)) and value.rstrip().endswith("]")
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def answered(earlier: list[Message], response: Any, where: str) -> list[Message]:
    """Only the response is scored. It may be text, or turns, which may repeat the earlier ones."""
    if holds_turns([response]):
        response = [response]
    turns = response if holds_turns(response) else [{"role": "assistant", "content": response}]
    later = as_messages(turns, "the response", where)
    if later[: len(earlier)] == earlier:
        later = later[len(earlier) :]
    return [message | {"weight": 0} for message in earlier] + later


def exchange(prompt: Any, response: Any, where: str, context: str = "") -> list[Message]:
    """Either may be text or turns."""
    if holds_turns(prompt):
        return answered(as_messages(prompt, "the prompt", where), response, where)
    asked = {"role": "user", "content": as_text(prompt, "the prompt", where)}
    if context:
        asked["context"] = context
    if isinstance(response, list) and holds_turns(response):
        later = as_messages(response, "the response", where)
        return later if later[0]["role"] != "assistant" else [asked, *later]
    return [asked, {"role": "assistant", "content": as_text(response, "the response", where)}]


def as_history(value: Any, where: str) -> list[Message]:
    """Turns, or pairs of a prompt and its response."""
    if holds_turns(value):
        return as_messages(value, "history", where)
    pairs = _as_list(value, "history", where)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise UserError(f"{where}: history should hold [prompt, response] pairs. Repair it.")
    return [message for prompt, response in pairs for message in exchange(prompt, response, where)]
