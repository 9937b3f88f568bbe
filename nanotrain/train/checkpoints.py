"""checkpoints/step-N: a model or adapter folder, plus the optimizer's moments and the state (docs/formats.md)."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanotrain import console
from nanotrain.errors import UserError
from nanotrain.files import (
    PARTIAL,
    NewerFormat,
    atomic,
    check_version,
    is_intact,
    read_json,
    remove,
    sha256,
    with_checksum,
    write_json,
)
from nanotrain.model import tensor_files
from nanotrain.model.layout import Layout
from nanotrain.train import sharding
from nanotrain.train.state import State
from nanotrain.train.step import Trainer

VERSION = 1
_STATE_FILE, _OPTIMIZER_FILE = "state.json", "optimizer.safetensors"


@dataclass(frozen=True)
class Saver:
    """Writes the trained weights as a folder that transformers or peft loads."""

    save: Callable[[Path, Mapping[str, Tensor]], None]
    weights_file: str
    layout: Layout


def steps_in(folder: Path) -> list[int]:
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-[1-9][0-9]*", name))


def _record(path: Path) -> dict[str, Any]:
    record = read_json(path / _STATE_FILE)
    if not is_intact(record):
        raise UserError(f"{path / _STATE_FILE} fails its checksum.")
    check_version(path / _STATE_FILE, record.get("version"), VERSION)
    files, run = record.get("files"), record.get("run")
    is_whole = isinstance(files, dict) and _OPTIMIZER_FILE in files and isinstance(run, dict) and is_intact(run)
    if not is_whole or not State.from_json(record.get("state")):
        raise UserError(f"{path / _STATE_FILE} does not hold a run's state.")
    return record


def newest_run_record(folder: Path) -> dict[str, Any] | None:
    """The copy of run.json in the newest checkpoint that has a sound one."""
    for step in reversed(steps_in(folder)):
        try:
            return _record(folder / f"step-{step}")["run"]
        except NewerFormat:
            raise
        except UserError:
            continue
    return None


def verified(path: Path) -> dict[str, Any]:
    """The content of state.json, once every file has passed its checksum."""
    record = _record(path)
    for name, digest in record["files"].items():
        if name not in os.listdir(path) or not (path / name).is_file() or sha256(path / name) != digest:
            raise UserError(f"{path / name} is missing or fails its checksum.")
    return record


def set_aside(path: Path, label: str) -> Path:
    names = (path.with_name(f"{path.name}-{label}{f'-{n}' if n > 1 else ''}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


class Checkpoints:
    """Every rank calls the public methods. The leader does the writing."""

    def __init__(self, folder: Path, trainer: Trainer, saver: Saver, keep: int, run: dict[str, Any]) -> None:
        self.folder, self.trainer, self.saver, self.keep, self.run = folder, trainer, saver, keep, run
        self._moments = {
            f"{kind}.{name}": tensor
            for kind, named in trainer.optimizer.moments.items()
            for name, tensor in named.items()
        }
        self._moment_layout = {
            f"{kind}.{name}": dataclasses.replace(place, parameter=f"{kind}.{place.parameter}")
            for kind, named in trainer.optimizer.moments.items()
            for name, place in saver.layout.items()
            if place.parameter in named
        }

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def save(self) -> None:
        world = self.trainer.world
        weights, moments = (sharding.gathered(tensors, world) for tensors in (self.trainer.parameters, self._moments))
        world.on_leader(lambda: self._write(weights, moments))

    def _write(self, weights: Mapping[str, Tensor], moments: Mapping[str, Tensor]) -> None:
        state = self.trainer.state
        self.folder.mkdir(exist_ok=True)
        with atomic(self.path(state.step)) as partial:
            partial.mkdir()
            self.saver.save(partial, weights)
            tensor_files.write(partial / _OPTIMIZER_FILE, moments, self._moment_layout)
            files = {path.name: sha256(path) for path in sorted(partial.iterdir())}
            record = {"version": VERSION, "state": dataclasses.asdict(state), "files": files, "run": self.run}
            write_json(partial / _STATE_FILE, with_checksum(record))
        self._prune()

    def _prune(self) -> None:
        for step in steps_in(self.folder)[: -self.keep]:
            path = self.path(step)
            try:
                only_ours = set(os.listdir(path)) <= {_STATE_FILE, *_record(path)["files"]}
            except (UserError, OSError):
                only_ours = False
            if only_ours and step != self.trainer.state.best_step:
                remove(path.rename(path.with_name(path.name + PARTIAL)))

    def _read(self, path: Path, tensors: Mapping[str, Tensor], layout: Layout) -> None:
        entries = tensor_files.read_headers(path)
        shapes = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
        tensor_files.check_entries(entries, layout, shapes, str(path))
        for name, whole in tensor_files.assembled(shapes, layout, entries):
            sharding.put(tensors[name], whole, self.trainer.world)

    def load_weights(self, step: int) -> None:
        verified(self.path(step))
        self._read(self.path(step) / self.saver.weights_file, self.trainer.parameters, self.saver.layout)

    def _newest_whole_state(self) -> dict[str, Any] | None:
        for leftover in self.folder.glob(f"step-*{PARTIAL}"):
            remove(leftover)
        for path in map(self.path, reversed(steps_in(self.folder))):
            try:
                record = verified(path)
                step, position = record["state"]["step"], record["state"]["position"]
                if path != self.path(step) or position > step * record["run"]["identity"]["step_size"]:
                    raise UserError(f"{path} holds step {step}, at position {position} in the data.")
            except NewerFormat:
                raise
            except UserError as error:
                console.say(f"warning: {error} That checkpoint is set aside as {set_aside(path, 'damaged')}.")
                continue
            if record["run"]["origin"] != self.run["origin"]:
                raise UserError(f"{path} belongs to another run. Move it away, or use it as --model with a new --out.")
            return record["state"]
        return None

    def resume(self) -> None:
        """Puts the newest whole checkpoint, if there is one, into the trainer."""
        if state := self.trainer.world.on_leader(self._newest_whole_state):
            self.trainer.state, path = State(**state), self.path(state["step"])
            self._read(path / self.saver.weights_file, self.trainer.parameters, self.saver.layout)
            self._read(path / _OPTIMIZER_FILE, self._moments, self._moment_layout)
            console.say(f"Resuming from {path}")
            self.trainer.world.on_leader(self._prune)
