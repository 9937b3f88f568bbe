"""Recognises a row from its fields, and brings it into one of two forms: text, or a conversation."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nanotrain.common import UserError
from nanotrain.data import turns
from nanotrain.data.readers.row import Row, plain_name
from nanotrain.data.turns import Message, as_text

_CONVERSATIONS = ("messages", "conversations", "conversation")
_RESPONSES = ("response", "output", "completion", "answer")
_PROMPTS = ("instruction", "prompt", "question", "input")
_CONTEXTS = ("context", "input", "question")
_ABOUT_A_TEXT = re.compile(  # the last word of a column that nobody would want predicted
    r"(.*_)?((u?u)?ids?|idx|index|number|ur[li]|link|source|domain|dump|meta(data)?|date|time(stamp)?|year|at|title"
    r"|author|lang(uage)?|language_score|length|len|count|size|tokens|words|file(name)?|path|split|licen[cs]e|hash)"
    r"|unnamed:_\d+|_.*|(n|num)_.*|"
)
_LABEL = re.compile(r"(labels?|class|category|intent|target)(_(ids?|idx|index|number))?")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
_SYSTEMS_IN_CAMEL_CASE = tuple(name.replace("_", "") for name in _SYSTEMS[1:])
_ROW_NAME = "|".join((*_CONVERSATIONS, *_PROMPTS))
_ROWS_IN_A_TEXT = re.compile(rf'\s*(\[?\s*\{{\s*"({_ROW_NAME})"\s*:|(---\s+)?(\w+:\s+)?- ({_ROW_NAME}):\s)')


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    where: str = field(default="the prompt", compare=False)


class Content(NamedTuple):
    names: tuple[str, ...]  # of the fields that it was recognised by
    value: str | Conversation
    used: tuple[str, ...] = ()  # further fields


def _exchange(prompt: Any, response: Any, where: str, context: str = "") -> list[Message]:
    if turns.holds_turns(prompt):
        return turns.answered(turns.as_messages(prompt, "the prompt", where), response, where)
    asked = {
        "role": "user",
        "content": as_text(prompt, "the prompt", where),
        **({"context": context} if context else {}),
    }
    if isinstance(response, list) and turns.holds_turns(response):
        later = turns.as_messages(response, "the response", where)
        return later if later[0]["role"] != "assistant" else [asked, *later]
    return [asked, {"role": "assistant", "content": as_text(response, "the response", where)}]


def _with_context_and_history(row: Row, prompt: str, response: str) -> tuple[list[Message], list[str]]:
    """The turns, and the further fields that went into them."""
    fields, where = {name: value for name, value in row.fields.items() if name not in (prompt, response)}, row.where
    if prompt == response:
        raise UserError(f"{where}: {prompt} would be both prompt and response. Name both of their columns.")
    contexts = {name: text for name in _CONTEXTS if name in fields and (text := as_text(fields[name], name, where))}
    messages = _exchange(row.fields[prompt], row.fields[response], where, "\n\n".join(contexts.values()))
    history = fields.get("history")
    if isinstance(history, str) and not history.lstrip().startswith("["):  # prose that only shares the name
        return messages, list(contexts)
    if turns.holds_turns(history):
        return turns.as_messages(history, "history", where) + messages, [*contexts, "history"]
    for pair in reversed(turns.as_list(history, "history", where)):
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError(f"{where}: history should hold [prompt, response] pairs. Repair it.")
        messages = _exchange(pair[0], pair[1], where) + messages
    return messages, [*contexts, "history"]


def _refuse_pair(row: Row) -> None:
    if row.fields.get("chosen") and row.fields.get("rejected"):
        has_prompt = any(name in row.fields for name in _PROMPTS + _CONVERSATIONS)
        option = "response" if has_prompt else "messages" if turns.holds_turns(row.fields["chosen"]) else "text"
        raise UserError(
            f"{row.where} is a preference pair, of chosen and rejected, and there is no objective for pairs. To learn "
            f"the chosen answers alone, write FILE#{option}=chosen."
        )


@dataclass(frozen=True)
class Columns:
    """The columns that the user named, if any. With `text_only`, nothing but text is recognised."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    text_only: bool = False
    messages: str | None = None

    def __post_init__(self) -> None:
        if self.text and (self.prompt or self.response or self.messages):
            raise UserError("--text-column trains on all of a text, and the other column flags on responses. Give one.")
        if self.text_only and (self.prompt or self.response or self.messages):
            raise UserError("pretraining takes text, not prompts and responses. Name one column, with #text=NAME.")

    @property
    def names(self) -> list[str]:
        return [name for name in (self.text, self.messages, self.prompt, self.response) if name]

    def of(self, options: Mapping[str, str]) -> "Columns":
        """Those of a source that names its own, or else these."""
        if self.text_only and options.get("marks", "none") != "none":
            raise UserError("pretraining takes every row, whatever its #marks. Remove the bad rows from the file.")
        own = {name: options[name] for name in ("text", "prompt", "response", "messages") if name in options}
        return Columns(text_only=self.text_only, **own) if own else self

    def recognise(self, names: Collection[str]) -> tuple[str, ...]:
        """(text,), (conversation,), (prompt, response), or nothing."""

        def first(chosen: str | None, usual: tuple[str, ...]) -> str | None:
            return next((name for name in ([plain_name(chosen)] if chosen else usual) if name in names), None)

        if not (self.text or self.text_only):
            conversation = first(self.messages, _CONVERSATIONS)
            if conversation and not (self.prompt or self.response):
                return (conversation,)
            prompt = conversation if self.messages else first(self.prompt, _PROMPTS + _CONVERSATIONS)
            if prompt and (response := first(self.response, _RESPONSES)):
                return prompt, response
            if self.names:
                return ()
        text = first(self.text, ("text",))
        return (text,) if text else ()

    def usable(self, names: Collection[str]) -> bool:
        return bool(self.recognise(names))

    def _unrecognised(self, row: Row) -> UserError:
        named = " and ".join(f"'{name}'" for name in self.names)
        if self.text_only:
            wanted, cure = named or "'text'", "--text-column, or for one source with FILE#text=NAME"
        else:
            wanted = named or "messages, conversations, instruction and response, prompt and completion, or text"
            cure = "--prompt-column and --response-column, or --text-column; for one source, FILE#prompt=A,response=B"
        found = ", ".join(row.fields) or "none"
        cure += ". FILE#format=text reads it as prose" if ".txt, line" in row.where else ""
        return UserError(f"{row.where}: expected {wanted}; the columns found are: {found:.400}. Choose with {cure}.")

    def check_has_no_labels(self, row: Row, unused: Collection[str]) -> None:
        """A `text` that was not asked for by name may be only the prompt."""
        if self.text or not unused:
            return
        _refuse_pair(row)
        for name, value in row.fields.items():
            is_about = not _LABEL.fullmatch(name) and (_ABOUT_A_TEXT.fullmatch(name) or isinstance(value, dict))
            if name in unused and value not in (None, "") and not is_about:
                raise UserError(
                    f"{row.where} has {name:.60} beside its text, and it would not be learned. To predict it, add "
                    f"--prompt-column text --response-column {name:.60}; for the text alone, add --text-column text."
                )

    def check_holds_no_rows(self, row: Row, text: str) -> None:
        """JSON that was dumped twice, and YAML, would be learned with their keys and quotes."""
        if not self.text and _ROWS_IN_A_TEXT.match(text):
            raise UserError(
                f"{row.where} would be learned as one text, but holds rows in YAML or quoted JSON: {text!r:.60}. Save "
                f"them as JSON lines; for the text as it is, write FILE#{'format' if row.is_plain else 'text'}=text."
            )

    def _names_in(self, fields: Mapping[str, Any]) -> tuple[str, ...]:
        """A table that joins several forms has all their columns, and nothing where a row is of another. But Alpaca's
        `text` repeats the other columns, and is no row of its own where the response is empty."""
        filled = [name for name in fields if fields[name] not in (None, "")]
        names = self.recognise(filled)
        if not names or (names == ("text",) and any(name in filled for name in _PROMPTS)):
            return self.recognise(fields)
        return names

    def read(self, row: Row) -> Content:
        fields, where = row.fields, row.where
        if row.is_plain:
            return Content(("plain text",), fields["text"], ("text",))
        names = self._names_in(fields)
        if not names:
            if not self.names and not self.text_only:
                _refuse_pair(row)
            raise self._unrecognised(row)
        if len(names) == 1 and (self.text or not (self.messages or names[0] in _CONVERSATIONS)):
            return Content(names, as_text(fields[names[0]], names[0], where))
        used: list[str] = []

        def first(*usual: str) -> Any:
            used.extend(found := [name for name in usual if fields.get(name) and name not in names][:1])
            return fields[found[0]] if found else None

        if len(names) == 2:
            messages, used = _with_context_and_history(row, *names)
        else:
            messages = turns.as_messages(fields[names[0]], names[0], where)
            if messages and messages[-1]["role"] != "assistant":
                _refuse_pair(row)
                if response := first(*_RESPONSES):
                    messages = turns.answered(messages, response, where)
        is_open = messages and messages[-1]["role"] == "assistant" and "reasoning_content" not in messages[-1]
        if is_open and not self.response and (reasoning := turns.as_reasoning(first(*turns.REASONINGS), where)):
            messages[-1]["reasoning_content"] = reasoning
        has_calls = len(names) == 2 and str(fields.get("tool_calls")).lstrip().startswith(("[", "{"))  # not a count
        if has_calls and messages and (calls := turns.as_tool_calls(first("tool_calls"), where)):
            messages[-1].setdefault("tool_calls", calls)
        if messages and messages[0]["role"] != "system" and (system := first(*_SYSTEMS, *_SYSTEMS_IN_CAMEL_CASE)):
            system = system.get("parts", system) if isinstance(system, dict) else system  # Gemini's
            messages = [{"role": "system", "content": as_text(system, "system", where)}, *messages]
        in_first_turn = [messages[0].pop(key, None) for key in ("tools", "functions") if messages]
        tools = first("tools", "functions", "available_tools") or next(filter(None, in_first_turn), None)
        return Content(
            names, Conversation(messages, (tools and turns.as_tools(tools, where)) or None, where), tuple(used)
        )
