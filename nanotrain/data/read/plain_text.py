"""Plain text: a file is a document, and a line holding only <|endoftext|> ends one."""

import itertools
import re
from collections.abc import Iterator
from typing import TextIO

from nanotrain.data.read.row import Row

_SEPARATOR = re.compile(r"^[ \t]{0,16}<\|endoftext\|>[ \t]{0,16}(?:\n|\Z)", re.MULTILINE)
_CHUNK = 1 << 20  # characters


def text_rows(text: TextIO, name: str) -> Iterator[Row]:
    """A long document comes in several rows, so that no file has to fit in memory."""
    chunks = iter(lambda: text.read(_CHUNK) + text.readline(1 << 20), "")
    for chunk, following in itertools.pairwise(itertools.chain(chunks, [""])):
        *closed, last = _SEPARATOR.split(chunk) if "<|endoftext|>" in chunk else [chunk]
        yield from (Row({"text": document}, name, is_plain=True) for document in closed)
        if following or last.strip() or not closed:
            yield Row({"text": last}, name, is_plain=True, continues=bool(following))
