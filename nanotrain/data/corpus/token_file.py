"""Token ids on disk: our own format (internals/formats.md), llm.c's, and headerless uint16."""

import contextlib
import functools
import os
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nanotrain.common import UserError, files
from nanotrain.data.read.readers import LLMC_MAGICS, MAGIC

VERSION, HEADER_SIZE = 1, 256
_FIELDS = struct.Struct("<8sIIQIIQQI32s32sI")  # magic, version, then Header; a CRC-32 of these follows
_LLMC_HEADER_SIZE = 1024


@dataclass(frozen=True)
class Header:
    item_size: int
    count: int
    vocab_size: int
    end_token: int
    documents: int
    pieces: int  # of the source's text, which is where writing goes on
    exhausted: bool  # else a token budget ended it
    tokenizer: bytes  # fingerprints
    source: bytes
    sample_crc: int = 0  # of the ids, as `files.samples` gives them; 0 until the file is finished

    def pack(self) -> bytes:
        fields = _FIELDS.pack(MAGIC, VERSION, *vars(self).values())
        return (fields + struct.pack("<I", zlib.crc32(fields))).ljust(HEADER_SIZE, b"\0")


def _damaged(path: Path, why: str) -> UserError:
    return UserError(f"{path} is damaged: {why}. Prepare or copy it again.")


def _unpack(head: bytes, path: Path) -> Header:
    if len(head) < HEADER_SIZE or not head.startswith(MAGIC):
        raise _damaged(path, "its header is missing or cut short")
    _, version, *fields = _FIELDS.unpack_from(head)
    files.check_version(path, version, VERSION)
    header = Header(*fields)
    if header.pack() != head[:HEADER_SIZE] or header.item_size not in (2, 4):
        raise _damaged(path, "its header fails its checksum")
    return header


def _in_use(path: Path) -> UserError:
    return UserError(
        f"a live run is reading {path}, which this command would move or rewrite. Let that run finish, or choose "
        "another --out."
    )


@contextlib.contextmanager
def _locked(paths: Iterable[Path], exclusive: bool) -> Iterator[None]:
    """The lock is on the file itself, so it needs no right to write, and the system frees it when its process dies."""
    with contextlib.ExitStack() as stack:
        for path in paths:
            file = stack.enter_context(path.open("r+b" if exclusive and os.access(path, os.W_OK) else "rb"))
            if sys.platform == "win32":  # there, a file that is open cannot be moved
                continue
            import fcntl

            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
            except BlockingIOError:
                raise _in_use(path) from None
            except OSError:
                pass  # some network file systems have no locks, and training must still work there
        yield


def reading(paths: Iterable[Path]) -> contextlib.AbstractContextManager[None]:
    """Keeps our token files in place for a run. Any number of runs may share them."""
    return _locked([path for path in paths if path.suffix == ".tokens"], exclusive=False)


def moving(paths: Iterable[Path]) -> contextlib.AbstractContextManager[None]:
    """Refuses, before anything has moved, if a run is reading one of these."""
    if sys.platform != "win32":
        return _locked(paths, exclusive=True)
    for path in list(paths):
        try:
            files.rename(path, path)
        except files.InUse:
            raise _in_use(path) from None
    return contextlib.nullcontext()


class TokenFile:
    """Reads a run of tokens at a time rather than mapping the file, so memory stays flat over an epoch."""

    def __init__(self, path: Path) -> None:
        self.path, self.header = path, None
        with path.open("rb") as file:
            head, size = file.read(_LLMC_HEADER_SIZE), os.fstat(file.fileno()).st_size
        if head.startswith(MAGIC) or path.suffix == ".tokens":
            self.header = _unpack(head, path)
            self.start, self.item_size, self.count = HEADER_SIZE, self.header.item_size, self.header.count
        elif head[:4] in LLMC_MAGICS:
            self.start, self.item_size = _LLMC_HEADER_SIZE, LLMC_MAGICS[head[:4]]
            self.count = int.from_bytes(head[8:12], "little")
        elif head.startswith((b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"\x93NUMPY")):
            raise UserError(f"{path} is compressed or an archive, not bare token ids. Unpack it.")
        else:
            self.start, self.item_size, self.count = 0, 2, size // 2
        if size != self.start + self.count * self.item_size:
            raise _damaged(path, f"{size:,} bytes cannot be its {self.count:,} tokens of {self.item_size} bytes")

    def check_sample(self, vocab_size: int) -> None:
        """Finds damage or a wrong tokenizer before the run starts. `read` checks the range of every id."""
        crc, is_bare = 0, not self.start
        for block in files.samples(self.path, self.start):
            ids, crc = self._checked(block, vocab_size), zlib.crc32(block, crc)
            if is_bare and (vocab_size > 1 << 16 or (len(ids) >= 64 and not ids[1::2].any())):
                raise UserError(
                    f"{self.path} has no header, so it is read as uint16, but its ids or its tokenizer need uint32. "
                    "Convert it, or give the text to --data."
                )
        if self.header and crc != self.header.sample_crc:
            raise _damaged(self.path, "its ids fail their checksum")

    def _checked(self, raw: bytes, vocab_size: int) -> np.ndarray:
        ids = np.frombuffer(raw, f"<u{self.item_size}")
        if len(ids) and ids.max() >= vocab_size:
            raise UserError(
                f"{self.path} holds the token id {ids.max():,}, beyond the vocabulary of {vocab_size:,}. It is "
                "damaged, or --tokenizer is not the one that wrote it."
            )
        return ids

    def read(self, first: int, count: int, vocab_size: int) -> np.ndarray:
        with self.path.open("rb", buffering=0) as file:
            file.seek(self.start + first * self.item_size)
            raw = file.read(count * self.item_size)
        if len(raw) != count * self.item_size:
            raise _damaged(self.path, "it was cut short during the run")
        return self._checked(raw, vocab_size)


class TokenWriter:
    """Writes beside `path` until `finish`, and goes on from what an earlier writer committed."""

    def __init__(self, path: Path, empty: Header) -> None:
        self.path, self.partial, self.header = path, path.with_name(path.name + files.PARTIAL), empty
        if path.exists():
            with moving([path]):
                files.rename(path, self.partial)
        self.partial.touch()
        self._file = self.partial.open("r+b")
        try:
            found = _unpack(self._file.read(HEADER_SIZE), self.partial)
            whole = self.partial.stat().st_size >= HEADER_SIZE + found.count * found.item_size
            if whole and (found.tokenizer, found.source) == (empty.tokenizer, empty.source):
                self.header = found
        except UserError:
            pass  # nothing was committed
        self._file.truncate(HEADER_SIZE + self.header.count * self.header.item_size)
        self.commit()

    def close(self) -> None:
        self._file.close()

    def add(self, ids: np.ndarray, pieces: int, documents: int) -> None:
        old = self.header
        self._file.seek(HEADER_SIZE + old.count * old.item_size)
        self._file.write(ids.astype(f"<u{old.item_size}").tobytes())
        self.header = replace(
            old, count=old.count + len(ids), pieces=old.pieces + pieces, documents=old.documents + documents
        )

    def commit(self) -> None:
        """The header counts tokens only once they are safely on disk."""
        self._file.flush()
        files.flush_to_disk(self._file.fileno())
        self._file.seek(0)
        self._file.write(self.header.pack())
        self._file.flush()

    def finish(self, exhausted: bool) -> None:
        self._file.flush()
        crc = functools.reduce(lambda crc, block: zlib.crc32(block, crc), files.samples(self.partial, HEADER_SIZE), 0)
        self.header = replace(self.header, exhausted=exhausted, sample_crc=crc)
        self.commit()
        self._file.close()
        files.sync(self.partial)
        files.rename(self.partial, self.path)
        files.sync(self.path.parent)
