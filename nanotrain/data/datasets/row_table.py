"""A source's rows as tokens, in flat arrays."""

import hashlib
import itertools
from array import array
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from nanotrain.common import files
from nanotrain.data.chat import cutting
from nanotrain.data.chat.cutting import LOST_EXCHANGES, LOST_PROMPT, LOST_TAIL
from nanotrain.data.datasets.example import Example
from nanotrain.data.datasets.responses import Responses
from nanotrain.data.read.row import Row, Tally, short_hash
from nanotrain.data.sources import Source


class Rows:
    """Five bytes a token and 32 a row."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.read = self.dropped = 0
        self.forms: Counter[str] = Counter()  # rows by the fields that were used
        self.used: set[str] = set()  # fields that went into a row beside those
        self.unused: set[str] = set()  # fields that held something
        self.templated = False  # whether any row was more than text
        self.text_bytes = 0  # of the scored tokens of text rows
        self.longest = 0  # of the rows before any cut, but for those in windows
        self.cut: list[int] = []  # the lengths that the rows which were too long had
        self.endless = 0  # responses that lost their end token, or had no room at all
        self.tokens, self.scored = array("I"), bytearray()
        self.starts, self.hashes = array("q", [0]), array("Q")
        self.keys = array("Q")  # hashes of the rows as they were read, which no template or tokenizer changes
        self.prompt_keys = array("Q")  # of the conversations
        self.responses = Responses()

    def __len__(self) -> int:
        return len(self.hashes)

    def count_read(self, row: Row, names: Collection[str], used: Collection[str]) -> set[str]:
        """`names` are the fields that it was recognised by, and `used` further ones. Returns the rest."""
        unused = row.fields.keys() - {*names, *used}
        self.read += 1
        self.forms["/".join(names)] += 1
        self.used.update(used)
        self.unused.update(name for name in unused if name and row.fields[name])
        return unused

    def add(self, tokens: list[int], scored: list[bool], key: bytes) -> None:
        packed, mask = array("I", tokens), bytes(scored)
        self.tokens += packed
        self.scored += mask
        self.starts.append(len(self.tokens))
        self.hashes.append(short_hash(packed.tobytes() + mask))
        self.keys.append(short_hash(key))

    def at(self, index: int) -> Example:
        part = slice(self.starts[index], self.starts[index + 1])
        return Example(np.frombuffer(self.tokens, np.uint32)[part], np.frombuffer(self.scored, bool)[part])

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def longest_response(self) -> int:
        """The most scored tokens in a row."""
        return max(self.scored.count(1, start, end) for start, end in itertools.pairwise(self.starts))

    @property
    def row_lengths(self) -> np.ndarray:
        """These differ from `lengths` where an example has several rows."""
        return self.lengths


def content_of(tables: Sequence[Rows]) -> str:
    return files.fingerprint([(hashlib.sha256(table.hashes).hexdigest(), table.source.weight) for table in tables])


def cuts_of(tables: Sequence[Rows]) -> cutting.Cuts:
    lengths = [length for table in tables for length in table.cut]
    return cutting.Cuts(lengths, sum(table.read for table in tables), sum(table.endless for table in tables))


def counts(tables: Sequence[Rows], tally: Tally) -> dict[str, Any]:
    """For summary.json."""
    sources = [{"name": t.source.name, "rows": t.read, "fields": t.forms, "tokens": len(t.tokens)} for t in tables]
    return {
        "sources": sources,
        "rows_read": sum(table.read for table in tables),
        "rows_dropped": sum(table.dropped for table in tables),
        "rows_truncated": {"exchanges": tally[LOST_EXCHANGES], "prompt": tally[LOST_PROMPT], "tail": tally[LOST_TAIL]},
    }
