"""A run's --out: one process at a time, and only ever the run that it was started for."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from nanotrain.common import UserError, console, files
from nanotrain.config import run_record
from nanotrain.run import overwrite, stored_rows
from nanotrain.train.distributed import ProcessGroup

T = TypeVar("T")

_OURS = ("final", "checkpoints", *overwrite.RECORDS)


def lock(path: Path, stack: contextlib.ExitStack) -> None:
    files.make_folder(path)
    file = path / "run.lock"
    if not (path / run_record.FILE).exists() and os.path.isfile(file) and file.stat().st_size:
        files.refuse_foreign(path, [file.name])
    stack.enter_context(files.lock(file))


class RunFolder:
    """Until a run has saved something, there is nothing to protect and any settings may replace its own."""

    def __init__(
        self, path: Path, command: str, settings: dict[str, Any], processes: ProcessGroup, overwrites: bool = False
    ) -> None:
        """With `overwrites`, an earlier run stays until the new one begins, so a mistaken command costs nothing."""
        self.path, self.final, self.command, self.processes = path, path / "final", command, processes
        if not processes.is_main and not (path / "run.lock").exists():
            raise UserError(f"rank {processes.rank} cannot see {path}. Put --out on storage that all machines share.")
        record, file = run_record.read(path), path / run_record.FILE
        if record and not run_record.is_whole(file):
            console.note(f"{file} is missing or damaged, so the copy in the newest checkpoint is used")
        if not record or not record.steps:  # no run has begun here
            files.refuse_foreign(path, _OURS)
        self._earlier_files = record.chosen.get("files", []) if record else []
        self._overwrites = overwrites and bool(record)
        self.stored = record if run_record.has_saved(path) and not overwrites else None
        if self.stored and self.stored.command != command:
            raise UserError(f"{path} holds a {self.stored.command} run. Choose another --out.")
        self.chosen: dict[str, Any] = dict(self.stored.chosen) if self.stored else {}
        self.has_new_data = False  # since the last checkpoint
        self._identity: dict[str, Any] = dict(self.stored.identity) if self.stored else {}
        if not (self.stored or self._overwrites) and processes.is_main:  # in case it dies before it has begun
            asked = run_record.RunRecord(
                command=command,
                steps=record.steps if record else None,
                settings=settings,
                chosen={"files": self._earlier_files},
            )
            files.write_json(file, asked.to_json())

    def claim(self, names: Sequence[str]) -> None:
        """For an objective's own files, whose names the user's data may well have."""
        files.refuse_foreign(self.path, set(names) - set(self._earlier_files))
        self.chosen["files"] = list(names)

    def choose(self, name: str, automatic: T, given: T | None = None) -> T:
        """An automatic choice is made once, so that a resume on another machine or day trains the same thing."""
        value = self.chosen.get(name, automatic) if given is None else given
        self.chosen[name] = self.processes.on_main(lambda: value)
        return self.chosen[name]

    def step_size(self, per_process: int) -> int:
        """The examples in a step. The same flags keep a run's step under any number of ranks."""
        is_same = not self.stored or self.stored.identity.get("step_size") == per_process * self.processes.size
        return per_process * self.choose("processes", 1, self.processes.size if is_same else None)

    def expect(self, identity: dict[str, Any], extend: bool = False, allow_new_data: bool = False) -> None:
        """Refuses to go on where these differ from what the run was started with."""
        if self.stored:
            new = set(self.stored.differing(identity)) & set(run_record.DATA) if allow_new_data else set()
            self.stored.check_matches({name: identity[name] for name in identity if name not in new}, self.path, extend)
            if new and not self.has_new_data:
                self.has_new_data = True
                self.chosen["new_data_from"] = max(run_record.saved_steps(self.path), default=0)
                self.chosen.pop("budgets", None)
        self._identity |= identity

    def check_has_steps_for_new_data(self, steps: int) -> None:
        if not self.has_new_data:
            return
        done = self.stored.steps if self.stored and self.final.exists() else self.chosen["new_data_from"]
        if done == steps:
            raise UserError(
                f"the run in {self.path} has taken all of its {steps:,} steps, so it would learn nothing of the new "
                "data. Give it as --model to a run with another --out, or add --extend and a greater length."
            )
        console.note(f"the first {done:,} steps were taken on other data than the run goes on with")

    def expect_code(self, codes: list[str], steps: int) -> None:
        """A reward or a loss may be repaired, but its earlier values may then be on another scale."""
        if self.chosen.get("codes", codes) != codes:
            if self.is_finished(steps):
                raise UserError(
                    f"the run in {self.path} has finished, with a reward or loss whose code has changed since. Choose "
                    "another --out, or add --overwrite to start again."
                )
            self.chosen["new_code_from"] = max(run_record.saved_steps(self.path), default=0)
            console.note("a reward's or loss's code has changed, so the best step is chosen among those from here on")
        self.chosen["codes"] = codes

    @contextlib.contextmanager
    def reading_again(self) -> Iterator[None]:
        """Data that an earlier release took may be refused now."""
        try:
            yield
        except UserError as error:
            if not self.stored or "inputs" in self.stored.chosen:
                raise
            raise UserError(
                f"{error}\nAn earlier release began the run in {self.path}, and may have let this pass. Mend the data "
                f"and add --allow-new-data, or give a folder in {self.path / 'checkpoints'} to a new run as --model."
            ) from None

    def is_finished(self, steps: int) -> bool:
        if self._overwrites:
            return False
        has_result = self.final.exists()
        reached = self.stored.steps if self.stored and has_result else max(run_record.saved_steps(self.path), default=0)
        if reached and steps < reached:
            raise UserError(f"--extend cannot shorten {self.path}, which has taken {reached:,} steps.")
        return has_result and steps == reached

    def begin(self, steps: int, settings: dict[str, Any]) -> run_record.RunRecord:
        """Writes run.json, and returns its content for checkpoints to carry."""
        record = run_record.RunRecord(
            command=self.command,
            origin=self.stored.origin if self.stored else files.fingerprint(self._identity),
            steps=steps,
            identity=self._identity,
            settings=run_record.changeable_in(settings),
            chosen=self.chosen,
        )
        self.processes.on_main(lambda: self._begin(record))
        return record

    def _begin(self, record: run_record.RunRecord) -> None:
        if self._overwrites:
            overwrite.remove_run(self.path)
        elif not self.stored:  # of a start that saved nothing
            files.remove(self.path / stored_rows.PROMPTS.name)
        if self.stored and self.final.exists():
            if not run_record.saved_steps(self.path):
                raise UserError(f"{self.path} has no checkpoint to extend from. Use it as --model, with a new --out.")
            files.set_aside(self.final, f"step-{self.stored.steps}")
        files.write_json(self.path / run_record.FILE, record.to_json())
