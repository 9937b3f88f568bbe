"""A run's --out: one process at a time, and only ever the run that it was started for."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import filelock

from nanotrain import console
from nanotrain.errors import UserError
from nanotrain.files import (
    check_version,
    fingerprint,
    is_intact,
    make_folder,
    read_json,
    refuse_foreign,
    with_checksum,
    write_json,
)
from nanotrain.settings import LENGTHS, flag
from nanotrain.train import checkpoints
from nanotrain.train.world import World

T = TypeVar("T")

VERSION = 1
_FORMAT = "nanotrain run"
_OURS = ("final", "checkpoints", "metrics.jsonl", "summary.json", "loss.png")
_CONTENTS = {
    "content.examples": "content of --data, as --template and the tokenizer turn it into tokens,",
    "content.tokens": "tokenized data",
    "content.has_start": "starting point",
}


def _shown(name: str, was: Any, now: Any) -> str:
    kind, _, key = name.rpartition(".")
    if kind == "content":
        return f"  the {_CONTENTS.get(name, f'content of {flag(key)}')} differs"
    what = f"the model's {key}" if kind else "--batch-size times --grad-accum" if key == "step_size" else flag(key)
    return f"  {what} was {json.dumps(was)}, and is now {json.dumps(now)}".replace("null", "not given")


def _stored_record(path: Path) -> dict[str, Any]:
    """run.json or, where that is lost or damaged, the copy in the newest checkpoint."""
    file, copy = path / "run.json", checkpoints.newest_run_record(path / "checkpoints")
    try:
        record = read_json(file) if file.exists() else {}
    except UserError:
        if not copy:
            raise
        record = {}
    if copy and not is_intact(record):
        console.note(f"{file} is missing or damaged, so the copy in the newest checkpoint is used")
        record = copy
    if record or file.exists():
        if record.get("format") != _FORMAT:
            raise UserError(f"{file} was not written by nanotrain. Choose another --out.")
        check_version(file, record.get("version"), VERSION)
        if not is_intact(record):
            raise UserError(f"{file} is damaged or was edited. Restore it, or choose another --out.")
    return record


def _lock(path: Path, stack: contextlib.ExitStack) -> None:
    make_folder(path)
    if not (path / "run.json").exists() and os.path.isfile(path / "run.lock"):
        refuse_foreign(path, ["run.lock"] if (path / "run.lock").stat().st_size else [])
    try:  # the system frees the lock when its process dies
        stack.enter_context(filelock.FileLock(path / "run.lock").acquire(blocking=False))
    except filelock.Timeout:
        raise UserError(f"another process is running in {path}. Let it finish, or choose another --out.") from None


class RunFolder:
    """Until a run has saved something, there is nothing to protect and any settings may replace its own."""

    def __init__(self, path: Path, command: str, world: World) -> None:
        self.path, self.final, self.checkpoints, self.world = path, path / "final", path / "checkpoints", world
        if not world.leads and not (path / "run.lock").exists():
            raise UserError(f"rank {world.rank} cannot see {path}. Put --out on storage that all machines share.")
        stored = _stored_record(path)
        if "steps" not in stored:  # no run has begun here
            refuse_foreign(path, _OURS)
        saved = checkpoints.steps_in(self.checkpoints) or self.final.exists() or (path / "summary.json").exists()
        self._stored = stored if saved else {}
        if self._stored and stored["command"] != command:
            raise UserError(f"{path} holds a {stored['command']} run. Choose another --out.")
        self._header: dict[str, Any] = {"format": _FORMAT, "version": VERSION, "command": command}
        self._identity: dict[str, Any] = {}
        self._chosen: dict[str, Any] = dict(self._stored.get("chosen", {}))
        if not stored and world.leads:
            write_json(path / "run.json", with_checksum(self._header))

    @classmethod
    @contextlib.contextmanager
    def locked(cls, path: Path, command: str, world: World) -> Iterator["RunFolder"]:
        with contextlib.ExitStack() as stack:
            world.on_leader(lambda: _lock(path, stack))
            yield world.leader_first(lambda: cls(path, command, world))

    @property
    def has_progress(self) -> bool:
        return bool(self._stored)

    def choose(self, name: str, automatic: T, given: T | None = None) -> T:
        """An automatic choice is made once, so that a resume on another machine or day trains the same thing."""
        self._chosen[name] = self.world.on_leader(lambda: self._chosen.get(name, automatic) if given is None else given)
        return self._chosen[name]

    def chosen(self, name: str) -> Any:
        return self._chosen.get(name)

    def processes(self, per_process: int) -> int:
        """How many times `per_process` a step takes. The same flags keep a run's step under any number of ranks."""
        stored = self._stored.get("identity", {}).get("step_size")
        is_same_step = stored in (None, per_process * self.world.size)
        return self.choose("processes", 1, self.world.size if is_same_step else None)

    def expect(self, identity: dict[str, Any], extend: bool = False) -> None:
        """Refuses to go on where these differ from what the run was started with. Older runs lack the key of a
        new setting, so its value must be None where it means what they did."""
        self._identity |= identity
        stored = self._stored.get("identity", self._identity)
        differing = [name for name, value in identity.items() if stored.get(name) != value]
        if differing and not (extend and set(differing) <= set(LENGTHS)):
            lines = "\n".join(_shown(name, stored.get(name), identity[name]) for name in differing)
            longer = " To make the run longer, add --extend." if set(differing) & set(LENGTHS) and not extend else ""
            raise UserError(
                f"{self.path} holds a different run:\n{lines}\nGo back to those to resume it, or choose another "
                f"--out.{longer}"
            )

    def is_finished(self, steps: int) -> bool:
        saved = checkpoints.steps_in(self.checkpoints)
        reached = self._stored["steps"] if self.final.exists() else max(saved, default=0)
        if steps < reached:
            raise UserError(f"--extend cannot shorten {self.path}, which has taken {reached:,} steps.")
        return self.final.exists() and steps == reached

    def begin(self, steps: int) -> dict[str, Any]:
        """Returns the record, for checkpoints to carry."""
        return self.world.on_leader(lambda: self._begin(steps))

    def _begin(self, steps: int) -> dict[str, Any]:
        if self.final.exists():
            if not checkpoints.steps_in(self.checkpoints):
                raise UserError(f"{self.path} has no checkpoint to extend from. Use it as --model, with a new --out.")
            checkpoints.set_aside(self.final, f"step-{self._stored['steps']}")
        # A key that an older run lacks stays out while it is None: resolve.py tells that run's release by it.
        identity = self._stored.get("identity", self._identity)
        identity = identity | {name: value for name, value in self._identity.items() if identity.get(name) != value}
        origin = self._stored.get("origin") or fingerprint(identity)
        record = self._header | {"origin": origin, "steps": steps, "identity": identity, "chosen": self._chosen}
        write_json(self.path / "run.json", with_checksum(record))
        return with_checksum(record)
