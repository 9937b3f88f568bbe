"""Plain text: a file is a document, and a line holding only <|endoftext|> ends one."""

import itertools
import re
from collections.abc import Iterable, Iterator

from nanotrain.data.readers.row import Row

_SEPARATOR = re.compile(r"[ \t]{0,16}<\|endoftext\|>[ \t]{0,16}\n")
_LONGEST_SEPARATOR = 46


def _separators(text: str, at_line_start: bool) -> Iterator[re.Match[str]]:
    if "<|endoftext|>" in text:
        for match in _SEPARATOR.finditer(text):
            if text[match.start() - 1] == "\n" if match.start() else at_line_start:
                yield match


def text_rows(chunks: Iterable[str], name: str) -> Iterator[Row]:
    """A long document comes in several rows, so that no file has to fit in memory."""
    rest, line, at_line_start, is_open = "", 1, True, False
    for chunk in itertools.chain(chunks, [""]):
        text, start = rest + chunk, 0
        for match in _separators(text if chunk else text + "\n", at_line_start):
            yield Row({"text": text[start : match.start()]}, f"{name}, line {line}", is_plain=True)
            line += text.count("\n", start, match.end())
            start, is_open = match.end(), False
        rest, at_line_start = text[start:], at_line_start or start > 0
        if chunk and len(rest) > 2 * _LONGEST_SEPARATOR and rest.strip():
            sent, rest = rest[:-_LONGEST_SEPARATOR], rest[-_LONGEST_SEPARATOR:]
            yield Row({"text": sent}, f"{name}, line {line}", is_plain=True, continues=True)
            line, at_line_start, is_open = line + sent.count("\n"), sent.endswith("\n"), True
    if is_open or rest.strip():
        yield Row({"text": rest}, f"{name}, line {line}", is_plain=True)
