"""TensorBoard and Weights & Biases. A tracker that fails is dropped with a warning, and the run goes on."""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, console


class _TensorBoard:
    def __init__(self, folder: Path, name: str, settings: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(folder / "tensorboard", purge_step=step + 1, flush_secs=30)

    def log(self, step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            self.writer.add_scalar(key, value, step)

    def close(self) -> None:
        self.writer.close()


class _Wandb:
    def __init__(self, folder: Path, name: str, settings: dict[str, Any], step: int) -> None:
        import wandb

        project = wandb.setup().settings.project or "nanotrain"
        self.run = wandb.init(dir=folder, project=project, name=folder.name, id=name, resume="allow", config=settings)
        self.run.define_metric("*", step_metric="step")  # its own counter cannot go back, as a resume may

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step, **values})

    def close(self) -> None:
        self.run.finish()


_KINDS = {"tensorboard": _TensorBoard, "wandb": _Wandb}


def check_installed(kinds: Sequence[str]) -> None:
    for kind in kinds:
        if not importlib.util.find_spec(kind):
            raise UserError(f"--track {kind} needs the package of that name: pip install {kind}")


class Trackers:
    """`name` stays the same when a run resumes, which it does after `step`."""

    def __init__(self, kinds: Sequence[str], folder: Path, name: str, settings: dict[str, Any], step: int) -> None:
        self._open: dict[str, Any] = {}
        for kind in dict.fromkeys(kinds):
            with self._dropped_on_failure(kind):
                self._open[kind] = _KINDS[kind](folder, name, settings, step)

    @contextlib.contextmanager
    def _dropped_on_failure(self, kind: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            console.say(f"warning: {kind} failed ({type(error).__name__}: {error}). The run goes on without it.")
            self._open.pop(kind, None)

    def __call__(self, line: dict[str, Any]) -> None:
        values = {key: value for key, value in line.items() if value is not None and key != "step"}
        for kind, tracker in list(self._open.items()):
            with self._dropped_on_failure(kind):
                tracker.log(line["step"], values)

    def close(self) -> None:
        for kind, tracker in list(self._open.items()):
            with self._dropped_on_failure(kind):
                tracker.close()
