"""Turns a conversation into text and special tokens, and finds the responses in it without editing the template."""

import copy
import datetime
import json
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from nanotrain.common import UserError, console
from nanotrain.data.fields import Conversation, Message
from nanotrain.data.jinja import compile_template
from nanotrain.data.readers.row import Tally
from nanotrain.data.tokenizer import Tokenizer, read_text

Kind = Literal["chat", "instruction", "none"]

_BUILT_IN = Path(__file__).with_name("built_in_templates")
_ESCAPE, _MARK = "\ufdd0", "\ufdd1"  # noncharacters, which Unicode sets aside for a program's own use
_LOOKS_SPECIAL = re.compile(r"<[^\s<>]+>")


class Span(NamedTuple):
    parts: list[str | int]  # runs of text, and special tokens
    scored: bool


class Template:
    def __init__(
        self, kind: Kind, source: str, origin: str, tokenizer: Tokenizer, today: datetime.date, parse_special: bool
    ) -> None:
        self.kind, self.source, self.origin = kind, source, origin
        self.tokenizer, self.parse_special = tokenizer, parse_special
        self._jinja = compile_template(source, origin, today)
        end = self._end_of_turn()
        if end not in tokenizer.special:
            if end not in source:
                raise UserError(f"{origin} ends a turn with {end}, which is no special token of this model.")
            console.note(f"this model has no token {end}, so turns end with its own {tokenizer.named['eos_token']}")
            self.source, end = source.replace(end, tokenizer.named["eos_token"]), tokenizer.named["eos_token"]
            self._jinja = compile_template(self.source, origin, today)
        self.end = tokenizer.special[end]
        # Llama 3.1 ends a call to a built-in tool with a token of its own.
        self._ends = re.compile("|".join(map(re.escape, {end, "<|eom_id|>"} & tokenizer.special.keys())))
        self.begin = [] if kind == "chat" else tokenizer.begin  # a chat template adds its own, as in transformers

    @property
    def for_transformers(self) -> str | None:
        if self.kind == "none":
            return None
        return ("{{- bos_token }}\n" if self.begin and "bos_token" in self.tokenizer.named else "") + self.source

    def _render(self, conversation: Conversation, messages: list[Message], for_generation: bool = False) -> str:
        variables = {"bos_token": "", **self.tokenizer.named, "tools": conversation.tools, "documents": None}
        try:
            return self._jinja.render(messages=messages, add_generation_prompt=for_generation, **variables)
        except Exception as error:  # a template can raise anything
            raise UserError(
                f"{conversation.where}: {self.origin} rejects this conversation ({error!s:.300}). Change it, or name "
                "another --template."
            ) from None

    def _end_of_turn(self) -> str:
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        tails = self._render(Conversation([], where="a plain exchange"), exchange * 2).split(_MARK)[1:]
        found = [self.tokenizer.special_pattern.match(t.lstrip()) or _LOOKS_SPECIAL.match(t.lstrip()) for t in tails]
        ends = {match and match.group() for match in found}
        if len(tails) != 2 or len(ends) != 1 or not (end := ends.pop()):
            raise UserError(
                f"{self.origin} does not follow every response with an end token, so a model could not learn to stop. "
                "Add {{ eos_token }} after the assistant's content."
            )
        return end

    def _escaped(self, value: Any) -> Any:
        """Breaks up the special-token strings in the user's text, so that only the template's own are found."""
        if isinstance(value, str):
            value = value.replace(_ESCAPE, _ESCAPE + "=")
            if self.parse_special:
                return value
            return self.tokenizer.special_pattern.sub(lambda m: f"{m[0][0]}{_ESCAPE}-{m[0][1:]}", value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value

    def _prepared(self, conversation: Conversation) -> Conversation:
        messages = self._escaped(conversation.messages)
        for message in messages:
            if self.kind != "instruction" and str(message.get("context", "")).strip():
                message["content"] += f"\n\n{message.pop('context')}"
        return Conversation(messages, self._escaped(conversation.tools), conversation.where)

    def _parts(self, text: str) -> list[str | int]:
        return [
            part.replace(_ESCAPE + "-", "").replace(_ESCAPE + "=", _ESCAPE) if isinstance(part, str) else part
            for part in self.tokenizer.split_special(text)
        ]

    def prompt(self, conversation: Conversation) -> list[str | int]:
        conversation = self._prepared(conversation)
        return self._parts(self._render(conversation, conversation.messages, for_generation=True))

    def _start_of_response(self, conversation: Conversation, index: int, text: str) -> int:
        messages = conversation.messages
        if index:
            prompt = self._render(conversation, messages[:index], for_generation=True)
            if text.startswith(prompt) and prompt != self._render(conversation, messages[:index]):
                return len(prompt)
        # The template has no generation prompt, or it rewrites earlier turns: see where a stand-in first shows.
        stand_in = [*messages[:index], {"role": "assistant", "content": _MARK}, *messages[index + 1 :]]
        marked = self._render(conversation, stand_in)
        start = len(os.path.commonprefix([text, marked]))  # noqa: RUF071 (these are no paths)
        if self.kind == "chat" and text[:start].endswith(" ") and not text[:start].endswith("  "):
            prompt = self._render(conversation, messages[:index], for_generation=True) if index else " "
            return start - (not prompt.endswith(" "))  # the model writes that space, as part of its first word
        return start

    def _check_tool_calls(self, conversation: Conversation, index: int) -> None:
        messages = copy.deepcopy(conversation.messages)
        for call in messages[index]["tool_calls"]:
            call["function"]["name"] += _MARK
        if self._render(conversation, messages).count(_MARK) < len(messages[index]["tool_calls"]):
            raise UserError(
                f"{conversation.where}: {self.origin} would drop this row's tool calls. Name a --template that "
                "writes them, such as Qwen2.5's."
            )

    def _check_not_formatted(self, conversation: Conversation) -> None:
        for message in conversation.messages:
            found = self._ends.search(message["content"])
            goes_on = found and message["role"] == "assistant" and message["content"][found.end() :].strip()
            if found and (self.kind != "none" or goes_on):
                raise UserError(
                    f"{conversation.where} holds the end token {found[0]}, so it is formatted already. Give it as one "
                    "text field, or as a prompt and a single response with --template none."
                )

    def spans(self, conversation: Conversation, tally: Tally) -> list[Span]:
        """Prompts and responses by turns, up to the end token of the last response."""
        conversation = self._prepared(conversation)
        self._check_not_formatted(conversation)
        messages = conversation.messages
        answered = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if not answered:
            return []
        text, spans, done = self._render(conversation, messages), [], 0
        for index in answered:
            message, start = messages[index], self._start_of_response(conversation, index, text)
            end = self._ends.search(text, start)
            response = text[start : end.end()] if end and start >= done else ""
            if "tool_calls" in message:
                self._check_tool_calls(conversation, index)
            if message.get("weight") == 0 or not (message["content"].strip() or "tool_calls" in message):
                continue
            if not response:
                raise UserError(
                    f"{conversation.where}: turn {index + 1} cannot be found in what {self.origin} makes of this "
                    "conversation. Name another --template."
                )
            spans += [Span(self._parts(text[done:start]), False), Span(self._parts(response), True)]
            done = start + len(response)
        if conversation.tools and text == self._render(Conversation(messages, None, conversation.where), messages):
            tally["row(s) describe tools, which the template leaves out"] += 1
        contents = [
            str(message.get(key, "")).strip() for message in messages for key in ("content", "reasoning_content")
        ]
        if any(c not in text and json.dumps(c, ensure_ascii=False)[1:-1] not in text for c in contents):
            tally["row(s) have text that the template changes or leaves out"] += 1
        return spans


def choose_template(choice: str, tokenizer: Tokenizer, today: datetime.date, parse_special: bool = False) -> Template:
    """`choice` is auto, chat, instruction, none or a file."""
    if choice == "auto":
        choice = "chat" if tokenizer.chat_template else "instruction"
    kind: Kind = "chat"
    if choice in ("instruction", "none"):
        kind, origin = cast(Kind, choice), f"the {choice} template"
        source = read_text(_BUILT_IN / f"{choice}.jinja").rstrip()
    elif choice == "chat" and tokenizer.chat_template:
        source, origin = tokenizer.chat_template, f"the chat template of {tokenizer.origin}"
    elif choice == "chat":
        raise UserError(f"{tokenizer.origin} has no chat template. Use --template instruction, or name a file.")
    elif os.path.isfile(choice):
        source, origin = read_text(Path(choice)), choice
    else:
        raise UserError(f"there is no template {choice}. Use auto, chat, instruction, none, or a Jinja file.")
    return Template(kind, source, origin, tokenizer, today, parse_special)
