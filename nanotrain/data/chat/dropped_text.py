"""Finds the user's text that a chat template leaves out."""

import json
from typing import Any

from nanotrain.common import UserError
from nanotrain.data.chat.chat_format import ChatFormat
from nanotrain.data.chat.fields import Conversation, Message

DROPS_TOOLS = (
    "would drop the descriptions of this row's tools. Name a --template that writes them, such as Qwen2.5's, or move "
    "them from the tools field into the system message"
)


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


class DropFinder:
    """Renders a conversation with a mark in place of each text, since a short text may also occur elsewhere.

    What a template drops follows from the roles and the kinds of text, so one rendering serves all rows of a shape."""

    def __init__(self, form: ChatFormat) -> None:
        self._form = form
        self._by_shape: dict[tuple[Any, ...], str | None] = {}

    def problem(self, conversation: Conversation, last: int) -> str | None:
        """What the template does wrong up to the turn `last`, with the cure."""
        turns = [
            (m["role"], bool(m["content"].strip()), bool(m.get("reasoning_content")), len(m.get("tool_calls", ())))
            for m in conversation.messages
        ]
        shape = (bool(conversation.tools), last, *turns)
        if shape not in self._by_shape:
            self._by_shape[shape] = self._find(conversation, last)
        return self._by_shape[shape]

    def _find(self, conversation: Conversation, last: int) -> str | None:
        messages = [_marked(message, turn) for turn, message in enumerate(conversation.messages)]
        try:
            text = self._form.render(conversation, messages)
        except UserError:  # it insists on certain words, or it rejects the real conversation too
            return None
        # Nothing after the last response is trained on.
        end_of_last = max(text.rfind(_mark(last)), text.rfind(_mark(last, 1)))
        if end_of_last >= 0 and (end := self._form.ends.search(text, end_of_last)):
            text = text[: end.end()]
        for turn, message in enumerate(messages[: last + 1]):
            marks = [_mark(turn, piece + 1) for piece in range(2 * len(message.get("tool_calls", ())))]
            if not all(mark in text for mark in marks):
                return "would drop this row's tool calls. Name a --template that writes them, such as Qwen2.5's"
            if marks and turn < last and not self._ends_before(text, marks[-1], _mark(turn + 1)):
                return (
                    "follows a tool call with no end token of this model, which could not learn to wait for the "
                    "result. Name a --template that does, such as Qwen2.5's"
                )
            if message["content"] and message["content"] not in text:
                return self._dropped(message, turn)
        return None

    def _ends_before(self, text: str, call: str, result: str) -> bool:
        start = text.index(call)
        return result not in text[start:] or bool(self._form.ends.search(text, start, text.index(result, start)))

    @staticmethod
    def _dropped(message: Message, turn: int) -> str:
        if "tool_calls" in message:
            what, cure = f"the text or reasoning beside the tool calls of turn {turn + 1}", "Remove it"
        elif message["role"] == "system":
            what, cure = f"the system message in turn {turn + 1}", "Move its text into a user's turn"
        else:
            what, cure = f"turn {turn + 1}, whose role is {message['role']}", "Give it another role"
        return f"would drop {what}. {cure}, or name a --template that writes it, such as Qwen2.5's"
