"""Turns a source's rows into prompts for a model to answer and a reward to judge."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from nanotrain.common import UserError, console
from nanotrain.data import prompts
from nanotrain.data.chat import turns
from nanotrain.data.chat.fields import RESPONSES, Columns, Conversation
from nanotrain.data.chat.marks import Marks
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.data.read.row import Row, Tally, plain_name
from nanotrain.data.sources import Source

EMPTY = "row(s) dropped: they have no prompt"
TOO_LONG = "row(s) dropped: their prompt and --max-new-tokens together exceed --seq-len"

_REFERENCES = ("ground_truth", "answer", "reference", "target", "solution", *RESPONSES, "label")


class Prompt(NamedTuple):
    """What a reward may want to know of a row."""

    given: str | list[dict[str, Any]]  # text or turns, as the row has it
    columns: dict[str, Any]
    reference: str | None  # the row's own answer
    answer_column: str  # where that is from
    where: str


def _reference(row: Row, columns: Columns) -> tuple[str | None, str]:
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


def encode_prompts(
    encoder: RowEncoder, source: Source, tally: Tally, ids_of: Callable[[Conversation], list[int]], new_tokens: int
) -> Dataset:
    """Each ends with a token that stands for its answer, and has a Prompt as its details. One that leaves no room is
    dropped, because cutting it would change what the reward asks for."""
    dataset, own, seen = Dataset(source.name, source.weight), encoder.columns.of(source.options), set[str]()
    dataset.templated = True
    marks = Marks(source.name, source.options.get("marks", None if own.asks else "none"))
    rows = prompts.prompts_of([source], encoder.columns, encoder.system, tally)
    with console.progress(f"Reading {source.name}", None, iterable=rows, unit=" rows", delay=1) as questions:
        for row, conversation, _, read in questions:
            if isinstance(conversation, UserError):
                raise conversation
            unused = dataset.count_read(row, read[:1], read[1:])
            seen.update(row.fields)
            reference, answer_column = _reference(row, own)
            unused = set() if own.passes_others_on else unused - {answer_column, *own.ignored}
            if column := marks.against(row, unused, reference):
                dataset.drop(f"row(s) dropped: {column:.60} marks their answer as bad", tally)
                continue
            if conversation.is_empty:
                dataset.drop(EMPTY, tally)
                continue
            encoder.check_could_fit(conversation)
            ids = ids_of(conversation)
            dataset.longest = max(dataset.longest, len(ids) + new_tokens)
            if len(ids) + new_tokens > encoder.limit:
                dataset.drop(TOO_LONG, tally)
                dataset.cut.append(len(ids) + new_tokens)
                continue
            others = {name: value for name, value in row.as_given().items() if plain_name(name) != "prompt"}
            prompt = Prompt(_as_given(row, conversation), others, reference, answer_column, row.where)
            dataset.prompt_keys.append(key := prompts.prompt_key(conversation))
            tokens = [*ids, encoder.template.end], [False] * len(ids) + [True]
            dataset.add([tokens], b"%d" % key, prompt, hashed=[others, reference])
    marks.check_clear()
    if own.response and dataset.read and plain_name(own.response) not in seen:
        raise UserError(f"no row of {source.name} has the column {own.response:.60}. Name another as the response.")
    if 20 * len(cut := dataset.cut) > dataset.read:
        problem = f"{len(cut):,} of the {dataset.read:,} prompts of {source.name} leave no room for their answer"
        raise UserError(f"{problem}. Lower --max-new-tokens from {new_tokens:,}, or use --seq-len {max(cut)}.")
    if not len(dataset):
        raise UserError(f"{source.name} holds no prompts. Check the path and --prompt-column.")
    return dataset
