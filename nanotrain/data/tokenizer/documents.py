"""A document as pieces of even size, and their tokens, on every core."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from nanotrain.data.read.row import Row
from nanotrain.data.tokenizer.tokenizer import Tokenizer

QUOTED_SPECIAL = "row(s) hold special-token strings, which stay text (--parse-special-tokens makes them tokens)"

# A token file records how many pieces it holds: changing how they are cut needs a new `corpus.ENCODING`.
_PIECE, _LONGEST_PIECE = 8 << 10, 256 << 10
# Where no tokenizer joins the two sides: before a lone space between letters, or after a lone line break.
_SAFE_CUT = re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])|(?<=\S\n)(?=[^\W\d_])")
_BATCH = 1 << 20  # characters


class Piece(NamedTuple):
    text: str
    opens: bool  # its document
    closes: bool


def parts_of(first: Row, later: Iterator[Row]) -> Iterator[str]:
    """The text of the document that starts with `first`."""
    row = first
    yield row.fields["text"]
    while row.continues:
        row = next(later)
        yield row.fields["text"]


def cut(parts: Iterable[str]) -> Iterator[Piece]:
    """One document, cut where that changes no token."""
    text, opens = "", True
    for part, next_part in itertools.pairwise(itertools.chain(parts, [None])):
        text, start = text + (part or ""), 0
        while len(text) - start > (2 * _PIECE if next_part is None else _LONGEST_PIECE):
            safe = _SAFE_CUT.search(text, start + _PIECE, start + _LONGEST_PIECE)
            if not safe and len(text) - start <= _LONGEST_PIECE:
                break
            end = safe.start() if safe else start + _LONGEST_PIECE
            yield Piece(text[start:end], opens, False)
            start, opens = end, False
        text = text[start:]
    yield Piece(text, opens, True)


def batches(stream: Iterable[Piece], characters: int) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in stream:
        batch.append(piece)
        size += len(piece.text) + 64
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Encoded(NamedTuple):
    pieces: list[Piece]
    ids: np.ndarray
    ends: np.ndarray  # of each piece in `ids`


def encode(batch: list[Piece], tokenizer: Tokenizer, parse_special: bool) -> Encoded:
    parts = [tokenizer.split_special(piece.text) if parse_special else [piece.text] for piece in batch]
    runs = []
    for piece, encoded in zip(batch, tokenizer.encode_parts(parts, [piece.opens for piece in batch]), strict=True):
        ids = encoded[0] if len(encoded) == 1 else list(itertools.chain.from_iterable(encoded))
        if piece.opens and ids[: len(tokenizer.begin)] != tokenizer.begin:
            ids = tokenizer.begin + ids
        if piece.closes and ids[-1:] != [tokenizer.end]:
            ids.append(tokenizer.end)
        runs.append(ids)
    ends = np.cumsum([len(ids) for ids in runs])
    return Encoded(batch, np.fromiter(itertools.chain.from_iterable(runs), np.uint32, ends[-1]), ends)


def encoded(stream: Iterable[Piece], tokenizer: Tokenizer, parse_special: bool) -> Iterator[Encoded]:
    """Two batches are under way at once, so the tokenizer's threads have work while Python reads and writes."""
    pending: deque[Future[Encoded]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in batches(stream, _BATCH):
            pending.append(pool.submit(encode, batch, tokenizer, parse_special))
            if len(pending) > 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
