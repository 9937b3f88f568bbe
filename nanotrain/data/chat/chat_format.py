"""One chat template, and what rendering made-up conversations shows about it: what it reads, drops and ends with."""

import datetime
import functools
import json
import os
import re
from typing import Any

from nanotrain.common import UserError, console
from nanotrain.data.chat.fields import Conversation, Message
from nanotrain.data.tokenizer.jinja import compile_template, fixed_thinking
from nanotrain.data.tokenizer.tokenizer import Tokenizer

ESCAPE, MARK = "\ufdd0", "\ufdd1"  # noncharacters, which Unicode sets aside for a program's own use
HIDDEN = ESCAPE + "~"  # breaks up a string for the template alone: rendering removes it

_LOOKS_SPECIAL = re.compile(r"<[^\s<>]+>")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
# They end a turn that calls a tool, in Llama 3.1, gpt-oss, GLM and Gemma 4.
_CALL_ENDS = ("<|eom_id|>", "<|call|>", "<|observation|>", "<|tool_response>")

_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": MARK}
_THOUGHT = "Pondering"
_THINKING = {"role": "assistant", "content": f"<think>\n{_THOUGHT}\n</think>\n\n{MARK}"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": _PARAMETERS}}]


def escaped(value: Any, special: re.Pattern[str] | None) -> Any:
    """Breaks up the `special` token strings in all text of `value`, so that only the template's own are found."""
    if isinstance(value, str):
        value = value.replace(ESCAPE, ESCAPE + "=")
        return special.sub(lambda match: f"{match[0][0]}{ESCAPE}-{match[0][1:]}", value) if special else value
    if isinstance(value, dict):
        return {escaped(key, special): escaped(item, special) for key, item in value.items()}
    return [escaped(item, special) for item in value] if isinstance(value, list) else value


def unescaped(text: str) -> str:
    return text.replace(ESCAPE + "-", "").replace(ESCAPE + "=", ESCAPE)


def shows(piece: str, text: str) -> bool:
    """Whether `piece` is in `text`, though perhaps with other spacing or as a quoted string."""
    piece = piece.strip()
    if piece in text:
        return True
    spellings = [piece, json.dumps(piece, ensure_ascii=False)[1:-1], json.dumps(piece)[1:-1], repr(piece)[1:-1]]
    text = "".join(text.split())
    return any("".join(spelling.split()) in text for spelling in spellings)


def shows_tools(tools: list[Any], text: str) -> bool:
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else tool
        pieces = [function.get("name"), function.get("description")] if isinstance(function, dict) else [function]
        if not all(shows(piece, text) for piece in pieces if isinstance(piece, str)):
            return False
    return True


def common_prefix(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are no paths)


def _calling(arguments: Any) -> Message:
    call = {"id": "123456789", "type": "function", "function": {"name": "find", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _mark(turn: int, piece: int = 0) -> str:
    """Digits, which no template's change of case or quoting alters."""
    return f"739{turn:06}{piece:04}937"


def _marked(message: Message, turn: int) -> Message:
    marked = message | {"content": _mark(turn) if message["content"].strip() else ""}
    if "tool_calls" in message:
        marked["tool_calls"] = [
            call | {"function": {"name": _mark(turn, 2 * n + 1), "arguments": {"key": _mark(turn, 2 * n + 2)}}}
            for n, call in enumerate(message["tool_calls"])
        ]
    return marked


class ChatFormat:
    """Takes messages with text as `content`, `reasoning_content`, and objects as a tool call's arguments."""

    def __init__(
        self, source: str, origin: str, tokenizer: Tokenizer, today: datetime.date, needs_tools: bool = False
    ) -> None:
        self.source, self.origin, self.tokenizer = source, origin, tokenizer
        self._jinja = compile_template(source, origin, today)
        self._probe_tools = _TOOLS if needs_tools else None
        self._reasoning_keys: dict[bool, str | None] = {}  # by whether the turn calls tools
        self._dropped_by_shape: dict[tuple[Any, ...], str | None] = {}
        self._takes_parts = False  # a vision model's template reads content as a list of typed parts
        if MARK not in self._probe([_QUESTION, _ANSWER]):
            self._takes_parts = MARK in self._probe([self._with_parts(_QUESTION), self._with_parts(_ANSWER)])

        self._find_openings()
        earlier_end, end = self._find_ends()
        if unknown := sorted({earlier_end, end} - tokenizer.special.keys()):
            for token in unknown:
                self._replace_with_own_end(token)
            self._jinja = compile_template(self.source, origin, today)
            self._find_openings()
            earlier_end, end = (tokenizer.named["eos_token"] if t in unknown else t for t in (earlier_end, end))

        call_ends = [token for token in _CALL_ENDS if token in tokenizer.special and token in source]
        stops, patterns = [end, *call_ends], [re.escape(token) for token in (end, *call_ends)]
        if earlier_end != end and earlier_end in self._between_reasoning_and_answer():
            # The turn may go on, as in gpt-oss.
            patterns.append(f"{re.escape(earlier_end)}(?!{re.escape(self.header)})")
        elif earlier_end != end:
            stops.append(earlier_end)
            patterns.append(re.escape(earlier_end))
        self.ends = re.compile("|".join(patterns))
        self.stops = [tokenizer.special[token] for token in stops]  # the first ends the last response

    def render(self, conversation: Conversation, messages: list[Message], for_generation: bool = False) -> str:
        try:
            return self._render([self._as_read(message) for message in messages], conversation.tools, for_generation)
        except Exception as error:  # a template can raise anything
            cure = "Change it, or name another --template"
            if messages and messages[0]["role"] == "system":
                cure += ". If it takes no system message, move that or --system into --prompt-format"
            raise UserError(
                f"{conversation.where}: {self.origin} rejects this conversation ({error!s:.300}). {cure}."
            ) from None

    def _render(self, messages: list[Message], tools: Any, for_generation: bool = False, **more: Any) -> str:
        variables = {"bos_token": "", **self.tokenizer.named, "tools": tools, "documents": None, **more}
        text = self._jinja.render(variables, messages=messages, add_generation_prompt=for_generation)
        return text.replace(HIDDEN, "")

    def _as_read(self, message: Message) -> Message:
        if "reasoning_content" in message and (key := self.reasoning_key(message)):
            message = message | {key: message["reasoning_content"]}
        if "tool_calls" in message and self._takes_json_arguments:
            message = message | {"tool_calls": [_with_json_arguments(call) for call in message["tool_calls"]]}
        return self._with_parts(message) if self._takes_parts else message

    @staticmethod
    def _with_parts(message: Message) -> Message:
        return message | {"content": [{"type": "text", "text": message["content"]}]}

    def _probe(self, messages: list[Message], for_generation: bool = False, **more: Any) -> str:
        """Nothing, where the template rejects the messages."""
        tools = _TOOLS if "tool_calls" in messages[-1] else self._probe_tools
        if self._takes_parts:
            messages = [self._with_parts(message) for message in messages]
        try:
            return self._render(messages, tools, for_generation, **more)
        except Exception:  # a template can raise anything
            return ""

    def _find_openings(self) -> None:
        """`generation_prompt` is the `header` that every response has, and perhaps the start of a <think> block."""
        prompt = self._probe([_QUESTION], for_generation=True)
        start = len(common_prefix(prompt, self._probe([_QUESTION])))
        self.generation_prompt = prompt[start:]
        text = self._probe([_QUESTION, _ANSWER] * 2)
        before_thinking = re.split("</?think>", self.generation_prompt)[0]
        header = common_prefix(before_thinking, text[start:]) if text.startswith(prompt[:start]) else ""
        is_whole = before_thinking.removeprefix(header)[:1] in ("", "<")  # Gemma 4 opens its thoughts with another tag
        self.header = header if header.strip() and is_whole else ""
        # What may stand before a response, longest first. A lone </think> is the prompt that switches thinking off,
        # unless the template's generation block takes it in.
        marked = self._probe([_QUESTION, _ANSWER] * 2, generation_start=MARK)
        without_thinking = [header + "</think>"] if header + "</think>" in marked else []
        self.openings = [self.generation_prompt, *without_thinking, header]

    def _closing_tokens(self, tail: str) -> list[str]:
        """Those that follow a response without a gap, up to the tokenizer's end token."""
        tokens: list[str] = []
        tail = tail.lstrip()
        while match := self.tokenizer.special_pattern.match(tail) or _LOOKS_SPECIAL.match(tail):
            tokens.append(match[0])
            tail = "" if match[0] == self.tokenizer.named["eos_token"] else tail[match.end() :]
        return tokens

    def _find_ends(self) -> tuple[str, str]:
        """The tokens that end an earlier response and the last one."""
        exchange = Conversation([_QUESTION, _ANSWER] * 2, self._probe_tools, "a plain exchange")
        tails = self.render(exchange, exchange.messages).split(MARK)[1:]
        closings = [self._closing_tokens(tail) for tail in tails]
        if len(closings) != 2 or not all(closings):
            raise UserError(
                f"{self.origin} does not follow every response with an end token, so a model could not learn to stop. "
                "Add {{ eos_token }} after the assistant's content, and name that file as --template."
            )
        shared = os.path.commonprefix(closings)  # noqa: RUF071 (these are no paths)
        if not shared:
            return closings[0][0], closings[1][0]
        if self.generation_prompt and shared[-1] in self.source:  # one closes the text, and the last one the turn
            return shared[-1], shared[-1]
        end = next((token for token in shared if token in self.tokenizer.special), shared[0])
        return end, end

    def _replace_with_own_end(self, token: str) -> None:
        own = self.tokenizer.named["eos_token"]
        if token not in self.source:
            raise UserError(
                f"{self.origin} ends a turn with {token}, which is no special token of this model. Name a --template "
                "that ends it with {{ eos_token }}."
            )
        console.note(f"this model has no token {token}, so turns end with its own {own}")
        self.source = self.source.replace(token, own)

    def _between_reasoning_and_answer(self) -> str:
        key = self.reasoning_key(_ANSWER)
        text = self._probe([_QUESTION, _ANSWER | {key: _THOUGHT}]) if key else ""
        return text.partition(_THOUGHT)[2].partition(MARK)[0]

    def reasoning_key(self, message: Message) -> str | None:
        """Where the template looks for the reasoning of such a turn. Some show it only beside tool calls."""
        has_calls = "tool_calls" in message
        if has_calls not in self._reasoning_keys:
            turn = _calling("{}" if self._takes_json_arguments else {}) if has_calls else _ANSWER
            shown = (key for key in _REASONING_KEYS if _THOUGHT in self._probe([_QUESTION, turn | {key: _THOUGHT}]))
            self._reasoning_keys[has_calls] = next(shown, None)
        return self._reasoning_keys[has_calls]

    @functools.cached_property
    def _takes_json_arguments(self) -> bool:
        """Whether a tool call's arguments must be a string, as in OpenAI's API."""
        arguments = {"key": _THOUGHT}
        if _THOUGHT in self._probe([_QUESTION, _calling(arguments)]):
            return False
        return json.dumps(arguments) in self._probe([_QUESTION, _calling(json.dumps(arguments))])

    @functools.cached_property
    def keeps_think_block(self) -> bool:
        """Whether a <think> block in the last response comes out once: not stripped, and not after an empty one."""
        turn = self._probe([_QUESTION, _THINKING]).rpartition(_QUESTION["content"])[2]
        return _THOUGHT in turn and turn.count("</think>") <= 1

    @functools.cached_property
    def keeps_earlier_think_blocks(self) -> bool:
        return _THOUGHT in self._probe([_QUESTION, _THINKING, _QUESTION, _ANSWER])

    @functools.cached_property
    def thinks(self) -> bool | None:
        """The value of enable_thinking that gives its prompts, or None for a template that lacks this switch."""
        if (fixed := fixed_thinking(self.source)) is not None or "enable_thinking" not in self.source:
            return fixed
        return self._probe([_QUESTION], True) == self._probe([_QUESTION], True, enable_thinking=True)

    def dropped(self, conversation: Conversation, last: int) -> str | None:
        """What the template leaves out up to the turn `last`, with the cure. That follows from the roles and the kinds
        of text, so one rendering serves all rows of a shape."""
        turns = [
            (m["role"], bool(m["content"].strip()), bool(m.get("reasoning_content")), len(m.get("tool_calls", ())))
            for m in conversation.messages
        ]
        shape = (bool(conversation.tools), last, *turns)
        if shape not in self._dropped_by_shape:
            self._dropped_by_shape[shape] = self._find_dropped(conversation, last)
        return self._dropped_by_shape[shape]

    def _find_dropped(self, conversation: Conversation, last: int) -> str | None:
        """Renders a mark in place of each text, since a short text may also occur elsewhere."""
        messages = [_marked(message, turn) for turn, message in enumerate(conversation.messages)]
        try:
            text = self.render(conversation, messages)
        except UserError:  # it insists on certain words, or it rejects the real conversation too
            return None
        # Nothing after the last response is trained on.
        end_of_last = max(text.rfind(_mark(last)), text.rfind(_mark(last, 1)))
        if end_of_last >= 0 and (end := self.ends.search(text, end_of_last)):
            text = text[: end.end()]
        for turn, message in enumerate(messages[: last + 1]):
            calls = [_mark(turn, piece + 1) for piece in range(2 * len(message.get("tool_calls", ())))]
            if not all(mark in text for mark in calls):
                return "would drop this row's tool calls. Name a --template that writes them, such as Qwen2.5's"
            if calls and turn < last:
                until_result, result, _ = text.partition(calls[-1])[2].partition(_mark(turn + 1))
                if result and not self.ends.search(until_result):
                    return (
                        "follows a tool call with no end token of this model, which could not learn to wait for the "
                        "result. Name a --template that does, such as Qwen2.5's"
                    )
            if message["content"] not in text:
                what = "the text or reasoning beside the tool calls" if calls else f"the {message['role']} message"
                cure = "Move it into another turn, or name a --template that writes it, such as Qwen2.5's"
                return f"would drop {what} in turn {turn + 1}. {cure}"
        return None
