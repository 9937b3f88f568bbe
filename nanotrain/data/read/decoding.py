"""Turns a file into text with LF line ends, whatever it was compressed and encoded with."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

import fsspec

from nanotrain.common import UserError

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"(\xb5/\xfd": "zstd", b'\x04"M\x18': "lz4"}
_ENCODINGS = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp850", "cp874", "cp932", "cp949", "big5", "gb18030"]
_ENCODINGS += ["euc-jp", "koi8-r", "mac-roman", "iso8859-2", *(f"cp{number}" for number in range(1250, 1259))]
_BESIDE = re.compile(r"\.|(readme|licen[cs]e)(\.\w+)?$", re.IGNORECASE)  # an archive's one file
_WESTERN = "’‘“”–—…•£€°±©®àâäáçéèêëíîïñóôöúûüß\xa0".encode("cp1252")


class SeveralFiles(UserError): ...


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
