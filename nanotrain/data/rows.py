"""A source's rows as tokens, each cut to the length limit, in flat arrays."""

import functools
import hashlib
import itertools
import json
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nanotrain.common import UserError, console, files
from nanotrain.data.documents import QUOTED_SPECIAL
from nanotrain.data.example import Example
from nanotrain.data.fields import Columns, Conversation
from nanotrain.data.readers.row import LARGEST_ROW, Tally, too_large
from nanotrain.data.sources import Source
from nanotrain.data.templates import Span, Template
from nanotrain.data.tokenizer import Tokenizer

NOTHING_TO_SCORE = "row(s) dropped: nothing to score"
EMPTY_PROMPT = "row(s) have an empty prompt"
LOST_EXCHANGES = "row(s) too long: lost their last exchanges"
LOST_PROMPT = "row(s) too long: lost the start of their prompt"
LOST_TAIL = "row(s) too long: lost their tail and their end token"

_Tokens = tuple[list[int], list[bool]]


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


class Rows:
    """Five bytes a token and 24 a row."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.read = self.dropped = 0
        self.forms: Counter[str] = Counter()  # rows by the fields that were used
        self.unused: set[str] = set()  # fields that held something
        self.templated = False  # whether any row was more than text
        self.text_bytes = 0  # of the scored tokens of text rows
        self.tokens, self.scored = array("I"), bytearray()
        self.starts, self.hashes = array("q", [0]), array("Q")
        self.keys = array("Q")  # hashes of the rows as they were read, which no template or tokenizer changes

    def __len__(self) -> int:
        return len(self.hashes)

    def add(self, tokens: list[int], scored: list[bool], key: bytes) -> None:
        packed, mask = array("I", tokens), bytes(scored)
        self.tokens += packed
        self.scored += mask
        self.starts.append(len(self.tokens))
        self.hashes.append(_hash(packed.tobytes() + mask))
        self.keys.append(_hash(key))

    def at(self, index: int) -> Example:
        part = slice(self.starts[index], self.starts[index + 1])
        return Example(np.frombuffer(self.tokens, np.uint32)[part], np.frombuffer(self.scored, bool)[part])

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)


def content_of(tables: Sequence[Rows]) -> str:
    return files.fingerprint([(hashlib.sha256(table.hashes).hexdigest(), table.source.weight) for table in tables])


def counts(tables: Sequence[Rows], tally: Tally) -> dict[str, Any]:
    """For summary.json."""
    sources = [{"name": t.source.name, "rows": t.read, "fields": t.forms, "tokens": len(t.tokens)} for t in tables]
    return {
        "sources": sources,
        "rows_read": sum(table.read for table in tables),
        "rows_dropped": sum(table.dropped for table in tables),
        "rows_truncated": {"exchanges": tally[LOST_EXCHANGES], "prompt": tally[LOST_PROMPT], "tail": tally[LOST_TAIL]},
    }


def _fitted(tokens: list[int], scored: list[bool], limit: int, begin: int, tally: Tally) -> _Tokens:
    """`begin` tokens at the start always stay."""
    if len(tokens) <= limit:
        return tokens, scored
    ends = [at for at in range(1, len(tokens) + 1) if scored[at - 1] and (at == len(tokens) or not scored[at])]
    end = max((at for at in ends if at <= limit), default=ends[0])
    tally[LOST_EXCHANGES] += end < len(tokens)
    spare = max(0, scored.index(True) - max(begin, 1))  # one token must come before the first scored one
    cut = min(spare, max(0, end - limit))
    tally[LOST_PROMPT] += cut > 0
    tally[LOST_TAIL] += end - cut > limit
    kept = slice(begin + cut, min(end, limit + cut))
    return tokens[:begin] + tokens[kept], scored[:begin] + scored[kept]


@dataclass
class RowEncoder:
    tokenizer: Tokenizer
    make_template: Callable[[], Template]  # only conversations need one
    columns: Columns
    limit: int
    parse_special: bool
    whole_text: bool = False  # a long `text` row becomes several, as a text file does, instead of losing its tail

    @functools.cached_property
    def template(self) -> Template:
        return self.make_template()

    def _contents(self, rows: Rows, tally: Tally) -> Iterator[tuple[str | Conversation, bool]]:
        """Each row, and whether it is kept whole in several windows."""
        earlier = ""
        for row in rows.source.rows(self.columns.usable, tally):
            names, content, used = self.columns.read(row)
            if isinstance(content, str):
                content, earlier = earlier + content, ""
                if len(content) > LARGEST_ROW:
                    raise too_large(row.where)
                if row.continues:
                    earlier = content
                    continue
            rows.read += 1
            rows.forms["/".join(names)] += 1
            rows.unused.update(name for name in row.fields.keys() - {*names, *used} if name and row.fields[name])
            yield content, row.is_plain or (self.whole_text and isinstance(content, str))

    def _spans(self, content: str | Conversation, tally: Tally) -> list[Span]:
        texts = [content] if isinstance(content, str) else [message["content"] for message in content.messages]
        tally[QUOTED_SPECIAL] += not self.parse_special and any(map(self.tokenizer.special_pattern.search, texts))
        if isinstance(content, Conversation):
            tally[EMPTY_PROMPT] += any(m["role"] == "user" and not m["content"].strip() for m in content.messages)
            return self.template.spans(content, tally)
        if not content.strip():
            return []
        parts: list[str | int] = self.tokenizer.split_special(content) if self.parse_special else [content]
        if len(parts) > 1 and parts[-2] == self.tokenizer.end and str(parts[-1]).isspace():
            parts.pop()
        return [Span(parts if parts[-1] == self.tokenizer.end else [*parts, self.tokenizer.end], True)]

    def _tokens(self, spans: list[Span], encoded: list[list[int]], begin: list[int]) -> _Tokens:
        flags = [span.scored for span in spans for _ in span.parts]
        tokens = list(itertools.chain.from_iterable(encoded))
        scored = [flag for flag, ids in zip(flags, encoded, strict=True) for _ in ids]
        if tokens[: len(begin)] != begin:
            tokens, scored = begin + tokens, [False] * len(begin) + scored
        elif len(tokens) > 1 and tokens[0] == tokens[1] == self.tokenizer.id_of(self.tokenizer.named.get("bos_token")):
            tokens, scored = tokens[1:], scored[1:]  # the template's, and one that the user wrote
        return tokens, [False, *scored[1:]]

    def _add(
        self, rows: Rows, content: str | Conversation, whole: bool, tokens: list[int], scored: list[bool], tally: Tally
    ) -> None:
        as_read = content if isinstance(content, str) else json.dumps(content.messages, sort_keys=True, default=str)
        key = as_read.encode()
        if not any(scored):
            tally[NOTHING_TO_SCORE] += 1
            rows.dropped += 1
        elif whole:
            unscored = "" if self.tokenizer.begin else self.tokenizer.decode(tokens[:1]).replace("\ufffd", "?")
            rows.text_bytes += len(key) - len(unscored.encode())
            text_key = _hash(key)
            for first in range(0, len(tokens) - 1, self.limit):
                window = slice(first, first + self.limit + 1)
                rows.add(tokens[window], [False, *scored[window][1:]], b"%d/%d" % (text_key, first))
        else:
            begin = tokens[0] == self.tokenizer.id_of(self.tokenizer.named.get("bos_token"))
            rows.add(*_fitted(tokens, scored, self.limit, int(begin), tally), key)

    def encode(self, source: Source, tally: Tally) -> Rows:
        rows = Rows(source)
        contents = self._contents(rows, tally)
        with console.progress(f"Reading {source.name}", None, unit=" rows") as bar:
            while batch := list(itertools.islice(contents, 128)):
                spans = [self._spans(content, tally) for content, _ in batch]
                parts = [[part for span in row for part in span.parts] for row in spans]
                encoded = self.tokenizer.encode_parts(parts, [True] * len(parts))
                for (content, whole), row, ids in zip(batch, spans, encoded, strict=True):
                    rows.templated |= isinstance(content, Conversation)
                    begin = self.tokenizer.begin if isinstance(content, str) else self.template.begin
                    self._add(rows, content, whole, *self._tokens(row, ids, begin), tally)
                bar.update(len(batch))
        if not rows.read:
            raise UserError(f"{source.name} holds no rows. Check the path, or leave it out.")
        if not len(rows):
            raise UserError(
                f"none of the {rows.read:,} rows of {source.name} has anything to score: their "
                f"{' or '.join(rows.forms)} fields are empty or hold no response. Check the columns."
            )
        return rows
