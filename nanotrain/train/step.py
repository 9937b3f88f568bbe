"""One optimizer step. Pretraining, fine-tuning and the benchmark all take this one."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from nanotrain import ops
from nanotrain.data.example import Example
from nanotrain.data.packing import pack
from nanotrain.model.decoder import Decoder
from nanotrain.ops.shapes import Noise
from nanotrain.settings import Training
from nanotrain.train.optimizer import AdamW
from nanotrain.train.state import State

_UPDATES_BEFORE_A_LARGER_SCALE = 2000


class Outcome(NamedTuple):
    loss: float
    grad_norm: float


@torch.no_grad()
def summed_loss(model: Decoder, examples: Iterable[Example], pass_tokens: int) -> tuple[float, int]:
    """Nats, and the number of scored tokens."""
    total, count = 0.0, 0
    for batch in pack(examples, pass_tokens):
        total += model(batch.to(model.device)).item()
        count += len(batch.targets)
    return total, count


class Trainer:
    def __init__(self, model: Decoder, settings: Training, pass_tokens: int) -> None:
        self.model, self.pass_tokens, self.clip, self.seed = model, pass_tokens, settings.clip, settings.seed
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.optimizer = AdamW(self.parameters, settings.betas, settings.weight_decay)
        self.state = State()
        self.scales_loss = model.compute_dtype == torch.float16

    def step(self, examples: Sequence[Example], lr: float) -> Outcome:
        """The loss is the mean over the step's scored tokens, however they fall into passes."""
        state = self.state
        batches = list(pack(examples, self.pass_tokens))
        scored = sum(len(batch.targets) for batch in batches)
        # Gradients are summed as they come, and divided by the count inside the update. Only fp16 cannot afford that.
        upstream = state.loss_scale / scored if self.scales_loss else 1.0
        seed = Noise(0, 0).at(f"{self.seed}/{state.step}").seed
        losses, tokens = [], 0
        for batch in batches:
            with ops.gradients_in_place():
                loss = self.model(batch.to(self.model.device), Noise(seed, tokens))
            (loss * upstream).backward()
            losses.append(loss.detach())
            tokens += len(batch.tokens)

        to_mean = 1 / (upstream * scored)
        gradients = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        outcome = Outcome(torch.stack(losses).sum().item() / scored, ops.global_norm(gradients).item() * to_mean)
        finite = math.isfinite(outcome.loss + outcome.grad_norm)
        if finite:
            clipping = min(1.0, self.clip / (outcome.grad_norm + 1e-6)) if self.clip else 1.0
            state.updates += 1
            self.optimizer.update(lr, to_mean * clipping, state.updates)
        for parameter in self.parameters.values():
            parameter.grad = None
        self._count(finite, overflowed=self.scales_loss and math.isfinite(outcome.loss) and state.loss_scale > 1)
        state.step, state.position, state.tokens = state.step + 1, state.position + len(examples), state.tokens + tokens
        return outcome

    def _count(self, finite: bool, overflowed: bool) -> None:
        state = self.state
        if finite:
            state.skipped_in_a_row, state.updates_at_this_scale = 0, state.updates_at_this_scale + 1
            if self.scales_loss and state.updates_at_this_scale >= _UPDATES_BEFORE_A_LARGER_SCALE:
                state.loss_scale, state.updates_at_this_scale = state.loss_scale * 2, 0
        elif overflowed:  # the scale's fault, not the run's
            state.loss_scale, state.updates_at_this_scale = state.loss_scale / 2, 0
        else:
            state.skipped_in_a_row += 1

    def held_out_loss(self, examples: Iterable[Example]) -> float:
        total, count = summed_loss(self.model, examples, self.pass_tokens)
        return total / count
