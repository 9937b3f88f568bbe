"""Turns a source's preferences into tokens. Both rows of a pair keep the same prompt, also where they are cut."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace

from nanotrain.common import UserError, console
from nanotrain.data import prompts
from nanotrain.data.chat import cutting, pairs
from nanotrain.data.chat.cutting import LOST_TAIL, Tokens
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.chat.marks import Marks
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.data.datasets.encoder import OWN_SYSTEM, RowEncoder
from nanotrain.data.read.row import Tally
from nanotrain.data.sources import Source

IDENTICAL = "pair(s) dropped: their two answers are the same"
IDENTICAL_WHEN_CUT = "pair(s) dropped: their answers differ only past --seq-len"
EMPTY_ANSWER = "pair(s) dropped: an answer is empty"

_BATCH_PAIRS = 32

Chats = tuple[Conversation, Conversation]  # with the chosen and the rejected answer


def _prompt_key(chosen: Conversation) -> int:
    is_scored = [m["role"] == "assistant" and m.get("weight") != 0 for m in chosen.messages]
    first_scored = is_scored.index(True) if any(is_scored) else len(is_scored)
    return prompts.prompt_key(replace(chosen, messages=chosen.messages[:first_scored]))


def _preferences(encoder: RowEncoder, source: Source, dataset: Dataset, tally: Tally) -> Iterator[Chats]:
    options, system = source.options, encoder.system
    columns = encoder.columns.of(options)
    marks = Marks(source.name, options.get("marks", "none"))  # a label is seldom a verdict on both answers
    for row in source.rows(lambda names: bool(pairs.answer_columns(names, options)), tally):
        names, chosen, rejected, used = pairs.read(row, columns, options)
        dataset.count_read(row, names, used)
        if column := marks.against(row, set(), None):
            dataset.drop(f"pair(s) dropped: {column:.60} marks them as bad", tally)
            continue
        tally[OWN_SYSTEM] += bool(system) and chosen.messages[0]["role"] == "system"
        yield chosen.with_system(system), rejected.with_system(system)
    marks.check_clear()


def _cut(encoder: RowEncoder, chats: Chats, rows: list[Tokens], tally: Tally) -> list[Tokens] | None:
    """The longer row is cut as any other is, and the shorter takes over its prompt."""
    long, short = (0, 1) if len(rows[0][0]) >= len(rows[1][0]) else (1, 0)
    limit, tails_lost = encoder.limit, tally[LOST_TAIL]
    starts = [scored.index(True) for _, scored in rows]
    if not (kept := encoder.fitted(chats[long], rows[long], limit, tally)):
        return None
    common = len(os.path.commonprefix([tokens[: min(starts)] for tokens, _ in rows]))  # noqa: RUF071 (no paths)
    prompt = kept[0][: kept[1].index(True) - (starts[long] - common)]
    tokens, scored = prompt + rows[short][0][common:], [False] * len(prompt) + rows[short][1][common:]
    tally[LOST_TAIL] += len(tokens) > limit and tally[LOST_TAIL] == tails_lost  # a pair counts once
    other = tokens[:limit], scored[:limit]
    return [kept, other] if long == 0 else [other, kept]


def _add(encoder: RowEncoder, dataset: Dataset, chats: Chats, rows: list[Tokens], tally: Tally) -> str | None:
    """Returns why the pair is dropped, if it is."""
    if not all(any(scored) for _, scored in rows):
        return EMPTY_ANSWER
    if rows[0] == rows[1]:
        return IDENTICAL
    longest = max(len(tokens) for tokens, _ in rows)
    dataset.longest = max(dataset.longest, longest)
    if longest > encoder.limit:
        tails_lost = tally[LOST_TAIL]
        cut = _cut(encoder, chats, rows, tally)
        dataset.cut.append(longest)
        dataset.endless += not cut or tally[LOST_TAIL] > tails_lost
        if not cut or not all(any(scored) for _, scored in cut):
            return cutting.NO_ROOM
        if all(one == other for one, other in zip(cut[0][0], cut[1][0], strict=False)):
            return IDENTICAL_WHEN_CUT
        rows = cut
    dataset.prompt_keys.append(key := _prompt_key(chats[0]))
    dataset.add(rows, b"%d" % key)  # so that no held-out prompt is trained on with other answers
    return None


def encode_pairs(encoder: RowEncoder, source: Source, tally: Tally) -> Dataset:
    dataset, reasons = Dataset(source.name, source.weight), Tally()
    dataset.templated = True
    read = _preferences(encoder, source, dataset, tally)
    with console.progress(f"Reading {source.name}", None, iterable=read, unit=" pairs", delay=1) as bar:
        preferences = iter(bar)
        while batch := list(itertools.islice(preferences, _BATCH_PAIRS)):
            of_rejected = Tally()  # its notes on prompts would repeat those of the chosen rows
            chosen = encoder.encoded([chats[0] for chats in batch], tally)
            rejected = encoder.encoded([chats[1] for chats in batch], of_rejected)
            for chats, *rows in zip(batch, chosen, rejected, strict=True):
                if reason := _add(encoder, dataset, chats, rows, tally):
                    dataset.drop(reason, reasons)
            tally.update({note: count for note, count in of_rejected.items() if "prompt" not in note})
    tally.update(reasons)
    if not len(dataset):
        why = "; ".join(f"{count:,} {reason}" for reason, count in reasons.items()) or "it has no rows to keep"
        raise UserError(f"{source.name} holds no pair to learn from: {why}. Check the columns and --seq-len.")
    return dataset
