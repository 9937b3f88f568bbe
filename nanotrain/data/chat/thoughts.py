"""Reasoning: the tags between which a model writes it, and the place that a template has for it."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from nanotrain.data.chat.chat_format import HIDDEN, ChatFormat
from nanotrain.data.chat.fields import Message

CLOSINGS = {  # by their openings
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # gpt-oss
    "[THINK]": "[/THINK]",  # Mistral
}
_OPENING, _CLOSING = ("|".join(map(re.escape, marks)) for marks in (CLOSINGS, CLOSINGS.values()))
_THOUGHT = re.compile(rf"\A(.*({_CLOSING})|\s*({_OPENING}).*)", re.DOTALL)
_EMPTY = re.compile(rf"\A\s*({_OPENING})?\s*({_CLOSING})\s*")
_OPEN_AT_END = re.compile(rf"({_OPENING})\s*\Z")
_CLOSED_AT_END = re.compile(rf"({_CLOSING})\s*\Z")
_BLOCK = re.compile(r"(\s*<think>)(.*?)(</think>)(.*)", re.DOTALL)
# A model whose prompt opens the block writes only its end. A tag that is quoted, or stands in a sentence, is just text.
_UNOPENED_BLOCK = re.compile(r"""()((?:(?!</?think>).)*)((?<![ `'"])</think>|</think>(?=\n))(.*)""", re.DOTALL)


def without_reasoning(text: str) -> str:
    """And stripped. A thought that never ends leaves no answer."""
    return _THOUGHT.sub("", text).strip()


def without_empty_thought(text: str) -> str:
    return _EMPTY.sub("", text)


def opened_by(prompt: str) -> str:
    """The opening with which a prompt ends, and the spaces after it; or nothing."""
    return found[0] if (found := _OPEN_AT_END.search(prompt[-100:])) else ""


def is_closed_by(prompt: str) -> bool:
    return bool(_CLOSED_AT_END.search(prompt[-100:]))


def after(prompt: str, response: str) -> str:
    """What a model must write after a prompt that opens or closes a thought, to give this response."""
    response, opened = without_empty_thought(response), opened_by(prompt)
    if not opened:
        return response
    if response.lstrip().startswith(opened.strip()):
        return response.lstrip().removeprefix(opened.strip()).lstrip("\n")
    closing = CLOSINGS[opened.strip()]
    return (f"\n{closing}\n\n" if opened.endswith("\n") else closing) + response


def as_shown(prompt: str, pieces: Iterable[str]) -> Iterator[str]:
    """A completion, piece for piece: with the opening that its prompt gave it, and without an empty thought."""
    start, rest = opened_by(prompt), iter(pieces)
    empty = [(opening * n + closing) for opening, closing in CLOSINGS.items() for n in (0, 1)]
    for piece in rest:
        start += piece
        if not any(whole.startswith("".join(start.split())) for whole in empty):
            break
        yield ""
    yield without_empty_thought(start)
    yield from rest


class Response(NamedTuple):
    message: Message  # for the template
    reasoning: str
    answer: str
    is_inlined: bool = False  # whether reasoning from a field was written into the content


def _hidden(text: str) -> str:
    """Templates cut a response at these tags, also where it only mentions them."""
    return text.replace("think>", f"think{HIDDEN}>")


def placed(message: Message, form: ChatFormat, escape: Callable[[str], str], is_current: bool) -> Response:
    """Puts a turn's reasoning, from a field or a <think> block, where its template shows it.

    `message` has its content as the user gave it, and all else escaped. A turn `is_current` if it answers the last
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
