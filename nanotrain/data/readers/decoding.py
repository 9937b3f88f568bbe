"""Turns a file into text with LF line ends, whatever it was compressed and encoded with."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from nanotrain.common import UserError
from nanotrain.data.readers.row import Tally

_CHUNK = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            magic = file.peek(4)[:4]
            if magic.startswith(b"\x1f\x8b"):
                yield cast(BinaryIO, gzip.GzipFile(fileobj=file))
            elif magic == b"\x28\xb5\x2f\xfd":
                import pyarrow

                yield pyarrow.CompressedInputStream(file, "zstd")
            else:
                yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"it is cut short or damaged ({error})"
        raise UserError(f"cannot read {path}: {cause}.") from None


def wide_or_marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark names, or UTF-16 where zero bytes fall as they do in such text."""
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    head = head[:4096]
    for name, high in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if 0 < head.count(0) * 0.9 <= high.count(0) and high.count(0) * 10 >= len(high):
            text = head.decode(name, errors="ignore")
            if all(c >= " " or c in "\t\n\r\f" for c in text):
                return name
    return None


def _narrow_encoding(chunk: bytes) -> str:
    """Decides on the first chunk that is not ASCII."""
    with contextlib.suppress(UnicodeDecodeError):
        codecs.getincrementaldecoder("utf-8")().decode(chunk, final=len(chunk) < _CHUNK)
        return "utf-8"
    # Western text has a few accents among ASCII. Anything else would be garbled, so UTF-8 gets to report it.
    marks = chunk.translate(bytes(128) + b"\1" * 128)
    western = chunk.decode(errors="ignore").isascii() and marks.count(b"\1" * 4) * 40 <= marks.count(1)
    return "cp1252" if western else "utf-8"


def text_chunks(path: Path, tally: Tally) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    with unpacked(path) as file:
        chunk, line = file.read(_CHUNK), 1
        encoding = wide_or_marked_encoding(chunk)
        decoder = codecs.getincrementaldecoder(encoding or "ascii")()
        while True:
            if not encoding and not chunk.isascii():
                encoding = _narrow_encoding(chunk)
                decoder = codecs.getincrementaldecoder(encoding)()
                if encoding == "cp1252":
                    tally["file(s) read as Windows-1252, not being UTF-8"] += 1
            try:
                text = newlines.decode(decoder.decode(chunk, final=not chunk), final=not chunk)
            except UnicodeDecodeError as error:
                line += error.object.count(b"\n", 0, error.start)
                raise UserError(
                    f"{path}, line {line}: the byte {error.object[error.start]:#04x} is not valid {encoding}. "
                    "The file is damaged, or in an encoding that cannot be told. Save it as UTF-8."
                ) from None
            line += text.count("\n")
            if text:
                yield text
            if not chunk:
                return
            chunk = file.read(_CHUNK)
