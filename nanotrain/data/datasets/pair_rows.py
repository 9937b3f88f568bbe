"""Turns a source's preferences into tokens. Both rows of a pair keep the same prompt, also where they are cut."""

import itertools
import os
from array import array
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np

from nanotrain.common import UserError, console
from nanotrain.data import prompts
from nanotrain.data.chat import cutting, pairs
from nanotrain.data.chat.cutting import LOST_TAIL, Tokens
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.chat.marks import Marks
from nanotrain.data.datasets.example import Example, Pair
from nanotrain.data.datasets.row_table import Rows
from nanotrain.data.datasets.rows import OWN_SYSTEM, RowEncoder
from nanotrain.data.read.row import Tally
from nanotrain.data.sources import Source

IDENTICAL = "pair(s) dropped: their two answers are the same"
IDENTICAL_WHEN_CUT = "pair(s) dropped: their answers differ only past --seq-len"
EMPTY_ANSWER = "pair(s) dropped: an answer is empty"

_BATCH_PAIRS = 32


class Pairs(Rows):
    """A pair is stored as one row, the chosen and then the rejected. Its key is its prompt's, so that no held-out
    prompt is trained on with other answers."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.templated, self._splits = True, array("q")

    def add_pair(self, chosen: Tokens, rejected: Tokens, prompt_key: int) -> None:
        self.add(chosen[0] + rejected[0], chosen[1] + rejected[1], b"%d" % prompt_key)
        self._splits.append(len(chosen[0]))
        self.prompt_keys.append(prompt_key)

    def at(self, index: int) -> Any:
        (tokens, scored), split = super().at(index), self._splits[index]
        return Pair(Example(tokens[:split], scored[:split]), Example(tokens[split:], scored[split:]))

    @property
    def lengths(self) -> np.ndarray:
        """One more than the tokens that the model reads, as for a single row."""
        return super().lengths - 1

    @property
    def row_lengths(self) -> np.ndarray:
        return np.concatenate([self._splits, super().lengths - self._splits])


def _prompt_key(chosen: Conversation) -> int:
    is_scored = [m["role"] == "assistant" and m.get("weight") != 0 for m in chosen.messages]
    first_scored = is_scored.index(True) if any(is_scored) else len(is_scored)
    return prompts.prompt_key(replace(chosen, messages=chosen.messages[:first_scored]))


class PairEncoder(RowEncoder):
    @classmethod
    def like(cls, encoder: RowEncoder) -> "PairEncoder":
        """It shares the other's template, which learns of its stop tokens as it is used."""
        values: dict[str, Any] = {field.name: getattr(encoder, field.name) for field in fields(encoder)}
        values["make_template"] = lambda: encoder.template
        return cls(**values)

    def _preferences(self, table: Pairs, tally: Tally) -> Iterator[tuple[Conversation, Conversation]]:
        options = table.source.options
        columns = self.columns.of(options)
        marks = Marks(table.source.name, options.get("marks", "none"))  # a label is seldom a verdict on both answers
        for row in table.source.rows(lambda names: bool(pairs.answer_columns(names, options)), tally):
            names, chosen, rejected, used = pairs.read(row, columns, options)
            table.count_read(row, names, used)
            if column := marks.against(row, set(), None):
                tally[f"pair(s) dropped: {column:.60} marks them as bad"] += 1
                table.dropped += 1
                continue
            tally[OWN_SYSTEM] += bool(self.system) and chosen.messages[0]["role"] == "system"
            yield chosen.with_system(self.system), rejected.with_system(self.system)
        marks.check_clear()

    def _cut(self, chats: tuple[Conversation, ...], rows: list[Tokens], tally: Tally) -> list[Tokens] | None:
        """The longer row is cut as any other is, and the shorter takes over its prompt."""
        long, short = (0, 1) if len(rows[0][0]) >= len(rows[1][0]) else (1, 0)
        tails_lost = tally[LOST_TAIL]
        starts = [scored.index(True) for _, scored in rows]
        if not (kept := self._fitted(chats[long], rows[long], self.limit, tally)):
            return None
        common = len(os.path.commonprefix([tokens[: min(starts)] for tokens, _ in rows]))  # noqa: RUF071 (no paths)
        prompt = kept[0][: kept[1].index(True) - (starts[long] - common)]
        tokens, scored = prompt + rows[short][0][common:], [False] * len(prompt) + rows[short][1][common:]
        tally[LOST_TAIL] += len(tokens) > self.limit and tally[LOST_TAIL] == tails_lost  # a pair counts once
        other = tokens[: self.limit], scored[: self.limit]
        return [kept, other] if long == 0 else [other, kept]

    def _add(self, table: Pairs, chats: tuple[Conversation, ...], rows: list[Tokens], tally: Tally) -> str | None:
        """Returns why the pair is dropped, if it is."""
        if not all(any(scored) for _, scored in rows):
            return EMPTY_ANSWER
        if rows[0] == rows[1]:
            return IDENTICAL
        longest = max(len(tokens) for tokens, _ in rows)
        table.longest = max(table.longest, longest)
        if longest > self.limit:
            tails_lost = tally[LOST_TAIL]
            cut = self._cut(chats, rows, tally)
            table.cut.append(longest)
            table.endless += not cut or tally[LOST_TAIL] > tails_lost
            if not cut or not all(any(scored) for _, scored in cut):
                return cutting.NO_ROOM
            if all(one == other for one, other in zip(cut[0][0], cut[1][0], strict=False)):
                return IDENTICAL_WHEN_CUT
            rows = cut
        table.add_pair(rows[0], rows[1], _prompt_key(chats[0]))
        return None

    def encode(self, source: Source, tally: Tally) -> Pairs:
        table, reasons = Pairs(source), Tally()
        read = self._preferences(table, tally)
        with console.progress(f"Reading {source.name}", None, iterable=read, unit=" pairs") as bar:
            preferences = iter(bar)
            while batch := list(itertools.islice(preferences, _BATCH_PAIRS)):
                of_rejected = Tally()  # its notes on prompts would repeat those of the chosen rows
                chosen = self._encoded([chats[0] for chats in batch], tally)
                rejected = self._encoded([chats[1] for chats in batch], of_rejected)
                for chats, *rows in zip(batch, chosen, rejected, strict=True):
                    if reason := self._add(table, chats, rows, tally):
                        reasons[reason] += 1
                tally.update({note: count for note, count in of_rejected.items() if "prompt" not in note})
        table.dropped += reasons.total()
        tally.update(reasons)
        if not len(table):
            why = "; ".join(f"{count:,} {reason}" for reason, count in reasons.items()) or "it has no rows to keep"
            raise UserError(f"{source.name} holds no pair to learn from: {why}. Check the columns and --seq-len.")
        return table
