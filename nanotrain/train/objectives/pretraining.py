"""Next-token prediction on windows, where a softmax over a sample of the vocabulary may stand in for the whole."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nanotrain import ops
from nanotrain.data import Group, Loader
from nanotrain.model import Decoder
from nanotrain.model.layers import TokenTable
from nanotrain.ops import Batch, Head
from nanotrain.train import distributed
from nanotrain.train.machine import Machine
from nanotrain.train.objectives.sft import SFT
from nanotrain.train.trainer import StepBatch, Trainer

_SAMPLED = 512  # tokens in a step, beside its targets


class Pretraining(SFT):
    """A small model spends most of a step on its head. With `samples`, a step on a CPU has logits only for its own
    targets and for a random share of the other tokens, each of which stands for all that were left out. That sum is
    an unbiased estimate of the softmax's denominator. Held-out losses are exact."""

    unit = "windows"

    def __init__(self, samples: bool) -> None:
        super().__init__()
        self._samples = samples
        self._sample: tuple[Tensor, Tensor] | None = None  # the step's tokens, and the log of how many each stands for

    def _samples_in(self, model: Decoder, machine: Machine) -> bool:
        has_fixed_shapes = machine.device.type != "cpu" or machine.compiles
        return self._samples and model.config.vocab_size > _SAMPLED and not (has_fixed_shapes or model.config.logit_cap)

    def scoring_cost(self, model: Decoder, machine: Machine) -> float:
        vocab_size, blocks = model.config.vocab_size, model.count_block_weights() / model.config.hidden_size
        trained = min(vocab_size, 4 * _SAMPLED) if self._samples_in(model, machine) else vocab_size  # with the targets
        return (blocks + vocab_size) / (blocks + trained) / 3

    def initialize(self, trainer: Trainer, loader: Loader) -> None:
        if trainer.optimizer.config.tied_steps:
            distributed.local(trainer.model.lm_head.weight).copy_(distributed.local(trainer.model.embedding.weight))

    def prepare(self, trainer: Trainer, examples: Sequence[Group]) -> StepBatch:
        """The sample follows from the seed and the step, however that is divided into micro-batches and ranks."""
        if self._samples_in(trainer.model, trainer.machine):
            examples, is_target = list(examples), np.zeros(trainer.model.config.vocab_size, bool)
            share = _SAMPLED / len(is_target)
            for window in examples:
                is_target[window.rows[0].tokens[1:]] = True
            is_target[0] = True  # that of filler
            draws = np.random.default_rng([trainer.optimizer.config.seed, trainer.state.step]).random(len(is_target))
            ids = np.flatnonzero(is_target | (draws < share))
            self._sample = torch.from_numpy(ids), torch.from_numpy(~is_target[ids]) * -math.log(share)
        return super().prepare(trainer, examples)

    def sums(self, head: TokenTable, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        if not (self._sample and torch.is_grad_enabled()):
            return super().sums(head, hidden, batch)
        (ids, bias), targets = self._sample, batch.targets
        part = Head(head.embed(ids), bias if head.bias is None else bias + head.bias[ids])
        return {"loss": ops.head_loss(hidden, part, torch.searchsorted(ids, targets.tokens), targets.counts)[0]}
