"""How a model runs its passes. FP8, compiling and sharding are put on it here, in that order and after LoRA."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

from nanotrain.data import Example, Group, packing
from nanotrain.model import Decoder, fp8
from nanotrain.model.fp8 import TransformerEngine
from nanotrain.model.layers import SeedTable
from nanotrain.ops import Batch, DropoutSeed, hardware
from nanotrain.ops.batch import to_device
from nanotrain.ops.cpu.linear import gradients_in_place
from nanotrain.train import distributed, graphs
from nanotrain.train.compiling import compiled, like_the_others, warn_uncompiled
from nanotrain.train.objectives import Objective


@dataclass(frozen=True, kw_only=True)
class StepShape:
    """What one process can be given in a step."""

    examples: int  # groups, where an example becomes several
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
    keeps_fp8_casts: bool = False  # of the weights, from pass to pass

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.precision]


class _WithObjective(nn.Module):
    """DDP and FSDP2 must see every use of a weight, the head's too, inside one module's forward."""

    def __init__(self, model: Decoder, objective: Objective) -> None:
        super().__init__()
        self.model, self.metrics = model, objective.metrics

    def forward(
        self, batch: Batch, groups: Sequence[Group], seed: DropoutSeed | None, temperature: float | None = None
    ) -> dict[str, Tensor]:
        """Given a temperature, it returns the targets' log-probabilities in place of the objective's sums."""
        head, hidden = self.model.lm_head, self.model(batch, seed)
        if temperature:
            return {"log_probs": head.log_probs(hidden, batch.targets.tokens, temperature)}
        return self.metrics(head, hidden, batch, groups)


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
        model.compute_dtype = machine.dtype
        self.graphs: graphs.Graphs | None = None
        hardware.keep_freed_memory()
        multiple = fp8.MULTIPLE if machine.precision == "fp8" else 1
        self.collate: Callable[..., Batch] = functools.partial(
            packing.collate, multiple=multiple, has_values=objective.has_values
        )
        self.dropout_keys: Callable[[int], Any] = lambda key: key
        self._module: Any = _WithObjective(model, objective)
        self._forward: Any = self._module
        if machine.te:
            fp8.swap(model, machine.te.product_for)
            model.checkpoint = machine.te.checkpoint
        elif machine.precision == "fp8":
            fp8.swap(model, fp8.keeping_product if machine.keeps_fp8_casts else lambda linear: fp8.scaled_product)
        if machine.compiles and step:
            self._fix_shapes(step, multiple)
            self._compile()
        if not objective.uses_dropout:
            self.dropout_keys = lambda key: None
        if machine.shards:
            distributed.shard([*model.blocks, self._module], machine.device, machine.processes)
        elif machine.processes.size > 1:
            self._forward = _replicated(self._module)
        self._casts = [(cast, model.get_parameter(name)) for name, cast in fp8.kept_casts(model).items()]
        self.trained = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}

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
            has_values=self.objective.has_values,
        )
        self.model.skips_unscored = False
        self.dropout_keys = SeedTable(self.model, self.machine.device)

    def _compile(self) -> None:
        model: Any = self.model
        machine, module = self.machine, self._module
        warn_uncompiled.cache_clear()
        for part in (*model.blocks, model.norm):
            part.forward = compiled(part.forward, self._give_up_graphs, fullgraph=not machine.te)
        module.metrics = compiled(module.metrics, self._give_up_graphs, fullgraph=True)
        first = model.blocks[0]
        if any(parameter.requires_grad for parameter in first.parameters()):
            first.forward = like_the_others(first.forward, first.branch_count)
        can_repeat = machine.processes.size == 1 and not machine.te and not self.objective.reads_groups
        if can_repeat and graphs.run_on(machine.device):
            self.graphs = graphs.Graphs(machine.device)

    def _give_up_graphs(self) -> None:
        """Uncompiled attention on a forest takes shapes that vary."""
        self.graphs = None

    def run(self, name: str, function: Callable[..., None], *inputs: Any) -> None:
        """Calls a part of the step with the host's tensors on the device, as a CUDA graph where it can be one."""
        if self.graphs:
            return self.graphs.run(name, function, *inputs)
        return function(*pytree.tree_map_only(Tensor, lambda x: to_device(x, self.machine.device), inputs))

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
        self, batch: Batch, groups: Sequence[Group], keys: Any, factor: Tensor | float, is_last: bool
    ) -> dict[str, Tensor]:
        """Returns the objective's sums. After the last pass, `.grad` is the ranks' mean for `factor` times the loss."""
        seed = None if keys is None else DropoutSeed(keys, batch.token_keys)
        with self._accumulating(is_last):
            metrics = self._forward(batch, groups, seed)
        kept = {name: value.detach().clone() for name, value in metrics.items()}
        (metrics["loss"] * factor).backward()
        return kept

    def _drop_gradients(self) -> None:
        for parameter in self.trained.values():
            parameter.grad = None

    def begin_step(self) -> None:
        for cast, weight in self._casts:
            cast.follow(weight, is_renewed=False)

    def end_step(self) -> None:
        for cast, weight in self._casts:
            cast.follow(weight, is_renewed=True)
        if self.graphs and self.graphs.hold_memory:
            return  # the first pass's graph overwrites the gradients where they are
        self._drop_gradients()
        if self.graphs:
            self.graphs.warmed_up()

    def release_graphs(self) -> None:
        if self.graphs and self.graphs.hold_memory:
            self.graphs.release()
            self._drop_gradients()

    def make_room(self) -> None:
        """For work between steps, which cannot use the graphs' memory."""
        if self.graphs and not self.graphs.leave_room:
            self.release_graphs()

    @torch.no_grad()
    def _without_training(self, batch: Batch, groups: Sequence[Group], temperature: float | None) -> dict[str, Tensor]:
        found = self._module(batch.to(self.machine.device), groups, None, temperature)
        if self.machine.shards:
            self._module.reshard()  # only a backward pass would
        return found

    def measure(self, groups: Sequence[Group]) -> dict[str, Tensor]:
        """The objective's sums for one pass, without dropout."""
        batch = packing.collate(groups, self.shares_starts, has_values=self.objective.has_values)
        return self._without_training(batch, groups, None)

    def log_probs(self, rows: Sequence[Example], temperature: float = 1.0) -> list[np.ndarray]:
        """Of each row's scored tokens. Every rank calls it, with rows of its own."""
        groups = [Group([row], weight=0) for row in rows]
        found: dict[int, np.ndarray] = {}
        for part in self.machine.processes.in_lockstep(packing.passes(groups, self.pass_tokens, self.shares_starts)):
            batch = packing.collate(part, self.shares_starts)
            values = self._without_training(batch, part, temperature)["log_probs"].cpu().numpy()
            row, target = batch.targets.uses.numpy()
            found |= {id(group): values[target[row == number]] for number, group in enumerate(part)}
        return [found[id(group)] for group in groups]
