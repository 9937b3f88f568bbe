"""A run's --out: one process at a time, and only ever the run that it was started for."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import filelock

from nanotrain.errors import UserError
from nanotrain.files import check_version, claim_folder, is_intact, read_json, with_checksum, write_json
from nanotrain.settings import LENGTHS, flag
from nanotrain.train import checkpoints

T = TypeVar("T")

VERSION = 1
_FORMAT = "nanotrain run"
_OURS = ("final", "checkpoints", "metrics.jsonl", "summary.json", "loss.png")


def _shown(name: str, was: Any, now: Any) -> str:
    if name.startswith("content of "):
        return f"  the {name} differs"
    return f"  {name if ' ' in name else flag(name)} was {json.dumps(was)}, and is now {json.dumps(now)}".replace(
        "null", "not given"
    )


class RunFolder:
    """Until a run has saved something, there is nothing to protect and any settings may replace its own."""

    def __init__(self, path: Path, command: str) -> None:
        self.path, self.final, self.checkpoints = path, path / "final", path / "checkpoints"
        self._stored: dict[str, Any] = {}
        if (path / "run.json").exists():
            stored = read_json(path / "run.json")
            if stored.get("format") != _FORMAT:
                raise UserError(f"{path / 'run.json'} was not written by nanotrain. Choose another --out.")
            check_version(path / "run.json", stored.get("version"), VERSION)
            if checkpoints.steps_in(self.checkpoints) or self.final.exists():
                if not is_intact(stored):
                    raise UserError(
                        f"{path / 'run.json'} is damaged or was edited. Restore it, or start a new run with a folder "
                        f"in {self.checkpoints} as --model."
                    )
                if stored["command"] != command:
                    raise UserError(f"{path} holds a {stored['command']} run. Choose another --out.")
                self._stored = stored
        self._record: dict[str, Any] = {"format": _FORMAT, "version": VERSION, "command": command}
        self._identity: dict[str, Any] = {}
        self._chosen: dict[str, Any] = dict(self._stored.get("chosen", {}))

    @classmethod
    @contextlib.contextmanager
    def locked(cls, path: Path, command: str) -> Iterator["RunFolder"]:
        claim_folder(path, "run.json", _OURS)
        if (
            os.path.isfile(path / "run.lock")
            and (path / "run.lock").stat().st_size
            and not (path / "run.json").exists()
        ):
            raise UserError(f"{path} already holds run.lock, which nanotrain would overwrite. Choose another --out.")
        lock = filelock.FileLock(path / "run.lock")  # the system frees it when its process dies
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another process is running in {path}. Let it finish, or choose another --out.") from None
        try:
            run = cls(path, command)
            if not run.has_progress:
                write_json(path / "run.json", run._record)
            yield run
        finally:
            lock.release()

    @property
    def has_progress(self) -> bool:
        return bool(self._stored)

    def choose(self, name: str, automatic: T, given: T | None = None) -> T:
        """An automatic choice is made once, so that a resume on another machine or day trains the same thing."""
        self._chosen[name] = self._chosen.get(name, automatic) if given is None else given
        return self._chosen[name]

    def expect(self, identity: dict[str, Any], extend: bool = False) -> None:
        """Refuses to go on where these differ from what the run was started with. A key that the run does not
        have belongs to a later release."""
        self._identity |= identity
        stored = self._stored.get("identity", {})
        differing = [name for name, value in identity.items() if stored.get(name, value) != value]
        if differing and not (extend and set(differing) <= set(LENGTHS)):
            lines = "\n".join(_shown(name, stored[name], identity[name]) for name in differing)
            longer = " To make the run longer, add --extend." if set(differing) & set(LENGTHS) and not extend else ""
            raise UserError(
                f"{self.path} holds a different run:\n{lines}\nGo back to those to resume it, or choose another "
                f"--out.{longer}"
            )

    def is_finished(self, steps: int) -> bool:
        if steps < self._stored.get("steps", 0):
            raise UserError(f"--extend can only lengthen the {self._stored['steps']:,} steps of {self.path}.")
        return self.final.exists() and steps == self._stored.get("steps")

    def begin(self, steps: int) -> None:
        if self.final.exists():
            if not checkpoints.steps_in(self.checkpoints):
                raise UserError(f"{self.path} has no checkpoint to extend from. Use it as --model, with a new --out.")
            checkpoints.set_aside(self.final, f"step-{self._stored['steps']}")
        facts = {"steps": steps, "identity": self._identity, "chosen": self._chosen}
        write_json(self.path / "run.json", with_checksum(self._record | facts))
