"""Reading JSON with clear errors, and writing files and folders that are complete or absent."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, console

PARTIAL = ".nanotrain-partial"  # ends the name of whatever is still being written
_WAITS_FOR_A_READER = (0.05, 0.2, 0.75, 2.0)  # in seconds


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore or repair it.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object. Restore or repair it.")
    return value


def check_version(path: Path, found: object, known: int) -> None:
    if type(found) is not int or found < 1:
        raise UserError(f"{path} has no valid format version; it is damaged or was not written by nanotrain.")
    if found > known:
        raise NewerFormat(f"{path} has format version {found}, and this nanotrain reads up to {known}. Upgrade it.")


class NewerFormat(UserError):
    """Not damage: a later release wrote this."""


def write_json(path: Path, value: object) -> None:
    with atomic(path) as partial:
        # backslashreplace writes the lone surrogates of an undecodable file name as JSON escapes.
        text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def samples(path: Path, start: int = 0) -> Iterator[bytes]:
    """The file from `start` on: all of it up to 64 MB, else 64 MB spread evenly. Blocks start at multiples of 4."""
    block, size = 1 << 20, path.stat().st_size - start
    spread = [(size - block) * index // 63 // 4 * 4 for index in range(64)]
    with path.open("rb") as file:
        for offset in range(0, size, block) if size <= 64 * block else spread:
            file.seek(start + offset)
            yield file.read(block)


def sampled_sha256(path: Path) -> str:
    """For weights and token ids, which are large and which nobody edits in one place."""
    digest = hashlib.sha256(str(path.stat().st_size).encode())
    for block in samples(path):
        digest.update(block)
    return digest.hexdigest()


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def with_checksum(record: dict[str, Any]) -> dict[str, Any]:
    content = {key: value for key, value in record.items() if key != "checksum"}
    return content | {"checksum": fingerprint(content)}


def is_intact(record: dict[str, Any]) -> bool:
    return record.get("checksum") == with_checksum(record)["checksum"]


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def rename(path: Path, target: Path) -> Path:
    """Replaces a file or an empty folder. Windows moves nothing that is open, and a virus scanner opens new files."""
    if sys.platform != "win32":
        return path.replace(target)
    if path.is_dir() and target.is_dir():
        target.rmdir()
    for seconds in _WAITS_FOR_A_READER:
        with contextlib.suppress(PermissionError):
            return path.replace(target)
        time.sleep(seconds)
    try:
        return path.replace(target)
    except PermissionError:
        held = target if target.exists() else path
        raise InUse(f"cannot replace or move {held}. Close the program that has it open, and try again.") from None


class InUse(UserError):
    """Another program has a file open, which only Windows minds."""


def set_aside(path: Path, label: str) -> Path:
    """Renames it to NAME-label, or to NAME-label-2 and so on."""
    aside, number = path.with_name(f"{path.name}-{label}"), 1
    while os.path.lexists(aside):
        number += 1
        aside = path.with_name(f"{path.name}-{label}-{number}")
    return rename(path, aside)


def write_keeping_earlier(path: Path, content: bytes) -> None:
    """For a file that the user may have edited."""
    if path.exists() and (path.is_dir() or path.read_bytes() != content):
        console.note(f"the earlier {path.name} is now {set_aside(path, 'earlier')}")
    with atomic(path) as partial:
        partial.write_bytes(content)


def flush_to_disk(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's own cache
        import fcntl

        with contextlib.suppress(OSError):  # not every file system can do more
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync(path: Path) -> None:
    is_folder = path.is_dir()
    if is_folder and sys.platform == "win32":  # which cannot open one
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        flush_to_disk(descriptor)
    except OSError as error:
        if not is_folder or error.errno != errno.EINVAL:  # shared drives sync no folders
            raise
    finally:
        os.close(descriptor)


def check_is_free(path: Path) -> None:
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} exists already, and nothing is overwritten. Remove it, or choose another --out.")


@contextlib.contextmanager
def atomic(path: Path, replaces: bool = True) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder, which is then synced and renamed to `path`."""
    partial = path.with_name(path.name + PARTIAL)
    remove(partial)
    try:
        yield partial
        for written in [*(partial.rglob("*") if partial.is_dir() else ()), partial]:
            sync(written)
        if not replaces:
            check_is_free(path)
        rename(partial, path)
        sync(path.parent)
    finally:
        remove(partial)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make the folder {folder}: {error.strerror}. Choose another --out.") from None


def lock(path: Path, guarded: Path | None = None) -> contextlib.AbstractContextManager[Any]:
    """For its folder, unless something else is `guarded`. The system frees it when its process dies."""
    import filelock

    try:
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        problem = f"another process is using {guarded or path.parent}"
        raise UserError(f"{problem}. Let it finish, or choose another --out.") from None


@contextlib.contextmanager
def writing_alone(out: Path) -> Iterator[None]:
    """Holds a lock beside an output, and leaves no file behind."""
    make_folder(out.parent)
    file = out.with_name(f".{out.name}.lock")
    with lock(file, out):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows keeps what is open, and there filelock removes it
                file.unlink()


def refuse_foreign(folder: Path, names: Iterable[str]) -> None:
    if foreign := [name for name in names if os.path.lexists(folder / name)]:
        listed = ", ".join(foreign[:5]) + " and more" * (len(foreign) > 5)
        raise UserError(f"{folder} already holds {listed}, which nanotrain did not write. Choose another --out.")
