"""One optimizer step. Pretraining, fine-tuning and the benchmark all take this one."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nanotrain import ops
from nanotrain.batch import Batch
from nanotrain.data.example import Example
from nanotrain.data.loader import Loader
from nanotrain.data.packing import passes
from nanotrain.ops.shapes import Noise
from nanotrain.settings import Training
from nanotrain.train import sharding
from nanotrain.train.engine import Engine
from nanotrain.train.guard import Guard
from nanotrain.train.optimizer import Optimizer
from nanotrain.train.state import State


class Outcome(NamedTuple):
    loss: float
    grad_norm: float


class Load(NamedTuple):
    """This rank's part of a step, on its way to the device, and the totals of all ranks."""

    batches: list[tuple[Batch, int]]  # each with the number, in the step, of its first token
    examples: int
    tokens: int
    scored: int


def summed_loss(engine: Engine, examples: Iterable[Example]) -> tuple[float, int]:
    """Nats, and the number of scored tokens, over all ranks."""
    nats, count = 0.0, 0
    for taken in engine.world.in_step(passes(examples, engine.pass_tokens)):
        nats += engine.world.sum(engine.loss(taken)).item()
        count += sum(example.targets for example in taken)
    return nats, sum(engine.world.gather(count)[0])


class Trainer:
    """`prepare` and `launch` never wait for the device. `read` does."""

    def __init__(self, engine: Engine, settings: Training) -> None:
        self.engine, self.model, self.world = engine, engine.model, engine.world
        self.clip, self.seed = settings.clip, settings.seed
        self.parameters = {name: tensor for name, tensor in self.model.named_parameters() if tensor.requires_grad}
        self.optimizer = Optimizer(self.model, self.parameters, settings, engine.is_compiled)
        self.state = State()
        self._guard: Guard | None = None
        self._outcome = torch.empty(2)

    def prepare(self, examples: Sequence[Example]) -> Load:
        engine, taken = self.engine, list(passes(examples, self.engine.pass_tokens))
        sizes = [sum(example.length for example in part) for part in taken]
        counts, tokens, scored, lengths = self.world.gather(
            len(examples), sum(sizes), sum(example.targets for example in examples), len(taken)
        )
        taken += [[]] * (max(lengths) - len(taken))  # every rank runs the same number of passes
        first = sum(tokens[: self.world.rank])
        batches = [(engine.batch_of(part).to(engine.device), first + sum(sizes[:n])) for n, part in enumerate(taken)]
        return Load(batches, sum(counts), sum(tokens), sum(scored))

    def launch(self, load: Load, lr: float) -> None:
        """The loss is the mean over the step's scored tokens, however they fall into passes and ranks."""
        state, engine = self.state, self.engine
        guard = self._guard = self._guard or Guard(state, engine.device, self.model.compute_dtype == torch.float16)
        # Gradients are summed as they come, and divided by the count inside the update. Only fp16 cannot afford that.
        factor = guard.loss_scale / load.scored if guard.scales_loss else 1.0
        seed = Noise(0, 0).at(f"{self.seed}/{state.step}").seed
        losses = [
            engine.add_gradients(batch, Noise(seed, first), factor, number == len(load.batches))
            for number, (batch, first) in enumerate(load.batches, 1)
        ]
        to_mean = self.world.size / (factor * load.scored)
        loss, grad_norm = self.world.sum(torch.stack(losses).sum()) / load.scored, self._grad_norm() * to_mean
        applies = guard.judge(loss, grad_norm)
        clipping = (self.clip / (grad_norm + 1e-6)).clamp(max=1) if self.clip else torch.ones_like(grad_norm)
        self.optimizer.update(lr, to_mean * clipping, guard.updates, applies)
        engine.clear_gradients(list(self.parameters.values()))
        self._outcome = torch.stack([loss, grad_norm])
        state.step, state.position, state.tokens = (
            state.step + 1,
            state.position + load.examples,
            state.tokens + load.tokens,
        )

    def _grad_norm(self) -> Tensor:
        norm = ops.global_norm([sharding.local(parameter.grad) for parameter in self.parameters.values()])
        return self.world.sum(norm.square()).sqrt() if sharding.is_sharded(self.model.norm.weight) else norm

    def read(self) -> Outcome:
        """The last step's outcome. It also brings `state` up to date."""
        if self._guard:
            self._guard.hand_back(self.state)
            self._guard = None
        return Outcome(*self._outcome.tolist())

    def step(self, examples: Sequence[Example], lr: float) -> Outcome:
        self.launch(self.prepare(examples), lr)
        return self.read()

    def held_out_loss(self, loader: Loader) -> float:
        nats, count = summed_loss(self.engine, loader.held_out_examples(self.world.rank, self.world.size))
        return nats / count
