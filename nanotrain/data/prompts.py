"""Rows as prompts to be answered, with their references where they have any."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from nanotrain.common import UserError
from nanotrain.common.files import short_hash
from nanotrain.data.chat import doubts
from nanotrain.data.chat.doubts import Doubt
from nanotrain.data.chat.fields import Columns, Conversation
from nanotrain.data.chat.marks import Marks
from nanotrain.data.chat.turns import Message
from nanotrain.data.read.row import NO_COLUMN, Row, Tally, plain_name
from nanotrain.data.read.table_rows import ABOVE_HEADER
from nanotrain.data.sources import Source

_MOST_TITLE_LINES = 2  # above the header of a single column


class Question(NamedTuple):
    row: Row
    prompt: Conversation | UserError
    reference: str | None = None  # None where there is nothing to compare with
    columns: tuple[str, ...] = ()  # that the prompt is from


def _split_at_last_response(conversation: Conversation) -> tuple[Conversation, Message]:
    messages = conversation.messages
    last = max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=None)
    if last is None:
        return conversation, {"content": ""}
    return dataclasses.replace(conversation, messages=messages[:last]), messages[last]


def _without_final_responses(messages: Iterable[Message]) -> list[Message]:
    kept = list(messages)
    while kept and kept[-1]["role"] == "assistant":
        kept.pop()
    return kept


def prompt_key(conversation: Conversation) -> int:
    """A hash of what was asked before the last response, but for the system message, case and spacing."""
    asked = _without_final_responses(m for m in conversation.messages if m["role"] != "system")
    texts = (" ".join(f"{m['content']} {m.get('context', '')}".lower().split()) for m in asked)
    return short_hash("\n".join(texts).encode())


def _for_prompts(columns: Columns, names: Collection[str], spare: str) -> Columns:
    """With an empty NO_COLUMN as its response, a prompt is read like any other row. Where no column has a name that
    is usual for a prompt, `spare` serves."""
    ignored = columns.ignored | {plain_name(columns.response)} if columns.response else columns.ignored
    columns = dataclasses.replace(columns, ignored=ignored, reasoning=NO_COLUMN)
    if columns.holds_conversation(names):
        return dataclasses.replace(columns, response=None)
    columns = dataclasses.replace(columns, text=None, prompt=columns.prompt or columns.text, response=NO_COLUMN)
    if columns.prompt or columns.usable([*names, NO_COLUMN]):
        return columns
    return dataclasses.replace(columns, prompt=spare if spare in names else None)


def _is_header(columns: Columns, names: Collection[str]) -> bool:
    return _for_prompts(columns, names, "text").usable([*names, NO_COLUMN])


def only_column(rows: Iterable[Row], columns: Columns) -> str | None:
    """The one column that all rows have together, unless the model answers with it."""
    found: set[str] = set()
    for row in rows:
        found.update(filter(None, row.fields))
        if len(found) > 1:
            return None
    return next(iter(found - {plain_name(columns.trained.get("response", ""))}), None)


def prompt_in(row: Row, columns: Columns, only: str | None, tally: Tally) -> tuple[Conversation, tuple[str, ...]]:
    """And the columns that it is from. A last response is left out. `only` is what only_column found."""
    row = columns.visible(row)
    if only and not _is_header(columns, row.fields):
        doubts.check_is_a_name(row, only)
    columns = _for_prompts(columns, row.fields, only or "text")
    row = row._replace(fields=row.fields | {NO_COLUMN: ""}, is_plain=False)
    content = columns.read(row) if columns.usable(row.fields) else None
    if not content or isinstance(content.value, str):  # the latter for a text beside an empty chat
        raise row.lacks(columns.wanted or "a prompt", "Name one with --prompt-column")
    conversation = content.value
    read = tuple(dict.fromkeys(name for name in (*content.names, *content.used) if name != NO_COLUMN))
    tally[f"row(s) have their prompt from {', '.join(read):.200}"] += 1
    return dataclasses.replace(conversation, messages=_without_final_responses(conversation.messages)), read


def _lines_as_rows(rows: Iterator[Row]) -> Iterator[Row]:
    """A text file has a prompt on each line that holds anything."""
    place, first = None, 1
    for row in rows:
        if not row.is_plain:
            yield row
            continue
        first, place = first if row.where == place else 1, row.where
        lines = row.fields["text"].split("\n")
        for number, line in enumerate(lines, first):
            if line.strip():
                yield Row({"text": line}, f"{row.where}, line {number}")
        first += len(lines) - row.continues


def prompts_of(sources: Sequence[Source], columns: Columns, system: str | None, tally: Tally) -> Iterator[Question]:
    """A row that cannot be read has the error in place of its prompt."""
    for source in sources:
        own, seen = columns.of(source.options), Tally()
        is_header = functools.partial(_is_header, own)
        only = only_column(source.rows(is_header, seen), own)
        if only and not own.names and seen[ABOVE_HEADER] > _MOST_TITLE_LINES:
            raise UserError(
                f"{source.name} has one column, and '{only:.60}' looks like its header, but {seen[ABOVE_HEADER]} lines "
                "above it may be prompts. Name the header with --prompt-column."
            )
        for row in _lines_as_rows(source.rows(is_header, tally)):
            try:
                prompt, read = prompt_in(row, own, only, tally)
                yield Question(row, prompt.with_system(system), columns=read)
            except Doubt:
                raise
            except UserError as error:
                yield Question(row, error.with_traceback(None))


def questions_of(
    sources: Sequence[Source], columns: Columns, system: str | None, flag: str = "--answers"
) -> Iterator[Question]:
    """Each row's last response is its reference, unless it is empty, a tool call, switched off or marked as bad."""
    for source in sources:
        own, marks = columns.of(source.options), Marks(source.name, source.options.get("marks"))
        for row in source.rows(own.usable, Tally()):
            names, content, used = own.read(row)
            if isinstance(content, str):
                raise UserError(
                    f"{flag} needs a response, and {row.where} is only text. Name the columns with "
                    "--prompt-column and --response-column."
                )
            prompt, response = _split_at_last_response(content.with_system(system))
            is_bad = marks.against(row, row.fields.keys() - {*names, *used, *own.ignored}, response["content"])
            counts = response["content"].strip() and response.get("weight") != 0 and "tool_calls" not in response
            yield Question(row, prompt, response["content"] if counts and not is_bad else None)
