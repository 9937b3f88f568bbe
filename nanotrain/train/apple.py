"""Whether Apple's GPU is right, and quicker than the CPU, by a trial of the model's first block on both."""

import copy
import dataclasses
import time

import torch

from nanotrain.common import console
from nanotrain.model import Decoder
from nanotrain.model.decoder import DecoderConfig
from nanotrain.ops import Batch
from nanotrain.train import self_check

GPU = torch.device("mps")
_TOKENS, _VOCABULARY, _LEAST_LEAD = 512, 2048, 1.2


def _trial(model: Decoder, tokens: list[int]) -> tuple[self_check.Outcome, float]:
    """With the least seconds of three forward and backward passes."""
    batch, seconds = Batch.unscored(tokens).to(model.device), []
    for _ in range(3):
        model.zero_grad()
        started, (hidden, _) = time.monotonic(), model.norm(*model.run(batch), torch.float32)
        loss, _ = model.lm_head.loss(hidden, batch.tokens.roll(-1), torch.ones_like(hidden[:, 0]) / len(tokens))
        loss.backward()
        gradients = self_check.samples({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
        seconds.append(time.monotonic() - started)
    return self_check.Outcome(loss.item(), 0.0, gradients, gradients), min(seconds)


def is_better(config: DecoderConfig, is_asked_for: bool) -> bool:
    """One that `is_asked_for` need only be right."""
    model = Decoder(
        dataclasses.replace(config, layers=config.layers[:1], vocab_size=_VOCABULARY, layer_embeddings=None)
    )
    model.initialize(0)
    tokens = [7 * place % _VOCABULARY for place in range(min(_TOKENS, config.max_positions))]
    try:
        found, seconds = _trial(copy.deepcopy(model).to(GPU), tokens)
        wanted, cpu_seconds = _trial(model, tokens)
        problem = self_check.difference(found, wanted, self_check.TOLERANCES["fp32"])
    except Exception as error:  # an op that it lacks, or a version of macOS that torch does not support
        problem = console.summary_of(error)
    if problem:
        console.say(f"warning: Apple's GPU failed the self-check: {problem}. The CPU is used. Please report this line.")
    return not problem and (is_asked_for or seconds * _LEAST_LEAD < cpu_seconds)
