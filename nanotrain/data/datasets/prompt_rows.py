"""Turns a source's rows into prompts for a model to answer and a reward to judge."""

import json
from collections.abc import Callable
from typing import Any

from nanotrain.common import UserError, console
from nanotrain.data import prompts
from nanotrain.data.chat import turns
from nanotrain.data.chat.fields import RESPONSES, Columns, Conversation
from nanotrain.data.chat.marks import Marks
from nanotrain.data.datasets.example import Prompt
from nanotrain.data.datasets.row_table import Rows, short_hash
from nanotrain.data.read.row import Row, Tally, plain_name
from nanotrain.data.sources import Source

EMPTY = "row(s) dropped: they have no prompt"
TOO_LONG = "row(s) dropped: their prompt and --max-new-tokens together exceed --seq-len"

_REFERENCES = ("ground_truth", "answer", "reference", "target", "solution", *RESPONSES, "label")


class Prompts(Rows):
    """Each ends with a token that stands for its answer. Its key is its prompt's."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.templated = True
        self.details: list[tuple[Any, dict[str, Any], str | None, str]] = []  # the fields of a Prompt, but its tokens
        self.answer_columns: set[str] = set()

    def at(self, index: int) -> Any:
        return Prompt(super().at(index).tokens[:-1], *self.details[index])

    @property
    def columns(self) -> dict[str, None]:
        return dict.fromkeys(name for _, columns, _, _ in self.details for name in columns)

    @property
    def references(self) -> list[str | None]:
        return [reference for _, _, reference, _ in self.details]


def _reference(
    row: Row,
    columns: Columns,
) -> tuple[str | None, str]:
    """And where it is: in its response column, or else in the last turn of its chat."""
    usual = [columns.response] if columns.response else [*_REFERENCES, columns.trained.get("response", "")]
    name = next((name for name in map(plain_name, usual) if name and name in row.fields), None)
    value = None
    if name:
        value = row.fields[name]
    elif not columns.response:
        value = next(filter(turns.holds_turns, row.fields.values()), None)
    if turns.holds_turns(value):
        last = turns.as_messages(value, "the response", row.where)[-1]
        value = last["content"] if last["role"] == "assistant" else None
    text = json.dumps(value, default=str) if isinstance(value, dict | list) else turns.as_text(value, "", row.where)
    return text if text.strip() else None, name or "the last turn"


def _as_given(row: Row, conversation: Conversation) -> str | list[dict[str, Any]]:
    if not any(map(turns.holds_turns, row.fields.values())):
        return conversation.messages[-1]["content"]
    return [{key: value for key, value in turn.items() if key != "weight"} for turn in conversation.messages]


def _other_columns(row: Row) -> dict[str, Any]:
    return {name: value for name, value in row.as_given().items() if plain_name(name) != "prompt"}


def encode(
    source: Source,
    columns: Columns,
    system: str | None,
    ids_of: Callable[[Conversation], list[int]],
    end: int,
    limit: int,
    new_tokens: int,
    tally: Tally,
) -> Prompts:
    """A prompt that leaves no room is dropped, because cutting it would change what the reward asks for."""
    table, own, seen = Prompts(source), columns.of(source.options), set[str]()
    marks = Marks(source.name, source.options.get("marks", None if own.asks else "none"))
    rows = prompts.prompts_of([source], columns, system, tally)
    with console.progress(f"Reading {source.name}", None, iterable=rows, unit=" rows") as questions:
        for row, conversation, _, read in questions:
            if isinstance(conversation, UserError):
                raise conversation
            unused = table.count_read(row, read[:1], read[1:])
            seen.update(row.fields)
            reference, answer_column = _reference(row, own)
            unused = set() if own.passes_others_on else unused - {answer_column, *own.ignored}
            if column := marks.against(row, unused, reference):
                tally[f"row(s) dropped: {column:.60} marks their answer as bad"] += 1
                table.dropped += 1
                continue
            ids = [] if conversation.is_empty else ids_of(conversation)
            table.longest = max(table.longest, len(ids) + new_tokens)
            if not ids or len(ids) + new_tokens > limit:
                tally[TOO_LONG if ids else EMPTY] += 1
                table.dropped += 1
                if ids:
                    table.cut.append(len(ids) + new_tokens)
                continue
            given, others = _as_given(row, conversation), _other_columns(row)
            table.answer_columns.update([answer_column] if reference else [])
            key = prompts.prompt_key(conversation)
            table.prompt_keys.append(key)
            table.add([*ids, end], [False] * len(ids) + [True], b"%d" % key)
            for_rewards = json.dumps([others, reference], default=str)  # a resume must find these unchanged too
            table.hashes[-1] ^= short_hash(for_rewards.encode())
            table.details.append((given, others, reference, row.where))
    marks.check_clear()
    if own.response and table.read and plain_name(own.response) not in seen:
        raise UserError(f"no row of {source.name} has the column {own.response:.60}. Name another as the response.")
    if 20 * len(table.cut) > table.read:
        problem = f"{len(table.cut):,} of the {table.read:,} prompts of {source.name} leave no room for their answer"
        raise UserError(f"{problem}. Lower --max-new-tokens from {new_tokens:,}, or use --seq-len {max(table.cut)}.")
    if not len(table):
        raise UserError(f"{source.name} holds no prompts. Check the path and --prompt-column.")
    return table
