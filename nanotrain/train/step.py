"""One optimizer step. Pretraining, fine-tuning and the benchmark all take this one."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nanotrain import ops
from nanotrain.data import Group, packing
from nanotrain.ops import Batch
from nanotrain.ops.arguments import derived_key
from nanotrain.train import distributed, optimizer
from nanotrain.train.engine import Engine
from nanotrain.train.grad_scaler import GradScaler
from nanotrain.train.objectives import Metrics, OnPolicy
from nanotrain.train.state import State

_SORTED_AT_ONCE = 1024  # examples to evaluate, among which those that start alike are found


class MicroBatch(NamedTuple):
    batch: Batch
    groups: Sequence[Group]


class StepBatch(NamedTuple):
    """This rank's passes of a step, and the totals of all ranks."""

    micro_batches: list[MicroBatch]
    examples: int
    tokens: int  # of the rows
    computed_tokens: int  # fewer, where they share their starts
    weight: int
    sampled: Metrics  # what the objective knows before the passes


def _passes(engine: Engine, examples: Iterable[Any]) -> Iterator[list[Group]]:
    groups = map(engine.objective.group, examples)
    while some := list(itertools.islice(groups, _SORTED_AT_ONCE)):
        yield from packing.passes(some, engine.pass_tokens, engine.shares_starts)


def evaluate(
    engine: Engine, examples: Iterable[Any], progress: Callable[[int], object] = lambda examples: None
) -> tuple[Metrics, int]:
    """The objective's means over all ranks' examples, and the weight that they are means over."""
    processes, weight, count = engine.machine.processes, 0, 0
    sums: Metrics = defaultdict(float)
    engine.make_room()
    for groups in processes.in_lockstep(_passes(engine, examples)):
        for name, value in engine.measure(groups).items():
            sums[name] += processes.sum(value).item()
        weight += sum(group.weight for group in groups)
        count += len(groups)
        progress(len(groups))
    weight, count = map(sum, processes.gather_each(weight, count))
    return {name: value / (count if name == "accuracy" else weight) for name, value in sums.items()}, weight


class Trainer:
    """`prepare` and `launch` never wait for the device. `read` does."""

    def __init__(self, engine: Engine, config: optimizer.OptimizerConfig) -> None:
        self.engine, self.config = engine, config
        self.model, self.processes = engine.model, engine.machine.processes
        self.parameters = engine.trained
        self.optimizer = optimizer.Optimizer(self.model, self.parameters, config)
        self.state = State()
        self._scaler = GradScaler(engine.machine.device, scales_loss=self.model.compute_dtype == torch.float16)
        self._sums: dict[str, Tensor] = {}  # of the step's passes
        self._names, self._values = list[str](), torch.empty(0)  # of the last step's metrics
        self._sampled: Metrics = {}

    def prepare(self, examples: Sequence[Any], first: int = 0) -> StepBatch:
        """`first` is the place of this rank's examples among the step's."""
        engine, objective, shares = self.engine, self.engine.objective, self.engine.shares_starts
        if isinstance(objective, OnPolicy):
            groups, sampled = objective.sample(engine, examples, self.state.step, first)
        else:
            groups, sampled = [objective.group(example) for example in examples], {}
        own_passes = list(packing.passes([group for group in groups if group.has_gradient], engine.pass_tokens, shares))
        counts, tokens, computed, weights, pass_counts = self.processes.gather_each(
            len(examples),
            sum(group.length for group in groups),
            sum(packing.computed_tokens(part, shares) for part in own_passes),
            sum(group.weight for group in groups),
            len(own_passes),
        )
        own_passes += [[]] * (max(1, *pass_counts) - len(own_passes))  # every rank runs the same number of passes
        micro_batches, first_token = [], sum(tokens[: self.processes.rank])
        for part in own_passes:
            micro_batches.append(MicroBatch(engine.collate(part, shares, first_token), part))
            first_token += sum(group.length for group in part)
        return StepBatch(micro_batches, sum(counts), sum(tokens), sum(computed), sum(weights), sampled)

    def _add_pass(
        self, groups: Sequence[Group], is_first: bool, is_last: bool, batch: Batch, keys: Any, factor: Tensor | float
    ) -> None:
        if self._scaler.scales_loss:
            factor = self._scaler.loss_scale * factor
        metrics = self.engine.add_gradients(batch, groups, keys, factor, is_last)
        if is_first:
            self._sums = metrics
        else:
            torch._foreach_add_(list(self._sums.values()), [metrics[name] for name in self._sums])

    def _accumulate(self, step: StepBatch, factor: float) -> None:
        engine = self.engine
        keys = engine.dropout_keys(derived_key(0, f"{self.config.seed}/{self.state.step}"))
        for number, (batch, groups) in enumerate(step.micro_batches, 1):
            is_first, is_last = number == 1, number == len(step.micro_batches)
            add_pass = functools.partial(self._add_pass, groups, is_first, is_last)
            engine.run("first pass" if is_first else "later pass", add_pass, batch, keys, factor)

    def _update(self, lr: Tensor | float, weight: Tensor | float, to_mean: Tensor | float) -> None:
        """The metrics are means over the step, however its groups fall into passes and ranks."""
        scaler, clip = self._scaler, self.config.clip
        metrics = {name: self.processes.sum(value) / weight for name, value in self._sums.items()}
        if scaler.scales_loss:
            to_mean = to_mean / scaler.loss_scale
        grad_norm = self._grad_norm() * to_mean
        applies = scaler.update(metrics["loss"], grad_norm)
        clipping = (clip / (grad_norm + 1e-6)).clamp(max=1) if clip else torch.ones_like(grad_norm)
        self.optimizer.update(lr, to_mean * clipping, scaler.updates, applies)
        self._names, self._values = [*metrics, "grad_norm"], torch.stack([*metrics.values(), grad_norm])

    def launch(self, step: StepBatch, lr: float) -> None:
        state, self._sampled = self.state, step.sampled
        self._scaler.load(state)
        self.engine.begin_step()
        # Gradients are summed as they come, and divided by the weight inside the update. Only fp16 cannot afford that.
        factor = 1 / step.weight if self._scaler.scales_loss else 1.0
        self._accumulate(step, factor)
        to_mean = self.processes.size / (factor * step.weight)
        self.engine.run("update", self._update, float(lr), float(step.weight), to_mean)
        self.engine.end_step()
        state.step += 1
        state.position += step.examples
        state.tokens += step.tokens
        state.computed_tokens += step.computed_tokens

    def _grad_norm(self) -> Tensor:
        norm = ops.global_norm([distributed.local(parameter.grad) for parameter in self.parameters.values()])
        return self.processes.sum(norm.square()).sqrt() if self.engine.machine.shards else norm

    def read(self) -> Metrics:
        """Those of the last step. It also brings `state` up to date."""
        self._scaler.store(self.state)
        return dict(zip(self._names, self._values.tolist(), strict=True)) | self._sampled

    def step(self, examples: Sequence[Any], lr: float) -> Metrics:
        self.launch(self.prepare(examples), lr)
        return self.read()
