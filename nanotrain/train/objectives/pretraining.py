"""Next-token prediction on windows, where a softmax over a sample of the vocabulary may stand in for the whole."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nanotrain import ops
from nanotrain.data import Group
from nanotrain.model.layers import TokenTable
from nanotrain.ops import Batch, Head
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

    def prepare(self, trainer: Trainer, examples: Sequence[Group]) -> StepBatch:
        """The sample follows from the seed and the step, however that is divided into micro-batches and ranks."""
        config, machine = trainer.model.config, trainer.machine
        share, has_fixed_shapes = _SAMPLED / config.vocab_size, machine.device.type != "cpu" or machine.compiles
        if self._samples and share < 1 and not has_fixed_shapes and not config.logit_cap:
            examples, is_target = list(examples), np.zeros(config.vocab_size, bool)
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
