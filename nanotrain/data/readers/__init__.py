"""The one reader behind all commands: it tells a file's format, and yields its rows."""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Literal

from nanotrain.common import UserError
from nanotrain.data.readers import arrow_rows, csv_rows, decoding, json_rows, plain_text
from nanotrain.data.readers.row import Row, Tally
from nanotrain.data.token_file import LLMC_MAGICS, MAGIC

Format = Literal["text", "json", "csv", "tsv", "arrow", "tokens", "binary"]

_BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".bin": "tokens",
    ".tokens": "tokens",
}
_OTHER_MAGICS = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"BZh91AY", b"\xfd7zXZ")
_STARTS_AS_JSON = re.compile(r'\s*\[?\s*\{\s*"')
_JSON_LINES = re.compile(r'\s*\{\s*".*\}\s*\n\s*\{\s*"')
_ROW_KEY = re.compile(r'" ?(text|messages|conversations?|instruction|prompt|question|input) ?"\s*:', re.IGNORECASE)


def format_of(path: Path) -> Format:
    name = re.sub(r"\.(gz|zstd?)$", "", path.name.lower())
    by_suffix = _BY_SUFFIX.get(Path(name).suffix, "text")
    if by_suffix in ("arrow", "tokens"):
        return by_suffix
    with decoding.unpacked(path) as file:
        head = file.read(8192)
    if head.startswith((MAGIC, *LLMC_MAGICS)):
        return "tokens"
    encoding = decoding.wide_or_marked_encoding(head)
    if b"\0" in head and head.startswith((arrow_rows.PARQUET_MAGIC, arrow_rows.ARROW_FILE_MAGIC)):
        return "arrow"
    if head.startswith(_OTHER_MAGICS) or (b"\0" in head and not encoding):
        return "binary"
    text = head.decode(encoding or "utf-8", errors="ignore")
    return "json" if _STARTS_AS_JSON.match(text) and (_ROW_KEY.search(text) or _JSON_LINES.match(text)) else by_suffix


def file_rows(path: Path, usable: Callable[[Collection[str]], bool], tally: Tally) -> Iterator[Row]:
    """`usable` says whether a row with these columns can be trained on, which is how a header is found."""
    match format_of(path):
        case "text":
            return plain_text.text_rows(decoding.text_chunks(path, tally), str(path))
        case "json":
            return json_rows.json_rows(decoding.text_chunks(path, tally), str(path), usable)
        case "csv" | "tsv" as kind:
            return csv_rows.csv_rows(decoding.text_chunks(path, tally), str(path), usable, kind == "tsv", tally)
        case "arrow":
            return arrow_rows.arrow_rows(path)
        case "tokens":
            raise UserError(f"{path} holds token ids, which only pretrain and prepare take. Name the text instead.")
    raise UserError(
        f"{path} is not text, JSON, CSV, Parquet or Arrow: it holds zero bytes, or starts as another format does. "
        "Unpack it, remove those bytes, or save it as one of these."
    )
