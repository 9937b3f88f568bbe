"""How a model runs its passes. FP8, compiling and sharding are put on it here, in that order and after LoRA."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nanotrain.common import console
from nanotrain.data import Group, packing
from nanotrain.model import Decoder, fp8
from nanotrain.model.dropout import SeedTable
from nanotrain.model.transformer_engine import TransformerEngine
from nanotrain.ops import Batch, DropoutSeed, hardware
from nanotrain.ops.cpu.linear import gradients_in_place
from nanotrain.train import distributed
from nanotrain.train.objectives import Objective

_MOST_PARAMETERS_FOR_GRAPHS = 50e6  # a smaller model waits for its launches, not for its arithmetic


@dataclass(frozen=True, kw_only=True)
class StepShape:
    """What one process can be given in a step."""

    examples: int
    max_length: int  # of a row
    uniform: bool  # whether every row has that length


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Where and how a run computes."""

    device: torch.device
    processes: distributed.ProcessGroup = field(default_factory=distributed.ProcessGroup)
    precision: str = "fp32"  # "fp8" is by torch._scaled_mm, unless `te` is given
    te: TransformerEngine | None = None
    shards: bool = False
    compiles: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.precision]


class _WithObjective(nn.Module):
    """DDP and FSDP2 must see every use of a weight, the head's too, inside one module's forward."""

    def __init__(self, model: Decoder, objective: Objective) -> None:
        super().__init__()
        self.model, self.metrics = model, objective.metrics

    def forward(self, batch: Batch, groups: Sequence[Group], seed: DropoutSeed | None) -> dict[str, Tensor]:
        return self.metrics(self.model.lm_head, self.model(batch, seed), batch, groups)


@functools.cache
def warn_uncompiled(reason: str) -> None:
    console.say(f"warning: compiling failed ({reason}), so the run goes on uncompiled, and slower.")


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """torch.compile, which gives way to the plain function with a warning where it cannot do its work."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
    from torch._functorch import config

    config.force_non_lazy_backward_lowering = True  # a failure must show here, not halfway through a backward pass
    chosen = torch.compile(function, **options)

    def call(*arguments: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*arguments)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            warn_uncompiled(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}")
            chosen = function
        return function(*arguments)

    return call


def _while_training(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Held-out data and samples come in other shapes, and are too little work to repay compiling."""
    fast = compiled(function, dynamic=False, **options)
    return lambda *arguments: (fast if torch.is_grad_enabled() else function)(*arguments)


def _replicated(module: nn.Module) -> DistributedDataParallel:
    """Buffers hold quantised weights, which never change. Newer torch renames the switch for not sending them."""
    is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
    quiet: dict[str, Any] = {"forward_sync_buffers" if is_new else "broadcast_buffers": False}
    return DistributedDataParallel(module, gradient_as_bucket_view=True, **quiet)


class Engine:
    """Compiling needs `step`. With `shares_starts`, what the rows of a pass begin with alike is computed once."""

    def __init__(
        self,
        model: Decoder,
        objective: Objective,
        machine: Machine,
        pass_tokens: int,
        step: StepShape | None = None,
        shares_starts: bool = False,
    ) -> None:
        self.model, self.objective, self.machine, self.pass_tokens = model, objective, machine, pass_tokens
        self.shares_starts = shares_starts
        model.compute_dtype, self.has_graphs = machine.dtype, False
        hardware.keep_freed_memory()
        multiple = fp8.MULTIPLE if machine.precision == "fp8" else 1
        self.collate: Callable[..., Batch] = functools.partial(packing.collate, multiple=multiple)
        self._seed_for: Callable[[DropoutSeed], DropoutSeed | None] = lambda seed: seed
        self._module: Any = _WithObjective(model, objective)
        self._forward: Any = self._module
        if machine.te:
            fp8.swap(model, machine.te.product_for)
            model.checkpoint = machine.te.checkpoint
        elif machine.precision == "fp8":
            fp8.swap(model, lambda linear: fp8.scaled_product)
        if machine.compiles and step:
            self._fix_shapes(step, multiple)
            self._compile()
        if machine.shards:
            distributed.shard([*model.blocks, self._module], machine.device, machine.processes)
        elif machine.processes.size > 1:
            self._forward = _replicated(self._module)

    def _fix_shapes(self, step: StepShape, multiple: int) -> None:
        rows = self.objective.rows_per_group
        size = max(self.pass_tokens, rows * step.max_length)
        if step.uniform:
            size -= size % step.max_length
        self.collate = packing.FixedShapes(
            size=math.ceil(size / multiple) * multiple,
            max_length=step.max_length,
            uniform=step.uniform and size % multiple == 0,
            max_rows=rows * step.examples,
        )
        self.model.skips_unscored = False
        self._seed_for = SeedTable(self.model, self.machine.device)

    def _compile(self) -> None:
        model: Any = self.model
        machine, module = self.machine, self._module
        is_small = sum(model.count_parameters()) <= _MOST_PARAMETERS_FOR_GRAPHS
        self.has_graphs = is_small and machine.processes.size == 1 and not machine.te and not model.recompute
        if self.has_graphs:
            module.forward = _while_training(module.forward, fullgraph=True, mode="reduce-overhead")
            for parameter in model.parameters():  # or .grad would be a graph's output, which its next run overwrites
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
            return
        for part in (*model.blocks, model.norm):
            part.forward = _while_training(part.forward, fullgraph=not machine.te)
        module.metrics = _while_training(module.metrics, fullgraph=True)

    @contextlib.contextmanager
    def _accumulating(self, is_last: bool) -> Iterator[None]:
        """DDP exchanges gradients in the last pass, and must see those. FSDP2 exchanges, and sees, all of them."""
        with contextlib.ExitStack() as stack:
            if not self.machine.shards and (self.machine.processes.size == 1 or not is_last):
                stack.enter_context(gradients_in_place())
                stack.enter_context(getattr(self._forward, "no_sync", contextlib.nullcontext)())
            if self.machine.te:
                stack.enter_context(self.machine.te.forward_pass())
            yield

    def add_gradients(
        self, batch: Batch, groups: Sequence[Group], seed: DropoutSeed, factor: Tensor | float, is_last: bool
    ) -> dict[str, Tensor]:
        """Returns the objective's sums. After the last pass, `.grad` is the ranks' mean for `factor` times the loss."""
        if self.has_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with self._accumulating(is_last):
            metrics = self._forward(batch, groups, self._seed_for(seed))
        kept = {name: value.detach().clone() for name, value in metrics.items()}
        (metrics["loss"] * factor).backward()
        return kept

    def clear_gradients(self, parameters: Sequence[Tensor]) -> None:
        if self.has_graphs:
            torch._foreach_zero_([parameter.grad for parameter in parameters if parameter.grad is not None])
            return
        for parameter in parameters:
            parameter.grad = None

    @torch.no_grad()
    def measure(self, groups: Sequence[Group]) -> dict[str, Tensor]:
        """The objective's sums for one pass, without dropout."""
        metrics = self._module(packing.collate(groups, self.shares_starts).to(self.machine.device), groups, None)
        if self.machine.shards:
            self._module.reshard()  # only a backward pass would
        return metrics
