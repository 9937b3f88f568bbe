"""Brings a row within the length limit, by cutting the user's text and never the template's."""

import bisect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nanotrain.common import UserError, console
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.read.row import Tally

Tokens = tuple[list[int], list[bool]]  # the ids, and whether each is scored

LOST_EXCHANGES = "row(s) too long: lost their last exchanges"
LOST_PROMPT = "row(s) too long: lost the middle of their prompt"
LOST_TAIL = "row(s) too long: lost their tail and their end token"
NO_ROOM = "row(s) dropped: too long even without the text of their prompt"

_TEXTS = ("content", "context")
_LEGIBLE = 200  # characters, below which an earlier turn is better left out than shortened


def _end_of_responses(scored: list[bool]) -> list[int]:
    return (np.flatnonzero(np.diff([*scored, False]) & scored) + 1).tolist()


def _without_middle(text: str, most: int) -> str:
    """A prompt most often has its task at one of its ends."""
    return text if len(text) <= most else text[: (most + 1) // 2] + text[len(text) - most // 2 :]


def _with_texts_of(conversation: Conversation, most: int) -> Conversation:
    *earlier, response = conversation.messages
    cut = [m | {key: _without_middle(m[key], most) for key in _TEXTS if isinstance(m.get(key), str)} for m in earlier]
    return replace(conversation, messages=[*cut, response])


def _text_lengths(conversation: Conversation) -> list[int]:
    """Of the texts before the last turn, in characters."""
    return [len(m[key]) for m in conversation.messages[:-1] for key in _TEXTS if isinstance(m.get(key), str)]


def _with_prompt_of(conversation: Conversation, characters: int) -> Conversation:
    """Shortens the longest texts before the last turn, to one length, until all have this many characters."""
    lengths = sorted(_text_lengths(conversation))
    most = max((characters - sum(lengths[:whole])) // (len(lengths) - whole) for whole in range(len(lengths)))
    return _with_texts_of(conversation, most)


def _first_exchange(conversation: Conversation) -> Conversation:
    """Up to the first turn that is scored."""
    for index, message in enumerate(conversation.messages):
        says_something = message["content"].strip() or "tool_calls" in message or "reasoning_content" in message
        if message["role"] == "assistant" and message.get("weight") != 0 and says_something:
            return replace(conversation, messages=conversation.messages[: index + 1])
    return conversation


def _without_oldest(conversation: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
    """Leaves out unscored exchanges until the rest can be shortened without becoming shreds."""
    messages = conversation.messages
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if len(questions) < 2:
        return conversation

    def since(question: int) -> Conversation:
        return replace(conversation, messages=messages[: questions[0]] + messages[question:])

    kept = bisect.bisect_left(questions[:-1], True, key=lambda at: fits(_with_texts_of(since(at), _LEGIBLE)))
    return since(questions[kept])


def fitted(
    conversation: Conversation, whole: Tokens, limit: int, encode: Callable[[Conversation], Tokens], tally: Tally
) -> Tokens | None:
    """`whole` is the conversation's tokens, which are too many. None where the template alone leaves no room."""
    tokens, scored = whole
    ends = _end_of_responses(scored)
    if fitting := [end for end in ends if end <= limit]:
        tally[LOST_EXCHANGES] += 1
        return tokens[: fitting[-1]], scored[: fitting[-1]]

    whole_first = _first_exchange(conversation)
    most_prompt = max(limit - (ends[0] - scored.index(True)), limit // 2)
    first = _without_oldest(whole_first, lambda shorter: encode(shorter)[1].index(True) <= most_prompt)
    lost_turns, lost_exchanges = len(first.messages) < len(whole_first.messages), len(ends) > 1
    if lost_turns:
        tokens, scored = encode(first)
        ends = _end_of_responses(scored)
    start = scored.index(True)
    characters = sum(_text_lengths(first))
    bare = encode(_with_prompt_of(first, 0))[1].index(True) if characters else start  # the template's own tokens
    room, prompt, response = limit - bare, start - bare, ends[0] - start
    if room < 2:
        return None
    # A whole response may take half of the room from its prompt, and one that is cut anyway a quarter.
    share = room - response if room - response >= min(prompt, room // 2) else room * 3 // 4
    tally[LOST_EXCHANGES] += lost_exchanges
    tally[LOST_PROMPT] += lost_turns or prompt > share
    while prompt > share:
        characters = characters * share // prompt
        tokens, scored = encode(_with_prompt_of(first, characters))
        prompt = scored.index(True) - bare
    end = _end_of_responses(scored)[0]
    tally[LOST_TAIL] += end > limit
    return tokens[: min(end, limit)], scored[: min(end, limit)]


class Cuts(NamedTuple):
    lengths: list[int]  # that the rows which were too long had
    rows: int  # cut or not
    endless: int  # responses that lost their end token


def check_few_are_cut(cuts: Cuts, limit: int, longest: int, is_chosen: bool, is_allowed: bool) -> None:
    """Unless the user chose `limit`, it is the model's, and no row is cut unasked. A chosen one may cut many rows, but
    not so many that the model has too few examples of how to stop."""
    lengths, rows, endless = cuts
    if not lengths:
        return
    problem = f"{len(lengths):,} of {rows:,} rows are longer than {limit:,} tokens"
    enough = min(longest, rounded_up(max(lengths)))
    left = sum(length > enough for length in lengths)
    cure = f"--seq-len {enough} would cut {left:,}" if enough > limit else "The model has no more positions"
    cure = "The model has too few positions for any of them" if left == len(lengths) and enough > limit else cure
    if not is_allowed and (2 * endless > rows or not is_chosen):
        raise UserError(f"{problem}, and would be cut. {cure}; --allow-cuts trains on them as they are cut.")
    console.note(f"{problem}, and are cut. {cure}")


def rounded_up(length: int) -> int:
    return math.ceil(length / 64) * 64
