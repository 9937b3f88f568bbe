"""Puts an assistant turn's reasoning where its template shows it, whether it came in a field or in a <think> block."""

import re
from collections.abc import Callable
from typing import NamedTuple

from nanotrain.data.chat.chat_format import ChatFormat
from nanotrain.data.chat.escapes import HIDDEN
from nanotrain.data.chat.fields import Message

_BLOCK = re.compile(r"(\s*<think>)(.*?)(</think>)(.*)", re.DOTALL)
# A model whose prompt opens the block writes only its end. A tag that is quoted, or stands in a sentence, is just text.
_UNOPENED_BLOCK = re.compile(r"""()((?:(?!</?think>).)*)((?<![ `'"])</think>|</think>(?=\n))(.*)""", re.DOTALL)


class Response(NamedTuple):
    message: Message  # for the template
    reasoning: str
    answer: str
    is_inlined: bool = False  # whether reasoning from a field was written into the content


def _hidden(text: str) -> str:
    """Templates cut a response at these tags, also where it only mentions them."""
    return text.replace("think>", f"think{HIDDEN}>")


def placed(message: Message, form: ChatFormat, escape: Callable[[str], str], is_current: bool) -> Response:
    """`message` has its content as the user gave it, and all else escaped. A turn `is_current` if it answers the last
    question: a template may strip the reasoning of earlier ones, as it does in use."""
    content, field = message["content"], str(message.get("reasoning_content") or "")
    field = field if field.strip() else ""
    block = "</think>" in content and (_BLOCK.match(content) or _UNOPENED_BLOCK.match(content))
    if not block and not field:
        answer = escape(content)
        return Response(message | {"content": _hidden(answer)}, "", answer)

    opening, inside, closing, rest = block.groups() if block else ("", "", "", content)
    inside, rest = escape(inside), escape(rest)
    answer = rest.lstrip("\n") if block else rest
    in_block = inside.strip("\n") if inside.strip() != field.strip() else ""
    reasoning = "\n\n".join(text for text in (field, in_block) if text)
    has_place = form.reasoning_key(message) is not None
    if has_place and (field or not form.keeps_think_block):
        return Response(message | {"content": _hidden(answer), "reasoning_content": reasoning}, reasoning, answer)

    is_inlined = bool(field) and (is_current or form.keeps_earlier_think_blocks)
    if is_inlined or (block and not opening and not form.keeps_think_block):
        opening, inside, closing, rest = "<think>", f"\n{reasoning.strip()}\n", "</think>", f"\n\n{answer}"
    if is_current and not form.keeps_think_block:
        opening, closing = _hidden(opening), _hidden(closing)
    others = {key: value for key, value in message.items() if key != "reasoning_content"}
    content = opening + _hidden(inside) + closing + _hidden(rest)
    return Response(others | {"content": content}, reasoning, answer, is_inlined)
