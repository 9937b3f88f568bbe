"""Recognises a row from its fields, and brings it into one of two forms: text, or a conversation."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nanotrain.common import UserError
from nanotrain.data.chat import doubts, turns
from nanotrain.data.chat.turns import Message, as_text
from nanotrain.data.read.row import FORMULA, NO_COLUMN, Row, plain_name

_ROLES = ("text", "messages", "prompt", "response")
_CONVERSATIONS = ("messages", "conversations", "conversation")
RESPONSES = ("response", "output", "completion", "answer")
_ANSWERED = ("prediction", "confidence")  # what generate --data adds; the first is the response where no other is
_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
)
PROMPTS = ("instruction", "prompt", "question", "input")
_CONTEXTS = ("context", "input", "question")
_SYSTEMS: tuple[str, ...] = ("system", "system_prompt", "system_message", "system_instruction")
_SYSTEMS += ("systemprompt", "systemmessage", "systeminstruction")  # from camel case
_TOOLS = ("tools", "functions", "available_tools")
_IN_A_PROMPT = {*_CONVERSATIONS, *_CONTEXTS, *_SYSTEMS, *_TOOLS, "history"}

# Braces around anything but a name are text, so a format can show JSON as it is.
_PARTS = re.compile(r"\\n|\{\{(?P<quoted>\w[\w ./#()-]*)\}\}|\{(?P<name>\w[\w ./#()-]*)\}")


@dataclass(frozen=True)
class PromptFormat:
    """--prompt-format: a prompt that is put together from a row's columns."""

    text: str
    is_inherited: bool = False  # from the run that trained the model

    def __post_init__(self) -> None:
        if not self.columns:
            raise UserError(
                f"--prompt-format {self.text!r:.80} names no column, so all prompts would be the same. Put a column's "
                'name in single braces, as in "Intent of: {text}".'
            )

    @functools.cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(plain_name(part["name"]) for part in _PARTS.finditer(self.text) if part["name"]))

    @property
    def takes_any_prompt(self) -> bool:
        """Whether its one name stands for a row's prompt, whatever column that is in."""
        return self.columns == ["prompt"] or (self.is_inherited and len(self.columns) == 1)

    def filled(self, values: Mapping[str, str]) -> str:
        """Of nothing but empty values, it is empty too."""

        def replaced(part: re.Match[str]) -> str:
            if part["name"]:
                return values[plain_name(part["name"])]
            return f"{{{part['quoted']}}}" if part["quoted"] else "\n"

        return _PARTS.sub(replaced, self.text) if any(values[name].strip() for name in self.columns) else ""

    def around(self, prompt: str) -> str:
        return self.filled({self.columns[0]: prompt})


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    where: str = field(default="the prompt", compare=False)
    whole: list[Message] | None = field(default=None, compare=False)  # that it is a part of

    @property
    def is_empty(self) -> bool:
        """Whether, as a prompt, it ends with nothing to answer."""
        last = self.messages[-1] if self.messages else {"role": "system"}
        return last["role"] == "system" or not f"{last['content'] or ''}{last.get('context', '')}".strip()

    @property
    def texts(self) -> list[str]:
        keys = ("content", "context", "reasoning_content", "tool_calls")
        return [str(message[key]) for message in self.messages for key in keys if message.get(key)] + [str(self.tools)]

    def with_system(self, system: str | None) -> "Conversation":
        """A system message of its own stays."""
        if not system or not self.messages or self.messages[0]["role"] == "system":
            return self
        return replace(self, messages=[{"role": "system", "content": system}, *self.messages])

    def formatted(self, form: PromptFormat) -> "Conversation":
        turns = [m | {"content": form.around(m["content"])} if m["role"] == "user" else m for m in self.messages]
        return replace(self, messages=turns)


class Content(NamedTuple):
    names: tuple[str, ...]  # of the fields that it was recognised by
    value: str | Conversation
    used: tuple[str, ...] = ()  # further fields


def _exchange(row: Row, prompt: str, response: str) -> tuple[list[Message], list[str]]:
    """The turns of these two columns, and the further fields that went into them: contexts and a history."""
    fields, where = {name: value for name, value in row.fields.items() if name not in (prompt, response)}, row.where
    if prompt == response:
        raise UserError(f"{where}: {prompt} would be both prompt and response. Name both of their columns.")
    contexts = {name: text for name in _CONTEXTS if name in fields and (text := as_text(fields[name], name, where))}
    messages = turns.exchange(row.fields[prompt], row.fields[response], where, "\n\n".join(contexts.values()))
    history = fields.get("history")
    is_prose = isinstance(history, str) and not history.lstrip().startswith("[")  # that only shares the name
    if history is None or is_prose:
        return messages, list(contexts)
    return turns.as_history(history, where) + messages, [*contexts, "history"]


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def without_blank_response(messages: list[Message]) -> list[Message]:
    """The turns that are still to be answered, or none."""
    last = messages[-1] if messages else {"role": ""}
    is_open = last["role"] == "assistant" and is_blank(last["content"]) and not last.get("tool_calls")
    asked = messages[:-1] if is_open else messages
    return asked if asked and asked[-1]["role"] != "assistant" else []


def _unescaped(row: Row) -> Row:
    """A table of answers has an apostrophe before what a spreadsheet would take for a formula."""
    if not (all(name in row.fields for name in _ANSWERED) and re.search(r"(?i)\.[ct]sv\b", row.where)):
        return row
    escaped = {k: v[1:] for k, v in row.fields.items() if isinstance(v, str) and v[:1] == "'" and FORMULA.match(v, 1)}
    return row._replace(fields=row.fields | escaped)


def pair_columns(names: Collection[str]) -> tuple[str, str] | None:
    """Those of a chosen and a rejected answer."""
    return next((pair for pair in _PAIRS if all(name in names for name in pair)), None)


def _refuse_pair(row: Row) -> None:
    if row.fields.get("chosen") and row.fields.get("rejected"):
        has_prompt = any(name in row.fields for name in PROMPTS + _CONVERSATIONS)
        option = "response" if has_prompt else "messages" if turns.holds_turns(row.fields["chosen"]) else "text"
        raise UserError(
            f"{row.where} is a preference pair, of chosen and rejected, and here a row has one answer. Pairs are for "
            f"--objective dpo, in a run of their own. To take the chosen answers alone, write FILE#{option}=chosen."
        )


@dataclass(frozen=True)
class Columns:
    """The columns that the user named, if any. With `text_only`, nothing but text is recognised."""

    text: str | None = None
    prompt: str | None = None
    response: str | None = None
    text_only: bool = False
    messages: str | None = None
    prompt_format: PromptFormat | None = None
    trained: Mapping[str, str] = field(default_factory=dict)  # the model's own, by those names; they are tried first
    trained_beside: Collection[str] | None = None  # if given, no other column joins the model's own prompt column
    system: str | None = None
    reasoning: str | None = None
    ignored: frozenset[str] = frozenset()  # by their plain names
    passes_others_on: bool = False  # whether further columns have a use, in an output or a reward
    learns_predictions: bool = False  # whether what generate --data added is the response of a row without one
    asks: bool = True  # whether to refuse what could mean two things; a run that has begun has settled that

    def __post_init__(self) -> None:
        if self.text and (self.prompt or self.response or self.messages):
            raise UserError("--text-column trains on all of a text, and the other column flags on responses. Give one.")
        if self.text and self._format_columns:
            raise UserError("--text-column trains on all of a text, and --prompt-format makes a prompt. Give one.")
        if self.text_only and (self.prompt or self.response or self.messages):
            raise UserError("pretraining takes text, not prompts and responses. Name one column, with #text=NAME.")

    @property
    def _format_columns(self) -> list[str]:
        """Those that a row must have."""
        form = self.prompt_format
        return form.columns if form and not (form.is_inherited or form.takes_any_prompt) else []

    @property
    def named(self) -> dict[str, str]:
        return {role: getattr(self, role) for role in _ROLES if getattr(self, role)}

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._format_columns, *self.named.values()]))

    @property
    def wanted(self) -> str:
        """The `names`, for a message."""
        return " and ".join(f"'{name}'" for name in self.names if name != NO_COLUMN)

    def of(self, options: Mapping[str, str]) -> "Columns":
        """Those of a source that names its own, or else these."""
        if self.text_only and options.get("marks", "none") != "none":
            raise UserError("pretraining takes every row, whatever its #marks. Remove the bad rows from the file.")
        own: dict[str, Any] = {role: options.get(role) for role in _ROLES}
        if own["text"]:
            own["prompt_format"] = None
        return replace(self, **own) if options.keys() & _ROLES else self

    def _first(self, role: str, usual: Sequence[str], names: Collection[str]) -> str | None:
        chosen = getattr(self, role)
        tried = [chosen] if chosen else [self.trained[role], *usual] if role in self.trained else usual
        return next((name for name in map(plain_name, tried) if name in names), None)

    def holds_conversation(self, names: Collection[str]) -> bool:
        is_other = self.text or self.text_only or self.prompt or self._format_columns
        return not is_other and bool(self._first("messages", _CONVERSATIONS, names))

    def recognise(self, names: Collection[str]) -> tuple[str, ...]:
        """(text,), (conversation,), (prompt, response), or nothing."""
        if not (self.text or self.text_only):
            conversation = self._first("messages", _CONVERSATIONS, names)
            if conversation and self.holds_conversation(names) and not self.response:
                return (conversation,)
            prompts = [*(self.prompt_format.columns[:1] if self.prompt_format else ()), *PROMPTS, *_CONVERSATIONS]
            prompt = conversation if self.messages else self._first("prompt", prompts, names)
            if prompt and (response := self._first("response", RESPONSES, names)):
                return prompt, response
            prompt = prompt or (None if self.prompt else self._first("prompt", ("text",), names))
            if prompt and not self.response and self._has_prediction(names):
                return prompt, _ANSWERED[0]
            if self.names:
                return ()
        text = self._first("text", ("text",), names)
        return (text,) if text else ()

    def _has_prediction(self, names: Collection[str]) -> bool:
        return self.learns_predictions and self.response != NO_COLUMN and all(name in names for name in _ANSWERED)

    def response_in(self, names: Collection[str]) -> str:
        """The column that has the response, or would have it."""
        return self._first("response", RESPONSES, names) or plain_name(self.response or RESPONSES[0])

    def usable(self, names: Collection[str]) -> bool:
        return bool(self.recognise(names))

    def _unrecognised(self, row: Row) -> UserError:
        if self.text_only:
            usual, flags = "'text'", "--text-column, or for one source with FILE#text=NAME"
        else:
            usual = "messages, conversations, instruction and response, prompt and completion, or text"
            flags = "--prompt-column and --response-column, or --text-column; for one source, FILE#prompt=A,response=B"
            flags += "; for pairs, FILE#chosen=A,rejected=B" if len(row.fields) > 2 else ""
        if self.trained:
            usual = " and ".join(f"'{name}'" for name in self.trained.values()) + ", which the model was trained on"
        elif sum(map(bool, row.fields)) == 2 and not (self.names or self.text_only):
            return doubts.of_two_columns(row, PROMPTS, RESPONSES)
        flags += ". FILE#format=text reads it as prose" if ".txt, line" in row.where else ""
        return row.lacks(self.wanted or usual, f"Choose with {flags}")

    def check_has_no_labels(self, row: Row, unused: Collection[str]) -> None:
        """A `text` that was not asked for by name may be only the prompt."""
        if self.text or not unused or plain_name(self.trained.get("text", "")) in row.fields.keys() - {"", *unused}:
            return
        _refuse_pair(row)
        doubts.check_text_has_no_label(row, unused)

    def check_holds_no_rows(self, row: Row, text: str) -> None:
        if not self.text:
            doubts.check_holds_no_rows(row, text, _CONVERSATIONS + PROMPTS)

    def _names_in(self, fields: Mapping[str, Any]) -> tuple[str, ...]:
        """A table that joins several forms has all their columns, and nothing where a row is of another. But Alpaca's
        `text` repeats the other columns, and is no row of its own where the response is empty."""
        filled = [name for name in fields if fields[name] not in (None, "")]
        names = self.recognise(filled)
        prompts = (*PROMPTS, plain_name(self.trained.get("prompt", "prompt")))
        if not names or (
            names == ("text",) and (any(name in filled for name in prompts) or self._has_prediction(fields))
        ):
            return self.recognise(fields)
        return names

    def _declared(self, role: str) -> list[str]:
        """The column for a system message or for reasoning, if this run or the model's has named one."""
        name = getattr(self, role) or self.trained.get(role)
        return [plain_name(name)] if name else []

    @functools.cached_property
    def _meant(self) -> set[str]:
        """Those whose use is known."""
        named = [*self.names, *self.trained.values(), *self._declared("system"), *self._declared("reasoning")]
        in_format = self.prompt_format.columns if self.prompt_format else ()
        return {*map(plain_name, named), *in_format, *(self.trained_beside or ())}

    def visible(self, row: Row) -> Row:
        """Without the ignored columns. A ticket's `input` or `system` is only data to a model that never saw one."""
        own = plain_name(self.trained.get("prompt", ""))
        is_own = own and own in row.fields and plain_name(self.prompt or own) == own
        unseen = (self.ignored | (_IN_A_PROMPT if is_own and self.trained_beside is not None else set())) - self._meant
        if not unseen:
            return row
        return row._replace(fields={name: value for name, value in row.fields.items() if name not in unseen})

    def read(self, row: Row) -> Content:
        if row.is_plain:
            return Content(("plain text",), row.fields["text"], ("text",))
        row = _unescaped(self.visible(row))
        names = self._names_in(row.fields)
        if not names:
            if not self.names and not self.text_only:
                _refuse_pair(row)
            raise self._unrecognised(row)
        if len(names) == 1 and not self.holds_conversation(names):
            return Content(names, as_text(row.fields[names[0]], names[0], row.where))
        if len(names) == 2 and is_blank(row.fields[names[1]]) and self._has_prediction(row.fields):
            row = row._replace(fields=row.fields | {names[1]: row.fields[_ANSWERED[0]]})
        form = self.prompt_format
        conversation, used = self._in_format(row, names, form) if form else self._conversation(row, names)
        if self.asks and len(row.fields) > len(names):
            self._check_is_clear(row, names, conversation, used)
        return Content(names, conversation, tuple(used))

    def _check_is_clear(self, row: Row, names: tuple[str, ...], conversation: Conversation, used: list[str]) -> None:
        """A column is read, or left out, by a convention or because the user said so."""
        unasked = [name for name in used if name not in self._meant]
        doubts.check_reasoning(row, unasked, conversation.messages)
        if len(names) != 2 or turns.holds_turns(row.fields[names[0]]):  # a chat holds all that it needs
            return
        prompt, response = names
        if "system" in unasked:
            doubts.check_system(row)
        doubts.check_contexts(row, prompt, [name for name in unasked if name in _CONTEXTS], prompt in PROMPTS)
        unused = row.fields.keys() - {*names, *used, *self._meant}
        if response not in self._meant:
            doubts.check_has_one_response(row, response, [name for name in RESPONSES if name in unused])
        if response == _ANSWERED[0] and response not in self._meant:
            doubts.check_has_one_response(row, response, sorted(filter(doubts.LABEL.fullmatch, unused)))
        if not self.prompt_format and prompt != plain_name(self.trained.get("prompt", "")):
            doubts.check_prompt_is_whole(row, names, unused, self.passes_others_on or prompt in self._meant)

    def _in_format(self, row: Row, names: tuple[str, ...], form: PromptFormat) -> tuple[Conversation, list[str]]:
        """A format that names the prompt's column makes the whole prompt: no context is added to it."""
        missing = [name for name in form.columns if name not in row.fields]
        if len(names) == 2 and names[1] in form.columns:
            raise UserError(f"--prompt-format holds {{{names[1]:.60}}}, which is the response. Take it out.")
        if len(names) == 2 and names[0] in form.columns and not (missing or turns.holds_turns(row.fields[names[0]])):
            prompt = form.filled(
                {name: turns.as_text_or_json(row.fields[name], name, row.where) for name in form.columns}
            )
            rest = {name: value for name, value in row.fields.items() if name not in _CONTEXTS or name == names[1]}
            conversation, used = self._conversation(row._replace(fields=rest | {names[0]: prompt}), names)
            return conversation, used + form.columns
        if form.takes_any_prompt:
            conversation, used = self._conversation(row, names)
            return conversation.formatted(form), used
        wanted = f"the column {missing[0]:.60}" if missing else f"{names[0]:.60} to be text, and in braces"
        cure = 'Give a --prompt-format that fits them, or "" for none'
        raise row.lacks(f"{wanted} in the prompt format {form.text!r:.100}", cure)

    def _conversation(self, row: Row, names: tuple[str, ...]) -> tuple[Conversation, list[str]]:
        """And the further fields that went into it."""
        fields, where = row.fields, row.where
        used: list[str] = []

        def first(*usual: str) -> Any:
            for name in usual:
                if fields.get(name) and name not in names:
                    used.append(name)
                    return fields[name]
            return None

        if len(names) == 2:
            messages, used = _exchange(row, *names)
        else:
            messages = turns.as_messages(fields[names[0]], names[0], where)
            if asked := without_blank_response(messages):
                _refuse_pair(row)
                if response := first(*RESPONSES, *_ANSWERED[:1] * self._has_prediction(fields)):
                    messages = turns.answered(asked, response, where)
        is_open = messages and messages[-1]["role"] == "assistant" and "reasoning_content" not in messages[-1]
        reasonings = self._declared("reasoning") or (() if self.response else turns.REASONINGS)
        if is_open and (reasoning := turns.as_reasoning(first(*reasonings), where)):
            messages[-1]["reasoning_content"] = reasoning
        has_calls = len(names) == 2 and str(fields.get("tool_calls")).lstrip().startswith(("[", "{"))  # not a count
        if has_calls and messages and (calls := turns.as_tool_calls(first("tool_calls"), where)):
            messages[-1].setdefault("tool_calls", calls)
        systems = self._declared("system") or _SYSTEMS
        if messages and messages[0]["role"] != "system" and (system := first(*systems)):
            system = system.get("parts", system) if isinstance(system, dict) else system  # Gemini's
            messages = [{"role": "system", "content": as_text(system, "system", where)}, *messages]
        in_first_turn = [messages[0].pop(key, None) for key in ("tools", "functions") if messages]
        tools = first(*_TOOLS) or next(filter(None, in_first_turn), None)
        return Conversation(messages, (tools and turns.as_tools(tools, where)) or None, where), used
