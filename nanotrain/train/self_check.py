"""Before a run relies on a GPU's fast path, it takes its first step that way and with the reference ops, and compares.

Both are trials: the weights and the optimizer's moments wait in a temporary file, and the GPU holds no copy of them.
"""

import contextlib
import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nanotrain.common import console
from nanotrain.ops import hardware
from nanotrain.train import distributed
from nanotrain.train.state import State

if TYPE_CHECKING:
    from nanotrain.train.trainer import StepBatch, Trainer

# The relative error of a weight's gradient that rounding may explain. On a GPU, fp32 multiplies in TF32.
TOLERANCES = {"fp32": 0.05, "fp16": 0.1, "bf16": 0.2, "fp8": 0.5}
_LR, _LOSS_SCALE = 1e-3, 256.0  # large enough to show in bf16 weights; small enough not to overflow fp16
_SAMPLED, _PIECE, _KEPT_IN_MEMORY = 4096, 1 << 24, 1 << 28


class Outcome(NamedTuple):
    """Of a step. The tensors are samples of each trained weight's values."""

    loss: float
    grad_norm: float
    gradients: dict[str, Tensor]
    changes: dict[str, Tensor]


def is_needed(device: torch.device) -> bool:
    """The CPU's kernels are compared with the reference ops by the tests."""
    return device.type in ("cuda", "mps")


def samples(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An odd stride meets every column."""
    flat = {name: distributed.local(tensor).reshape(-1) for name, tensor in tensors.items()}
    return {name: x[:: len(x) // _SAMPLED | 1].to("cpu", torch.float32, copy=True) for name, x in flat.items()}


def _figures(outcome: Outcome, gradients: Tensor) -> dict[str, Tensor]:
    """Adam gives a gradient near 0 a whole step of either sign, so updates are compared by their size and effect."""
    change = torch.cat(list(outcome.changes.values()))
    found = {"loss": torch.tensor(outcome.loss), "gradients' norm": torch.tensor(outcome.grad_norm)}
    found |= {f"gradient of {name}": gradient for name, gradient in outcome.gradients.items()}
    return found | {"size of the update": change.norm(), "effect of the update": change @ gradients}


def difference(found: Outcome, wanted: Outcome, tolerance: float, exact: Outcome | None = None) -> str | None:
    """What differs by more than the tolerance, plus twice what rounding has done to `wanted`, which `exact` shows."""
    gradients = torch.cat(list(wanted.gradients.values()))
    own, right, unrounded = (_figures(outcome, gradients) for outcome in (found, wanted, exact or wanted))
    for what, value in right.items():
        size = value.norm() + 0.02 * gradients.norm() * value.dim()  # a key's bias has no gradient but rounding
        allowed = tolerance * (max(1, size.item()) / 10 if what == "loss" else size)
        if not (error := (own[what] - value).norm()) <= allowed + 2 * (unrounded[what] - value).norm():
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


def _trial(trainer: "Trainer", batch: "StepBatch", restore: Callable[[], None]) -> Outcome:
    """CUDA graphs are recorded on filler and at a rate of 0, so whatever they keep from then shows in this step."""
    restore()
    trainer.abandon_step()
    generator = torch.Generator(trainer.machine.device).manual_seed(0)
    for weight in map(distributed.local, trainer.parameters.values()):
        if weight.dim() == 2 and not weight.any():  # as a new adapter's B is, which would hide what comes before it
            weight.normal_(std=0.002, generator=generator)
    if trainer.graphs:
        trainer.state = State(step=1 << 30)
        for _ in range(2):  # the first compiles
            trainer.trial_step(trainer.prepare([])._replace(weight=1), 0.0)
    trainer.state, before = State(loss_scale=_LOSS_SCALE), samples(trainer.parameters)
    trainer.optimizer.reset()
    metrics = trainer.trial_step(batch._replace(micro_batches=trainer.prepare(batch.groups).micro_batches), _LR)
    after = samples(trainer.parameters)
    gradients = samples(trainer.optimizer.moments["mean"])  # after one step, a multiple of them
    return Outcome(metrics["loss"], metrics["grad_norm"], gradients, {x: after[x] - before[x] for x in after})


def _fast_trial(trainer: "Trainer", batch: "StepBatch", restore: Callable[[], None]) -> Outcome | str:
    try:
        return _trial(trainer, batch, restore)
    except Exception as error:  # each of torch's back ends raises its own kinds
        if trainer.processes.size > 1 or hardware.is_out_of_memory(error):  # the other ranks would wait for this one
            raise
        return console.summary_of(error)


def run(trainer: "Trainer", batch: "StepBatch") -> None:
    """Leaves the trainer as it was, on the fastest path that agrees with the reference ops."""
    if batch.loss:  # a user's function may count its calls
        batch = batch._replace(loss=lambda rows: {"loss": -torch.cat(rows).mean()})
    state, moments = trainer.state, [x for named in trainer.optimizer.moments.values() for x in named.values()]
    kept = [*trainer.parameters.values(), *(moments if state.updates else ())]
    with _restorable(kept, trainer.scratch) as restore:

        @functools.cache
        def reference(dtype: torch.dtype) -> Outcome:
            with trainer.on_reference_ops(dtype):
                return _trial(trainer, batch, restore)

        def problem_with(found: Outcome | str, exact: Outcome | None) -> str | None:
            own = found if isinstance(found, str) else difference(found, wanted, tolerance, exact)
            return next(filter(None, trainer.processes.gather_json(own)), None)

        wanted, tolerance = reference(trainer.machine.dtype), TOLERANCES[trainer.machine.precision]
        while math.isfinite(wanted.loss + wanted.grad_norm) and (path := trainer.path):
            if not problem_with(found := _fast_trial(trainer, batch, restore), None):
                break
            trainer.abandon_step()
            if not (problem := problem_with(found, reference(torch.float32))):  # 16 bits round some models coarsely
                break
            trainer.simplify()
            card = hardware.describe(trainer.machine.device)["name"]
            console.say(
                f"warning: the self-check failed with {path}: {problem}. The run goes on without them, and slower. "
                f"Please report this line ({card}, torch {torch.__version__}, {trainer.machine.precision}), with the "
                "report that `python bench/gpu_check.py` writes."
            )
    if not state.updates:
        trainer.optimizer.reset()
    trainer.state = state
