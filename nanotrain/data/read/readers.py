"""The one reader behind all commands: it tells a file's format, and yields its rows."""

import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from nanotrain.data.corpus.token_file import LLMC_MAGICS, MAGIC
from nanotrain.data.read import arrow_rows, decoding, json_rows, plain_text, sheet_rows, table_rows
from nanotrain.data.read.row import Row, Tally, Usable, lines_of

BY_SUFFIX = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], "arrow"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "sheet"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".bin": "tokens",
    ".tokens": "tokens",
}
_OTHER_MAGICS = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"{\\rtf")
_STARTS_AS_JSON = re.compile(r'\s*\[?\s*\{\s*"')
_JSON_LINES = re.compile(r'\s*\{\s*".*\}\s*\n\s*\{\s*"')
_COLUMN = r" ?(text|messages|conversations?|instruction|prompt|question|input) ?"
_ROW_KEY = re.compile(rf'"{_COLUMN}"\s*:', re.IGNORECASE)
_NAME = r'"?(#|Unnamed: \d+|[^\W\d][\w/-]*( [\w/()-]+){0,3}) ?"?'
_BETWEEN_TABS = re.compile(rf'(^|\S\t)"?{_COLUMN}"?\t\S|\S\t"?{_COLUMN}"?\t*\r?$', re.IGNORECASE | re.MULTILINE)
_HEADER = re.compile(rf"([\t,;|]?){_NAME}(?P<mark>[\t,;|]){_NAME}((?P=mark){_NAME})*[\t,;|]*")


def _is_table(text: str) -> bool:
    """Whether it starts with a header, under at most a title: names between tabs, or a usual one among others."""
    lines = [line for line in text.splitlines() if line.strip()][:4]
    for line, below in itertools.pairwise(lines):
        if (header := _HEADER.fullmatch(line)) and (header["mark"] in below or '"' in below):
            cells = [cell.strip('"') for cell in line.split(header["mark"])]
            return header["mark"] == "\t" or any(re.fullmatch(_COLUMN, cell, re.IGNORECASE) for cell in cells)
    return bool(_BETWEEN_TABS.search("\n".join(text.splitlines()[:10])))


def format_of(path: Path | str, encoding: str | None = None) -> str:
    """One of BY_SUFFIX's values, "text" or "binary"."""
    if (by_suffix := BY_SUFFIX.get(Path(path).suffix.lower())) in ("arrow", "sheet", "tokens"):
        return by_suffix
    with decoding.unpacked(path) as (name, file):
        head, by_suffix = file.read(8192), BY_SUFFIX.get(Path(name).suffix)
    if head.startswith((MAGIC, *LLMC_MAGICS)):
        return "tokens"
    if by_suffix in ("arrow", "sheet") or (b"\0" in head and head.startswith(arrow_rows.MAGICS)):
        return by_suffix or "arrow"
    encoding = encoding or (decoding.encoding_of(io.BytesIO(head)) if b"\0" in head else "utf-8")
    text = head.decode(encoding or "utf-8", errors="ignore").removeprefix("\ufeff")
    if head.startswith(_OTHER_MAGICS) or "\0" in text:
        return "binary"
    if _STARTS_AS_JSON.match(text) and (_ROW_KEY.search(text) or _JSON_LINES.match(text)):
        return "json"
    return by_suffix or ("tsv" if _is_table(text) else "text")


def file_rows(
    path: Path | str, kind: str, usable: Usable, tally: Tally, encoding: str | None = None, sheet: str | None = None
) -> Iterator[Row]:
    name = str(path)
    with decoding.unpacked(path) as (_, file):
        if kind == "arrow":
            yield from arrow_rows.arrow_rows(arrow_rows.batches_in(file), name)
        elif kind == "sheet":
            yield from sheet_rows.sheet_rows(file, name, usable, sheet, tally)
        else:
            with decoding.decoded(file, name, encoding) as text:
                tally[f"file(s) read as {text.encoding}, which --encoding overrules"] += "utf" not in text.encoding
                if kind == "text":
                    yield from plain_text.text_rows(text, name)
                elif kind == "json":
                    yield from json_rows.json_rows(text, name, usable)
                else:
                    yield from table_rows.csv_rows(lines_of(text, name), name, usable, kind == "tsv", tally)
