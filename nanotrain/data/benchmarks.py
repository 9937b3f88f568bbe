"""Rows that ask which of some texts is the likeliest, tokenized and scored as lm-evaluation-harness does."""

import contextlib
import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from nanotrain.common import UserError
from nanotrain.data.chat.fields import PROMPTS, Columns
from nanotrain.data.chat.turns import as_text
from nanotrain.data.datasets.example import Example
from nanotrain.data.read.row import Row, Tally, plain_name
from nanotrain.data.sources import Source
from nanotrain.data.tokenizer.tokenizer import Tokenizer

_PAIR, _QUERIES = ("sentence_good", "sentence_bad"), ("query", *PROMPTS)


class Item(NamedTuple):
    query: str  # empty for a pair of sentences
    choices: list[str]
    gold: int
    where: str


def _is_header(names: Collection[str]) -> bool:
    return all(name in names for name in _PAIR) or ("choices" in names and "gold" in names)


def is_benchmark(source: Source, columns: Columns) -> bool:
    """By its first row. Naming a response or text column says that the rows are wanted otherwise."""
    own = columns.of(source.options)
    if own.response or own.text or source.holds_tokens or set(source.formats) <= {"text"}:
        return False
    rows = source.rows(lambda names: _is_header(names) or own.usable(names), Tally(), is_quiet=True)
    with contextlib.closing(rows), contextlib.suppress(UserError, StopIteration):  # reading it otherwise will say why
        return _is_header(next(rows).fields)
    return False


def _item(row: Row, prompt_column: str | None) -> Item:
    fields, where = row.fields, row.where
    if all(name in fields for name in _PAIR):
        query, choices, gold = "", [fields[name] for name in _PAIR], 0
    else:
        tried = [plain_name(prompt_column)] if prompt_column else _QUERIES
        if not (name := next((name for name in tried if name in fields), None)) or not _is_header(fields):
            raise row.lacks(f"{tried[0]}, choices and gold", "Name the question's column with --prompt-column")
        query, choices, gold = as_text(fields[name], name, where), fields["choices"], fields["gold"]
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            choices = json.loads(choices)  # a table's cell
    texts = [as_text(choice, "a choice", where) for choice in choices] if isinstance(choices, list) else []
    if len(texts) < 2 or not all(text.strip() for text in texts):
        raise UserError(f'{where} has {choices!r:.60}, not a JSON list of 2 or more non-empty texts: ["a", "b"].')
    places = [str(place) for place in range(len(texts))]
    if (place := str(gold).strip().removesuffix(".0")) not in places:
        raise UserError(f"{where}: gold is {gold!r:.60}, and must be the right choice's place, from 0 to {places[-1]}.")
    return Item(query, texts, int(place), where)


def items_of(source: Source, columns: Columns) -> list[Item]:
    """A tie goes to the first choice, as in lm-eval. A few are let through, but many would inflate the score."""
    items = [_item(row, columns.of(source.options).prompt) for row in source.rows(_is_header, Tally())]
    tied = [item for item in items if item.choices.count(item.choices[item.gold]) > 1]
    if len(tied) > max(1, len(items) / 20):
        raise UserError(
            f"in {len(tied):,} rows, such as {tied[0].where}, a wrong text equals the right one. Repair them."
        )
    return items


def examples_of(items: Sequence[Item], tokenizer: Tokenizer, limit: int) -> list[Example]:
    """One for each choice, which follows its query after a space. A query that is too long loses its start."""
    texts = [text for item in items for text in (item.query.rstrip(), *(f"{item.query} {x}" for x in item.choices))]
    encoded, examples = iter(tokenizer.encode(texts, [True] * len(texts))), []
    for item in items:
        query = next(encoded)
        for _ in item.choices:
            choice = next(encoded)[len(query) :]
            if not 0 < len(choice) <= limit:
                raise UserError(f"{item.where} has a choice of {len(choice):,} tokens, and the model takes {limit:,}.")
            tokens = np.array([*(tokenizer.begin + query or [tokenizer.end]), *choice][-limit - 1 :], np.uint32)
            examples.append(Example(tokens, np.arange(len(tokens)) >= len(tokens) - len(choice)))
    return examples


def are_right(items: Sequence[Item], log_probs: Sequence[Any]) -> tuple[list[bool], list[bool]]:
    """From those of each example's tokens: by each choice's sum, and by that for each of its characters."""
    sums = np.array([float(values.sum()) for values in log_probs])
    by_item = list(zip(items, np.split(sums, np.cumsum([len(item.choices) for item in items])), strict=False))
    plain = [bool(own.argmax() == item.gold) for item, own in by_item]
    return plain, [bool((own / list(map(len, item.choices))).argmax() == item.gold) for item, own in by_item]
