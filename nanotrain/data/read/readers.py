"""The one reader behind all commands: it unpacks and decodes a file, tells its format, and yields its rows."""

import contextlib
import io
import itertools
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, TextIO

import fsspec

from nanotrain.common import UserError
from nanotrain.data.read import arrow_rows, json_rows, table_rows
from nanotrain.data.read.row import Row, Tally, Usable, lines_of

# How token files start. llm.c has one magic number for each width of a token, in bytes.
MAGIC = b"NANOTOKS"
LLMC_MAGICS = {struct.pack("<i", 20240520): 2, struct.pack("<i", 20240801): 4}

BY_SUFFIX = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".parquet", ".arrow", ".feather"], "arrow"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], "sheet"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".bin": "tokens",
    ".tokens": "tokens",
}

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd", b'\x04"M\x18': "lz4"}
_ENCODINGS = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp850", "cp874", "cp932", "cp949", "big5", "gb18030"]
_ENCODINGS += ["euc-jp", "koi8-r", "mac-roman", "iso8859-2", *(f"cp{number}" for number in range(1250, 1259))]
_BESIDE = re.compile(r"\.|(readme|licen[cs]e)(\.\w+)?$", re.IGNORECASE)  # an archive's one file
_WESTERN = "’‘“”–—…•£€°±©®àâäáçéèêëíîïñóôöúûüß\xa0".encode("cp1252")

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_OTHER_MAGICS = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"{\\rtf")
_STARTS_AS_JSON = re.compile(r'\s*\[?\s*\{\s*"')
_JSON_LINES = re.compile(r'\s*\{\s*".*\}\s*\n\s*\{\s*"')
_COLUMN = r" ?(text|messages|conversations?|instruction|prompt|question|input) ?"
_ROW_KEY = re.compile(rf'"{_COLUMN}"\s*:', re.IGNORECASE)
_NAME = r'"?(#|Unnamed: \d+|[^\W\d][\w/-]*( [\w/()-]+){0,3}) ?"?'
_BETWEEN_TABS = re.compile(rf'(^|\S\t)"?{_COLUMN}"?\t\S|\S\t"?{_COLUMN}"?\t*\r?$', re.IGNORECASE | re.MULTILINE)
_HEADER = re.compile(rf"([\t,;|]?){_NAME}(?P<mark>[\t,;|]){_NAME}((?P=mark){_NAME})*[\t,;|]*")

_SEPARATOR = re.compile(r"^[ \t]{0,16}<\|endoftext\|>[ \t]{0,16}(?:\n|\Z)", re.MULTILINE)
_CHUNK = 1 << 20  # characters


class SeveralFiles(UserError):
    """An archive does not hold just one file."""


@contextlib.contextmanager
def unpacked(path: Path | str) -> Iterator[tuple[str, BinaryIO]]:
    """The name without its compression, and the bytes. A string is a URL, and an archive stands for its one file."""
    name = re.sub(r"\.(gz|gzip|bz2|xz|zstd?|lz4)$", "", str(path).lower())
    try:
        with path.open("rb") if isinstance(path, Path) else io.BufferedReader(fsspec.open(path).open()) as file:
            compression = next((kind for start, kind in _COMPRESSIONS.items() if file.peek(8).startswith(start)), None)
            if name.endswith((".zip", ".tar", ".tgz")):
                options = {"protocol": "zip"} if name[-3:] == "zip" else {"protocol": "tar", "compression": compression}
                archive = fsspec.filesystem(fo=file, **options)
                members = [member for member in archive.find("") if not _BESIDE.match(Path(member).name)]
                if len(members) != 1:
                    raise SeveralFiles(f"{path} holds {len(members):,} files. Unpack it, and name the folder.")
                yield members[0].lower(), archive.open(members[0])
            else:
                yield name, fsspec.compression.compr[compression](file, mode="rb")
    except Exception as error:  # the libraries' errors have no common base
        if isinstance(error, UserError | MemoryError) or isinstance(path, str):  # hub_rows explains a download's
            raise
        cause = getattr(error, "strerror", None) or f"it is cut short or damaged ({error}). Download or copy it again"
        raise UserError(f"cannot read {path}: {cause}.") from None


def encoding_of(file: BinaryIO) -> str | None:
    """By the first 256 KB that are not ASCII, within 32 MB. A few stray bytes leave it UTF-8: decoding names them."""
    chunks = (file.read(1 << 18) + file.readline(1 << 18) for _ in range(128))
    sample = next((chunk for chunk in chunks if not chunk or not chunk.isascii() or b"\0" in chunk), b"")
    if b"\0" not in sample[:8192]:
        as_utf8 = sample.decode(errors="surrogateescape")
        strays = len(sample) - len(as_utf8.encode(errors="ignore"))
        if len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) >= 2 * strays:
            return "utf-8-sig"
        # Among many lines of English, chardet takes any others for Western European.
        sample = b"".join(line + b"\n" for line in sample.splitlines() if not line.isascii())
    import chardet

    guess = chardet.detect(sample, max_bytes=len(sample), include_encodings=_ENCODINGS, compat_names=False)
    if guess["confidence"] >= 0.04:  # below it, as with a lone é or £, its guesses are often wrong
        return guess["encoding"]
    return "cp1252" if sample.translate(None, _WESTERN).isascii() else None


@contextlib.contextmanager
def decoded(file: BinaryIO, name: str, encoding: str | None) -> Iterator[TextIO]:
    if not (encoding := encoding or encoding_of(file)):
        raise UserError(f"{name} is not UTF-8, and its encoding cannot be told. Name it: --encoding cp1250, say.")
    file.seek(0)
    text = io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding)
    try:
        yield text
    except UnicodeDecodeError as error:
        text.seek(0)
        text.reconfigure(errors="replace")
        line = next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
        cause = f"the byte {error.object[error.start]:#04x} is not valid {error.encoding}"
        raise UserError(f"{name}, line {line}: {cause}. Repair it, or name the file's --encoding.") from None


def _is_table(text: str) -> bool:
    """Whether it starts with a header, under at most a title: names between tabs, or a usual one among others."""
    lines = [line for line in text.splitlines() if line.strip()][:4]
    for line, below in itertools.pairwise(lines):
        if (header := _HEADER.fullmatch(line)) and (header["mark"] in below or '"' in below):
            cells = [cell.strip('"') for cell in line.split(header["mark"])]
            return header["mark"] == "\t" or any(re.fullmatch(_COLUMN, cell, re.IGNORECASE) for cell in cells)
    return bool(_BETWEEN_TABS.search("\n".join(text.splitlines()[:10])))


def format_of(path: Path | str, options: Mapping[str, str]) -> str:
    """One of BY_SUFFIX's values, "text" or "binary". `options` are the source's, and may name it."""
    if "format" in options:
        return options["format"]
    if (by_suffix := BY_SUFFIX.get(Path(path).suffix.lower())) in ("arrow", "sheet", "tokens"):
        return by_suffix
    with unpacked(path) as (name, file):
        head, by_suffix = file.read(8192), BY_SUFFIX.get(Path(name).suffix)
    if head.startswith((MAGIC, *LLMC_MAGICS)):
        return "tokens"
    if by_suffix in ("arrow", "sheet") or (b"\0" in head and head.startswith(arrow_rows.MAGICS)):
        return by_suffix or "arrow"
    encoding = options.get("encoding") or (encoding_of(io.BytesIO(head)) if b"\0" in head else "utf-8")
    text = head.decode(encoding or "utf-8", errors="ignore").removeprefix("\ufeff")
    if head.startswith(_OTHER_MAGICS) or "\0" in text:
        return "binary"
    if _STARTS_AS_JSON.match(text) and (_ROW_KEY.search(text) or _JSON_LINES.match(text)):
        return "json"
    return by_suffix or ("tsv" if _is_table(text) else "text")


def text_rows(text: TextIO, name: str) -> Iterator[Row]:
    """A line holding only <|endoftext|> ends a document. A long one comes in several rows, to save memory."""
    chunks = iter(lambda: text.read(_CHUNK) + text.readline(1 << 20), "")
    for chunk, following in itertools.pairwise(itertools.chain(chunks, [""])):
        *closed, last = _SEPARATOR.split(chunk) if "<|endoftext|>" in chunk else [chunk]
        yield from (Row({"text": document}, name, is_plain=True) for document in closed)
        if following or last.strip() or not closed:
            yield Row({"text": last}, name, is_plain=True, continues=bool(following))


def file_rows(path: Path | str, kind: str, options: Mapping[str, str], usable: Usable, tally: Tally) -> Iterator[Row]:
    """`kind` is what format_of has found."""
    name = str(path)
    if isinstance(path, Path) and path.stat().st_size < 200 and path.read_bytes().startswith(_LFS_POINTER):
        raise UserError(f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull` beside it.")
    if kind == "tokens":
        raise UserError(f"{path} holds token ids, which only pretrain and prepare take. Name the text instead.")
    if kind == "binary":
        raise UserError(
            f"{path} is not text, JSON, CSV, a spreadsheet, Parquet or Arrow: it holds zero bytes, or starts as "
            "another format does. Remove those bytes, name its --encoding, or save it as one of these."
        )
    with unpacked(path) as (_, file):
        if kind == "arrow":
            yield from arrow_rows.arrow_rows(arrow_rows.batches_in(file), name)
        elif kind == "sheet":
            yield from table_rows.sheet_rows(file, name, usable, options.get("sheet"), tally)
        else:
            with decoded(file, name, options.get("encoding")) as text:
                tally[f"file(s) read as {text.encoding}, which --encoding overrules"] += "utf" not in text.encoding
                if kind == "text":
                    yield from text_rows(text, name)
                elif kind == "json":
                    yield from json_rows.json_rows(text, name, usable)
                else:
                    yield from table_rows.csv_rows(lines_of(text, name), name, usable, kind == "tsv", tally)
