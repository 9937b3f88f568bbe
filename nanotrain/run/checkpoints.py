"""checkpoints/step-N: a model or adapter folder, plus the optimizer's moments and the state (internals/formats.md)."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from nanotrain.common import UserError, console, files, validation
from nanotrain.config import migrations
from nanotrain.config.run_record import RunRecord, checkpoint_path, saved_steps
from nanotrain.formats.hf import tensor_files
from nanotrain.formats.hf.hub import ADAPTER_CONFIG_FILE
from nanotrain.formats.hf.tensor_files import FolderWriter, Layout, RowSource
from nanotrain.train import distributed, streaming
from nanotrain.train.state import State
from nanotrain.train.trainer import Trainer

VERSION = 3
_STATE_FILE, _OPTIMIZER_FILE = "state.json", "optimizer.safetensors"


@dataclasses.dataclass(frozen=True)
class StateFile:
    state: State
    files: dict[str, str]  # the SHA-256 of each other file
    run: dict[str, Any]  # a copy of run.json


def _read_state_file(path: Path) -> StateFile:
    file = path / _STATE_FILE
    raw = files.read_json(file)
    if not files.is_intact(raw):
        raise UserError(f"{file} fails its checksum.")
    files.check_version(file, raw.get("version"), VERSION)
    if isinstance(raw.get("state"), dict):
        migrations.state_json(raw["state"], raw["version"])
    content = validation.parsed(raw, StateFile, file, "It does not hold a run's state.")
    if _OPTIMIZER_FILE not in content.files or not raw["state"].keys() >= vars(content.state).keys():
        raise UserError(f"{file} does not hold all of a run's state.")
    return content


def verified(path: Path) -> StateFile:
    """The content of state.json, once every file has passed its checksum."""
    content = _read_state_file(path)
    for name, digest in content.files.items():
        if name not in os.listdir(path) or not (path / name).is_file() or files.sha256(path / name) != digest:
            raise UserError(f"{path / name} is missing or fails its checksum.")
    return content


def newest_verified(out: Path) -> Path | None:
    for step in reversed(saved_steps(out)):
        with contextlib.suppress(UserError):
            verified(checkpoint_path(out, step))
            return checkpoint_path(out, step)
    return None


def saved_adapter(out: Path, final: Path) -> Path | None:
    """The latest that a LoRA run has written."""
    path = newest_verified(out) or final
    return path if (path / ADAPTER_CONFIG_FILE).is_file() else None


def _damage(path: Path) -> str | None:
    try:
        verified(path)
    except UserError as error:
        return str(error)
    return None


class Checkpoints:
    """Every rank calls the public methods. Each reads its own rows, and the main one writes and verifies."""

    def __init__(self, out: Path, trainer: Trainer, writer: FolderWriter, keep: int, record: RunRecord) -> None:
        self.out, self.trainer, self.writer, self.keep, self.record = out, trainer, writer, keep, record
        self._moments: dict[str, Tensor] = {}
        self._moment_layout: Layout = {}
        for kind, tensors in trainer.optimizer.moments.items():
            self._moments |= {f"{kind}.{name}": tensor for name, tensor in tensors.items()}
            for name, part in writer.layout.items():
                if part.parameter in tensors:
                    moment = dataclasses.replace(part, parameter=f"{kind}.{part.parameter}")
                    self._moment_layout[f"{kind}.{name}"] = moment

    def save(self) -> None:
        streaming.on_main(self.trainer.processes, self.trainer.parameters | self._moments, self._write)

    def _write(self, tensors: Mapping[str, RowSource]) -> None:
        path = checkpoint_path(self.out, self.trainer.state.step)
        path.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            files.sync(self.out / "metrics.jsonl")  # the state holds its length
        with files.atomic(path) as partial:
            partial.mkdir()
            hashes = {self.writer.weights_file: hashlib.sha256(), _OPTIMIZER_FILE: hashlib.sha256()}
            self.writer.save(partial, tensors, hashes[self.writer.weights_file])
            tensor_files.write(partial / _OPTIMIZER_FILE, tensors, self._moment_layout, digest=hashes[_OPTIMIZER_FILE])
            digests = {
                name: hashes[name].hexdigest() if name in hashes else files.sha256(partial / name)
                for name in sorted(os.listdir(partial))
            }
            content = dataclasses.asdict(StateFile(self.trainer.state, digests, self.record.to_json()))
            files.write_json(partial / _STATE_FILE, files.with_checksum({"version": VERSION, **content}))
        self._prune()

    def _prune(self) -> None:
        for step in saved_steps(self.out)[: -self.keep]:
            path = checkpoint_path(self.out, step)
            try:
                only_ours = set(os.listdir(path)) <= {_STATE_FILE, *_read_state_file(path).files}
            except (UserError, OSError):
                only_ours = False
            if only_ours and step != self.trainer.state.best_step:
                with contextlib.suppress(files.InUse):
                    files.rename(path, path.with_name(path.name + files.PARTIAL))
        self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        for leftover in self.out.glob(f"checkpoints/step-*{files.PARTIAL}"):
            with contextlib.suppress(PermissionError):  # on Windows, one that is open stays until a later save
                files.remove(leftover)

    def _read(self, path: Path, tensors: Mapping[str, Tensor], layout: Layout) -> None:
        rows = distributed.own_rows(tensors, self.trainer.processes)
        entries = {name: e for name, e in tensor_files.read_headers(path).items() if name not in self.writer.copied}
        for name, values in tensor_files.read(entries, layout, tensors, str(path), rows):
            distributed.local(tensors[name]).copy_(values)

    def load_weights(self, step: int) -> None:
        path = checkpoint_path(self.out, step)
        if damage := self.trainer.processes.on_main(lambda: _damage(path)):
            raise UserError(damage)
        self._read(path / self.writer.weights_file, self.trainer.parameters, self.writer.layout)

    def _newest_whole_state(self) -> dict[str, Any] | None:
        self._remove_leftovers()
        for step in reversed(saved_steps(self.out)):
            path = checkpoint_path(self.out, step)
            try:
                content = verified(path)
                state, record = content.state, RunRecord.from_json(content.run, path / _STATE_FILE)
                if state.step != step or state.position > step * record.identity["step_size"]:
                    raise UserError(f"{path} holds step {state.step}, at position {state.position} in the data.")
            except files.NewerFormat:
                raise
            except UserError as error:
                console.say(f"warning: {error} That checkpoint is set aside as {files.set_aside(path, 'damaged')}.")
                continue
            if record.origin != self.record.origin:
                raise UserError(f"{path} belongs to another run. Move it away, or use it as --model with a new --out.")
            return dataclasses.asdict(state)
        return None

    def resume(self) -> None:
        """Puts the newest whole checkpoint, if there is one, into the trainer."""
        if state := self.trainer.processes.on_main(self._newest_whole_state):
            path = checkpoint_path(self.out, state["step"])
            self.trainer.state = msgspec.convert(state, State)
            self._read(path / self.writer.weights_file, self.trainer.parameters, self.writer.layout)
            self._read(path / _OPTIMIZER_FILE, self._moments, self._moment_layout)
            console.say(f"Resuming from {path}")
            self.trainer.processes.on_main(self._prune)
