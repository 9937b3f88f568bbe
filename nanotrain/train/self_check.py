"""Before a run relies on a GPU's fast path, it takes its first step that way and with the reference ops, and compares.

Both are trials: the weights and the optimizer's moments wait in a temporary file, and the GPU holds no copy of them.
"""

import contextlib
import functools
import math
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nanotrain.common import console
from nanotrain.ops import hardware
from nanotrain.ops.batch import Values
from nanotrain.train import distributed
from nanotrain.train.state import State

if TYPE_CHECKING:
    from nanotrain.train.trainer import StepBatch, Trainer

# The relative error of a weight's gradient that rounding may explain. On a GPU, fp32 multiplies in TF32.
TOLERANCES = {"fp32": 0.05, "fp16": 0.1, "bf16": 0.2, "fp8": 0.5}
_LR, _LOSS_SCALE = 1e-3, 256.0  # large enough to show in bf16 weights; small enough not to overflow fp16
_SAMPLED, _PIECE, _KEPT_IN_MEMORY = 4096, 1 << 24, 1 << 28


class Outcome(NamedTuple):
    """Of two steps on the same rows. The tensors are samples of each trained weight's values."""

    loss: float
    grad_norm: float
    gradients: dict[str, Tensor]  # as the optimizer has averaged them
    deviations: dict[str, Tensor]  # the roots of AdamW's second moments
    changes: dict[str, Tensor]


def is_needed(device: torch.device) -> bool:
    """The CPU's kernels are compared with the reference ops by the tests."""
    return device.type in ("cuda", "mps")


def samples(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An odd stride meets every column."""
    flat = {name: distributed.local(tensor).reshape(-1) for name, tensor in tensors.items()}
    return {name: x[:: len(x) // _SAMPLED | 1].to("cpu", torch.float32, copy=True) for name, x in flat.items()}


def _figures(outcome: Outcome, gradients: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """By kind. Adam gives a gradient near 0 a whole step of either sign, so updates count by their size and effect."""
    yield {"loss": torch.tensor(1 + abs(outcome.loss))}
    yield {"gradients' norm": torch.tensor(outcome.grad_norm)}
    yield {f"gradient of {name}": values for name, values in outcome.gradients.items()}
    yield {f"second moment of {name}": values for name, values in outcome.deviations.items()}
    yield {f"size of the update of {name}": values.norm() for name, values in outcome.changes.items()}
    yield {"effect of the update": sum((x @ gradients[name] for name, x in outcome.changes.items()), torch.zeros(()))}


def difference(found: Outcome, wanted: Outcome, tolerance: float, exact: Outcome | None = None) -> str | None:
    """What differs by more than the tolerance, plus twice what rounding has done to `wanted`, which `exact` shows."""
    figures = (_figures(outcome, wanted.gradients) for outcome in (found, wanted, exact or wanted))
    for own, right, unrounded in zip(*figures, strict=True):
        floor = 0.02 * math.hypot(*(x.norm() for x in right.values()))  # a key's bias has no gradient but rounding
        for what, value in right.items():
            size, error = value.norm() + floor, (own[what] - value).norm()
            if not error <= tolerance / (10 if what == "loss" else 1) * size + 2 * (unrounded[what] - value).norm():
                return f"the {what} is off by {error / size:.0%}"
    return None


@contextlib.contextmanager
def _restorable(tensors: Sequence[Tensor], folder: str | None) -> Iterator[Callable[[], None]]:
    pieces = [piece for x in tensors for piece in distributed.local(x).view(-1).view(torch.uint8).split(_PIECE)]
    with tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY, dir=folder) as file:
        for piece in pieces:
            file.write(piece.cpu().numpy().data)

        def restore() -> None:
            file.seek(0)
            for piece in pieces:
                file.readinto((held := torch.empty_like(piece, device="cpu")).numpy().data)
                piece.copy_(held)

        try:
            yield restore
        finally:
            restore()


class _Trials:
    def __init__(self, trainer: "Trainer", batch: "StepBatch", restore: Callable[[], None]) -> None:
        self.trainer, self.restore, self.loss_scale = trainer, restore, _LOSS_SCALE
        self.groups = [group for micro_batch in batch.micro_batches[:2] for group in micro_batch.groups]
        # A user's loss may count its calls.
        self.loss = batch.loss and (lambda rows: {"loss": -torch.cat(rows).mean()})

    def take(self) -> Outcome:
        """CUDA graphs are recorded on filler and at a rate of 0, so whatever they keep from then shows here."""
        trainer = self.trainer
        self.restore()
        trainer.abandon_step()
        generator = torch.Generator(trainer.machine.device).manual_seed(0)
        for weight in map(distributed.local, trainer.parameters.values()):
            if weight.dim() == 2 and not weight.any():  # as a new adapter's B is, which would hide what comes before it
                weight.normal_(std=0.002, generator=generator)
        batch = trainer.prepare(self.groups)._replace(loss=self.loss)
        if trainer.graphs:
            filler, values = trainer.prepare([]).micro_batches[0], batch.micro_batches[0].batch.values
            filler = filler._replace(
                batch=filler.batch._replace(values=values and Values(*map(torch.zeros_like, values)))
            )
            trainer.state = State(step=1 << 30)
            for _ in range(2):  # the first compiles
                trainer.trial_step(batch._replace(micro_batches=[filler], weight=1), 0.0)
        trainer.state, before = State(loss_scale=self.loss_scale), samples(trainer.parameters)
        trainer.optimizer.reset()
        metrics = [trainer.trial_step(batch, lr) for lr in (0.0, _LR)][-1]  # the second rests on the first's moments
        means, squares = (samples(trainer.optimizer.moments[kind]) for kind in ("mean", "square"))
        changes = {name: after - before[name] for name, after in samples(trainer.parameters).items()}
        return Outcome(metrics["loss"], metrics["grad_norm"], means, {x: squares[x].sqrt() for x in squares}, changes)

    def attempt(self, reference_dtype: torch.dtype | None = None) -> Outcome | str:
        """On the reference ops, or else on the trainer's path. A text says what went wrong."""
        trainer = self.trainer
        try:
            with trainer.on_reference_ops(reference_dtype) if reference_dtype else contextlib.nullcontext():
                return self.take()
        except Exception as error:  # each of torch's back ends raises its own kinds
            is_too_large = hardware.is_out_of_memory(error) and not reference_dtype  # the run has a message for that
            if is_too_large or trainer.processes.size > 1:  # the other ranks would wait for this one
                raise
            return console.summary_of(error)

    def reference(self) -> Outcome | str:
        for self.loss_scale in (_LOSS_SCALE, 1.0):
            wanted = self.attempt(self.trainer.machine.dtype)
            if isinstance(wanted, str) or math.isfinite(wanted.loss + wanted.grad_norm):
                return wanted
        return "the first step has no finite gradient"


def _simplify_until_right(trainer: "Trainer", trials: _Trials, wanted: Outcome) -> None:
    machine, in_fp32 = trainer.machine, functools.cache(lambda: trials.attempt(torch.float32))

    def problem_with(found: Outcome | str, exact: Outcome | str | None = None) -> str | None:
        if not isinstance(found, str):
            found = (
                difference(found, wanted, TOLERANCES[machine.precision], None if isinstance(exact, str) else exact)
                or ""
            )
        return next(filter(None, trainer.processes.gather_json(found)), None)

    while (path := trainer.path) and (problem := problem_with(found := trials.attempt())):
        # 16 bits round some models so coarsely that the reference is far off too.
        if not isinstance(found, str) and machine.dtype != torch.float32 and not problem_with(found, in_fp32()):
            return
        trainer.simplify()
        console.say(
            f"warning: the self-check failed with {path}: {problem}. The run goes on without them, and slower. Please "
            f"report this line ({hardware.describe(machine.device)['name']}, torch {torch.__version__}, "
            f"{machine.precision}), with the report that `python bench/gpu_check.py` writes."
        )


def run(trainer: "Trainer", batch: "StepBatch") -> None:
    """Leaves the trainer as it was, on the fastest path that agrees with the reference ops."""
    state, moments = trainer.state, [x for named in trainer.optimizer.moments.values() for x in named.values()]
    kept = [*trainer.parameters.values(), *(moments if state.updates else ())]
    size = sum(distributed.local(x).nbytes for x in kept)
    room = shutil.disk_usage(trainer.scratch or tempfile.gettempdir()).free // trainer.processes.size
    wanted: Outcome | str = "its temporary file does not fit on the disk"
    if not any(trainer.processes.gather(size > max(_KEPT_IN_MEMORY, room))):
        with _restorable(kept, trainer.scratch) as restore:
            try:
                if not isinstance(wanted := (trials := _Trials(trainer, batch, restore)).reference(), str):
                    _simplify_until_right(trainer, trials, wanted)
            finally:
                trainer.abandon_step(keeps_graphs=not sys.exception())
                trainer.optimizer.reset()
                trainer.state = state
    if isinstance(wanted, str):
        console.say(f"warning: the GPU's fast path is not checked, because the self-check could not run: {wanted}.")
