"""The marks between which models think before they answer."""

import re
from collections.abc import Iterable, Iterator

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
    """A completion as it comes: with the opening that its prompt gave it, and without a thought that is empty."""
    start, rest = opened_by(prompt), iter(pieces)
    empty = [(opening * n + closing) for opening, closing in CLOSINGS.items() for n in (0, 1)]
    for piece in rest:
        start += piece
        if not any(whole.startswith("".join(start.split())) for whole in empty):
            break
    yield without_empty_thought(start)
    yield from rest
