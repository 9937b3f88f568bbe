"""The one training step: `forward_backward`, then `step`. The commands, users' loops and the benchmark all take it."""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nanotrain import ops
from nanotrain.common import console
from nanotrain.data import Example, Group, packing
from nanotrain.model import Decoder, fp8
from nanotrain.model.layers import SeedTable, TokenTable
from nanotrain.model.replay import Replay
from nanotrain.ops import Batch, DropoutSeed, hardware
from nanotrain.ops.arguments import derived_key
from nanotrain.ops.batch import to_device
from nanotrain.ops.cpu.linear import gradients_in_place
from nanotrain.train import compiling, distributed, graphs, self_check
from nanotrain.train.machine import Machine, StepShape
from nanotrain.train.optimizer import GradScaler, Optimizer, OptimizerConfig
from nanotrain.train.state import Metrics, State

_SORTED_AT_ONCE = 1024  # examples to evaluate, among which those with a common prefix are found

# From the log-probabilities of each row's scored tokens, on the CPU, to "loss" and any other numbers to report.
RowLoss = Callable[[list[Tensor]], Mapping[str, Tensor]]
Progress = Callable[[int], object]  # is told how many more groups are done


class FusedLoss(Protocol):
    """A loss that is a sum over micro-batches, and so can be fused with the head. Every Objective is one."""

    rows_per_group: int
    has_values: bool
    uses_dropout: bool

    def sums(self, head: TokenTable, hidden: Tensor, batch: Batch) -> dict[str, Tensor]: ...


class MicroBatch(NamedTuple):
    batch: Batch
    groups: Sequence[Group]

    def by_group(self, values: Tensor) -> dict[int, Tensor]:
        """From a value for each target to those of each group's scored tokens, by the group's id."""
        row, target = self.batch.targets.uses
        counts = [sum(row.targets for row in group.rows) for group in self.groups]
        in_order = values[target[row.argsort(stable=True)[: sum(counts)]]]
        return dict(zip(map(id, self.groups), in_order.split(counts), strict=True))


class StepBatch(NamedTuple):
    """This rank's groups and their micro-batches, and the totals of all ranks."""

    groups: Sequence[Group]
    micro_batches: list[MicroBatch]
    tokens: int  # of the rows
    computed_tokens: int  # fewer, where they share prefixes
    weight: int
    loss: RowLoss | None = None  # in place of the fused one
    metrics: Mapping[str, float] = {}  # what the objective knows beforehand

    def by_group(self, values: Iterable[Tensor]) -> list[Tensor]:
        """`values` has each micro-batch's, by target."""
        found: dict[int, Tensor] = {}
        for micro_batch, own in zip(self.micro_batches, values, strict=True):
            found |= micro_batch.by_group(own)
        return [found[id(group)] for group in self.groups]


class _WithHead(nn.Module):
    """DDP and FSDP2 must see every use of a weight, the head's too, inside one module's forward."""

    def __init__(self, model: Decoder, loss: FusedLoss) -> None:
        super().__init__()
        self.model, self.sums = model, loss.sums
        self.replay: Replay | None = None

    def forward(self, batch: Batch, keys: Any, temperature: float | None = None) -> dict[str, Tensor]:
        """Given a temperature, it returns the targets' log-probabilities alone."""
        hidden = self.model(batch, None if keys is None else DropoutSeed(keys, batch.token_keys), self.replay)
        if temperature:
            return {"log_probs": self.model.lm_head.log_probs(hidden, batch.targets.tokens, temperature)}
        return self.sums(self.model.lm_head, hidden, batch)


class Trainer:
    """FP8, compiling and sharding are put on the model here, in that order and after LoRA.

    Every rank makes the same calls, each with its own groups. With a fused loss, only `read` waits for the device.
    """

    def __init__(
        self,
        model: Decoder,
        loss: FusedLoss,
        machine: Machine,
        pass_tokens: int,
        config: OptimizerConfig | None = None,
        shape: StepShape | None = None,
        shares_prefixes: bool = False,
    ) -> None:
        """`pass_tokens` is the size of a micro-batch. Compiling needs a `shape`, and an update a `config`."""
        self.model, self.machine, self.processes, self._loss = model, machine, machine.processes, loss
        self.pass_tokens, self.shares_prefixes, self.state = pass_tokens, shares_prefixes, State()
        self.kept_tokens = 0  # whose activations may wait for a RowLoss, beside a micro-batch's
        model.compute_dtype = machine.dtype
        hardware.keep_freed_memory()
        multiple = fp8.MULTIPLE if machine.precision == "fp8" else 1
        self._unpadded = functools.partial(packing.collate, multiple=multiple, has_values=loss.has_values)
        self._padded: Any = None  # for compiled blocks
        self._compiled, self._may_take_several_passes = compiling.Switch(self._give_up_graphs), False
        self.scratch: str | None = None  # a folder for the self-check's temporary file
        # Delayed scaling would remember the check, and is neither compiled nor recorded.
        is_delayed = machine.te and machine.te.scaling == "delayed"
        self._is_unchecked = (
            bool(config) and machine.checks_itself and self_check.is_needed(machine.device) and not is_delayed
        )
        self._dropout_keys: Callable[[int], Any] = lambda key: key
        self._module: Any = _WithHead(model, loss)
        self.graphs: graphs.Graphs | None = None

        if machine.te:
            fp8.swap(model, machine.te.product_for)
            model.checkpoint = machine.te.checkpoint
        elif machine.precision == "fp8":
            fp8.swap(model, fp8.keeping_product if machine.keeps_fp8_casts else lambda linear: fp8.scaled_product)
        if machine.compiles and shape:
            self._compile(shape, multiple)
        if machine.shards:
            distributed.shard([*model.blocks, self._module], machine.device, self.processes)
        if (
            machine.device.type == "cpu"
            and self.processes.size == 1
            and not (machine.compiles or machine.te or machine.precision == "fp8")
        ):
            self._module.replay = Replay(model)
        is_replicated = self.processes.size > 1 and not machine.shards
        self._forward: Any = distributed.replicated(self._module) if is_replicated else self._module

        self.parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        self.optimizer = Optimizer(model, self.parameters if config else {}, config or OptimizerConfig())
        self._casts = [(cast, model.get_parameter(name)) for name, cast in fp8.kept_casts(model).items()]
        self._scaler = GradScaler(machine.device, scales_loss=machine.dtype == torch.float16)
        self._grad_unit = 0  # what the gradients are still to be divided by; 0 while there are none
        self._sums, self._weight = dict[str, Tensor](), 1  # of the last `forward_backward`
        self._log_probs: list[Tensor | None] = []  # likewise, by micro-batch
        self._known: Mapping[str, float] = {}
        self._names, self._values = list[str](), torch.empty(0)  # of the last step's metrics

    def _compile(self, shape: StepShape, multiple: int) -> None:
        machine, rows = self.machine, self._loss.rows_per_group
        size = max(self.pass_tokens, rows * shape.max_length)
        if shape.uniform:
            size -= size % shape.max_length
        self._may_take_several_passes = shape.examples * rows * shape.max_length > self.pass_tokens
        self._padded = packing.FixedShapes(
            size=math.ceil(size / multiple) * multiple,
            max_length=shape.max_length,
            uniform=shape.uniform and size % multiple == 0,
            max_rows=rows * shape.examples,
            has_values=self._loss.has_values,
        )
        self.model.skips_unscored = False
        self._dropout_keys = SeedTable(self.model, machine.device)
        self._compiled.is_on = True
        compiling.compile_blocks(self.model, self._compiled, fullgraph=not machine.te)
        self._module.sums = compiling.compiled(self._module.sums, self._compiled, fullgraph=True)
        if machine.uses_graphs and self.processes.size == 1 and not machine.te and graphs.run_on(machine.device):
            self.graphs = graphs.Graphs(machine.device)

    def _give_up_graphs(self) -> None:
        self.graphs = None

    @property
    def path(self) -> str | None:
        """The outermost of the things that make a step on a GPU fast, and that may make it wrong."""
        if self._compiled.is_on:
            return "CUDA graphs" if self.graphs else "compiled blocks"
        return None if ops.reference_only else "the GPU's own ops"

    def abandon_step(self, keeps_graphs: bool = False) -> None:
        if not (keeps_graphs and self.graphs and self.graphs.hold_memory):  # they would own the gradients
            self.release_graphs()
            self._drop_gradients()
        self._grad_unit = 0

    def simplify(self) -> None:
        """Gives up `path`."""
        self.abandon_step()
        if not self._compiled.is_on:
            ops.use_reference_only(True)
        self._compiled.is_on, self.graphs = bool(self.graphs), None

    @contextlib.contextmanager
    def on_reference_ops(self, dtype: torch.dtype) -> Iterator[None]:
        """They keep more of each token, so blocks are recomputed and micro-batches are smaller."""
        self.abandon_step()
        model, was_on = self.model, ops.reference_only
        usual = self.graphs, self._compiled.is_on, model.recompute, self.pass_tokens
        self.graphs, self._compiled.is_on, model.recompute, self.pass_tokens = None, False, True, usual[3] // 4
        model.compute_dtype = dtype
        ops.use_reference_only(True)
        try:
            yield
        finally:
            ops.use_reference_only(was_on)
            model.compute_dtype = self.machine.dtype
            self.graphs, self._compiled.is_on, model.recompute, self.pass_tokens = usual
        if self.graphs:
            self.graphs.forget_peak()

    def trial_step(self, batch: StepBatch, lr: float) -> Metrics:
        """A step's first micro-batch and its later ones have a CUDA graph each, so a lone one is taken twice."""
        if self.graphs and self._may_take_several_passes and len(batch.micro_batches) == 1:
            batch = batch._replace(micro_batches=batch.micro_batches * 2, weight=2 * batch.weight)
        Trainer.forward_backward(self, batch)  # a user's Trainer has its own of these names
        Trainer.step(self, lr)
        return Trainer.read(self)

    def _on_device(self, inputs: Any) -> Any:
        return pytree.tree_map_only(Tensor, lambda tensor: to_device(tensor, self.machine.device), inputs)

    def _run(self, name: str, function: Callable[..., None], *inputs: Any) -> None:
        """Calls a part of the step with the host's tensors on the device, as a CUDA graph where it can be one."""
        try:
            if self.graphs:
                return self.graphs.run(name, function, *inputs)
        except graphs.CaptureFailed as error:
            console.say(f"warning: recording a CUDA graph failed ({error}), so the run goes on without them.")
            self._give_up_graphs()
            if name == "first pass":  # it has made gradients that hold no values
                self._drop_gradients()
        return function(*self._on_device(inputs))

    def _micro_batches(self, groups: Sequence[Group]) -> Iterator[list[Group]]:
        return packing.passes(groups, self.pass_tokens, self.shares_prefixes)

    def prepare(self, groups: Sequence[Group]) -> StepBatch:
        """Packs them into micro-batches, on the host."""
        parts = list(self._micro_batches([group for group in groups if group.has_gradient]))
        tokens, computed, weights, part_counts = self.processes.gather_each(
            sum(group.length for group in groups),
            sum(packing.computed_tokens(part, self.shares_prefixes) for part in parts),
            sum(group.weight for group in groups),
            len(parts),
        )
        parts += [[]] * (max(1, *part_counts) - len(parts))  # every rank runs the same number
        micro_batches, first_token = [], sum(tokens[: self.processes.rank])
        collate = self._padded if self._compiled.is_on else self._unpadded
        for part in parts:
            micro_batches.append(MicroBatch(collate(part, self.shares_prefixes, first_token), part))
            first_token += sum(group.length for group in part)
        return StepBatch(groups, micro_batches, sum(tokens), sum(computed), sum(weights))

    def forward_backward(self, batch: StepBatch) -> None:
        """Adds the gradient of the batch's loss to those since the last `step`."""
        if batch.loss:
            self._give_up_graphs()
        has_rows = self._is_unchecked and any(self.processes.gather(len(batch.micro_batches[0].groups)))
        if has_rows and not self._grad_unit:
            self._is_unchecked = False  # for the check's own steps
            try:
                self_check.run(self, batch)
            except BaseException:
                self._is_unchecked = True
                raise
            batch = batch._replace(micro_batches=self.prepare(batch.groups).micro_batches)  # for the path that is left
        weight = 1 if batch.loss else batch.weight
        if not self._grad_unit:
            self._scaler.load(self.state)
            for cast, parameter in self._casts:
                cast.follow(parameter, is_renewed=False)
        # Gradients are summed as they come, and divided by the weight inside the update. Only fp16 cannot afford that.
        unit = self._grad_unit or (1 if self._scaler.scales_loss else weight)
        keys = self._dropout_keys(derived_key(0, f"{self.optimizer.config.seed}/{self.state.step}"))
        keys, self._log_probs = keys if self._loss.uses_dropout else None, []
        if batch.loss:
            self._backward_through_rows(batch, batch.loss, keys, unit / weight)
        else:
            for number, micro_batch in enumerate(batch.micro_batches, 1):
                add = functools.partial(self._add_micro_batch, number == 1, number == len(batch.micro_batches))
                self._run("first pass" if number == 1 else "later pass", add, micro_batch.batch, keys, unit / weight)
        self._grad_unit, self._weight, self._known = unit, weight, batch.metrics
        self.state.tokens += batch.tokens
        self.state.computed_tokens += batch.computed_tokens

    @contextlib.contextmanager
    def _forward_pass(self, is_last: bool, in_place: bool = False) -> Iterator[None]:
        """DDP exchanges gradients after the last micro-batch, and must see those. FSDP2 exchanges, and sees, all."""
        with contextlib.ExitStack() as stack:
            if not self.machine.shards and (self.processes.size == 1 or not is_last):
                stack.enter_context(gradients_in_place() if in_place else contextlib.nullcontext())
                stack.enter_context(getattr(self._forward, "no_sync", contextlib.nullcontext)())
            if self.machine.te:
                stack.enter_context(self.machine.te.forward_pass())
            yield

    def _scaled(self, factor: Tensor | float) -> Tensor | float:
        return self._scaler.loss_scale * factor if self._scaler.scales_loss else factor

    def _add_micro_batch(self, is_first: bool, is_last: bool, batch: Batch, keys: Any, factor: Tensor | float) -> None:
        with self._forward_pass(is_last, in_place=True):
            found = self._forward(batch, keys)
        sums = {name: value.detach().clone() for name, value in found.items() if name != "log_probs"}
        (found["loss"] * self._scaled(factor)).backward()
        self._log_probs.append(found.get("log_probs"))
        if is_first:
            self._sums = sums
        else:
            torch._foreach_add_(list(self._sums.values()), [sums[name] for name in self._sums])

    def _backward_through_rows(self, batch: StepBatch, loss: RowLoss, keys: Any, factor: float) -> None:
        """The loss needs every row before any has a gradient. A micro-batch whose activations there is no room to
        keep until then is run twice, which gives the same bits."""
        is_alone, room = self.processes.size == 1, self.kept_tokens

        def forward(micro_batch: MicroBatch, is_last: bool = False) -> Tensor:
            with self._forward_pass(is_last):
                return self._forward(*self._on_device((micro_batch.batch, keys)), 1.0)["log_probs"]

        outputs = []
        for micro_batch in batch.micro_batches:
            room -= len(micro_batch.batch.tokens)
            if not is_alone:  # DDP and FSDP2 want a backward pass after each forward one
                outputs.append(self._without_gradients(micro_batch.batch, keys, 1.0)["log_probs"])
            elif room >= 0 or micro_batch is batch.micro_batches[-1]:
                outputs.append(forward(micro_batch))
            else:
                outputs.append(forward(micro_batch).detach())
        leaves = [output.detach().cpu().requires_grad_() for output in outputs]
        found = loss([row.requires_grad_() for row in self._of_all_ranks(batch.by_group(leaves))])
        found["loss"].backward()
        for micro_batch, leaf in zip(reversed(batch.micro_batches), reversed(leaves), strict=True):
            if not (output := outputs.pop()).requires_grad:
                output = forward(micro_batch, is_last=not outputs)
            gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            output.backward(gradient.to(output.device) * self._scaled(factor))
        share = {name: value.detach().float() / self.processes.size for name, value in found.items()}
        self._sums, self._log_probs = self._on_device(share), list(leaves)

    def _of_all_ranks(self, own: list[Tensor]) -> list[Tensor]:
        """In the order of the ranks."""
        if self.processes.size == 1:
            return own
        parts = [list(map(torch.tensor, part)) for part in self.processes.gather_json([row.tolist() for row in own])]
        parts[self.processes.rank] = own
        return list(itertools.chain.from_iterable(parts))

    def result(self, batch: StepBatch) -> tuple[Metrics, list[Tensor]]:
        """Between `forward_backward` and `step`: its means and, if there are any, each group's log-probabilities."""
        means = {name: self.processes.sum(value.clone()).item() / self._weight for name, value in self._sums.items()}
        by_target = [values.detach().cpu() for values in self._log_probs if values is not None]
        return means | dict(batch.metrics), self._of_all_ranks(batch.by_group(by_target)) if by_target else []

    @property
    def has_gradients(self) -> bool:
        return bool(self._grad_unit)

    def step(self, lr: float) -> None:
        """Clips the gradients and updates the weights, unless the loss or a gradient is not finite."""
        if self.state.step < self.optimizer.config.tied_steps:
            self.optimizer.tie_gradients()
        self._run("update", self._update, float(lr), float(self._weight), self.processes.size / self._grad_unit)
        for cast, parameter in self._casts:
            cast.follow(parameter, is_renewed=True)
        if not (self.graphs and self.graphs.hold_memory):  # else the first graph overwrites the gradients in place
            self._drop_gradients()
            if self.graphs:
                self.graphs.warmed_up()
        self._grad_unit = 0
        self.state.step += 1

    def _update(self, lr: Tensor | float, weight: Tensor | float, to_mean: Tensor | float) -> None:
        scaler, clip = self._scaler, self.optimizer.config.clip
        metrics = {name: self.processes.sum(value) / weight for name, value in self._sums.items()}
        if scaler.scales_loss:
            to_mean = to_mean / scaler.loss_scale
        grads: list[Any] = [parameter.grad for parameter in self.parameters.values()]
        norm = ops.global_norm(list(map(distributed.local, grads)) if self.machine.shards else grads)
        grad_norm = (self.processes.sum(norm.square()).sqrt() if self.machine.shards else norm) * to_mean
        applies = scaler.update(metrics["loss"], grad_norm)
        clipping = (clip / (grad_norm + 1e-6)).clamp(max=1) if clip else torch.ones_like(grad_norm)
        self.optimizer.update(lr, to_mean * clipping, scaler.updates, applies)
        self._names, self._values = [*metrics, "grad_norm"], torch.stack([*metrics.values(), grad_norm])

    def read(self) -> Metrics:
        """The last step's means, however its groups fell into micro-batches and ranks. It brings `state` up to date."""
        self._scaler.store(self.state)
        return dict(zip(self._names, self._values.tolist(), strict=True)) | dict(self._known)

    def _drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def forget_recordings(self) -> None:
        """Before a frozen weight is replaced."""
        self._module.replay = self._module.replay and Replay(self.model)

    def release_graphs(self, only_if_short: bool = False) -> None:
        """Work between steps cannot use their memory."""
        if self.graphs and self.graphs.hold_memory and not (only_if_short and self.graphs.leave_room):
            self.graphs.release()
            self._drop_gradients()

    @torch.no_grad()
    def _without_gradients(self, batch: Batch, keys: Any, temperature: float | None) -> dict[str, Tensor]:
        found = self._module(*self._on_device((batch, keys)), temperature)
        if self.machine.shards:
            self._module.reshard()  # only a backward pass would
        return found

    def evaluate(self, groups: Iterable[Group], progress: Progress = lambda count: None) -> Metrics:
        """The fused loss's means over all ranks' groups, without dropout. An "accuracy" is a share of the groups."""
        groups, sums, weight, count = iter(groups), defaultdict[str, float](float), 0, 0
        chunks = iter(lambda: list(itertools.islice(groups, _SORTED_AT_ONCE)), [])
        self.release_graphs(only_if_short=True)
        for part in self.processes.in_lockstep(part for chunk in chunks for part in self._micro_batches(chunk)):
            batch = packing.collate(part, self.shares_prefixes, has_values=self._loss.has_values)
            for name, value in self._without_gradients(batch, None, None).items():
                if name != "log_probs":
                    sums[name] += self.processes.sum(value).item()
            weight, count = weight + sum(group.weight for group in part), count + len(part)
            progress(len(part))
        weight, count = map(sum, self.processes.gather_each(weight, count))
        return {name: value / (count if name == "accuracy" else weight) for name, value in sums.items()}

    def log_probs(
        self, rows: Sequence[Example], temperature: float = 1.0, progress: Progress = lambda count: None
    ) -> list[Tensor]:
        """Of each row's scored tokens, on the CPU, without gradients or dropout."""
        groups, found = [Group.of(row) for row in rows], dict[int, Tensor]()
        for part in self.processes.in_lockstep(self._micro_batches(groups)):
            batch = packing.collate(part, self.shares_prefixes)
            values = self._without_gradients(batch, None, temperature)["log_probs"].cpu()
            found |= MicroBatch(batch, part).by_group(values)
            progress(len(part))
        return [found[id(group)] for group in groups]

    def all_log_probs(self, rows: Sequence[Example]) -> list[Tensor]:
        """The same, where all ranks have the same rows. They divide the work."""
        return self._of_all_ranks(self.log_probs(self.processes.share(rows)))
