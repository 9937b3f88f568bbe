"""Whether Apple's GPU is right, and quicker than the CPU, by a trial of one block of each kind on both."""

import copy
import dataclasses
import time

import numpy as np
import torch

from nanotrain.common import console
from nanotrain.data import Example, Group, packing
from nanotrain.model import Decoder
from nanotrain.model.decoder import DecoderConfig
from nanotrain.ops import Batch
from nanotrain.train import self_check

GPU = torch.device("mps")
_LENGTHS, _VOCABULARY, _LEAST_LEAD = (250, 170, 90), 2048, 1.2


def _trial(model: Decoder, batch: Batch) -> tuple[self_check.Outcome, float]:
    """With the least seconds of three forward and backward passes."""
    batch, seconds = batch.to(model.device), []
    for _ in range(3):
        model.zero_grad()
        started, targets = time.monotonic(), batch.targets
        loss, _ = model.lm_head.loss(model(batch), targets.tokens, targets.counts / len(targets.tokens))
        loss.backward()
        gradients = self_check.samples({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
        seconds.append(time.monotonic() - started)
    return self_check.Outcome(loss.item(), 0.0, gradients, {}, {}), min(seconds)


def is_better(config: DecoderConfig, is_asked_for: bool) -> bool:
    """One that `is_asked_for` need only be right."""
    own = [layer for layer in config.layers if layer.kv_source is None]
    kinds = tuple(layer for index, layer in enumerate(own) if layer.mixer not in [other.mixer for other in own[:index]])
    model = Decoder(dataclasses.replace(config, layers=kinds, vocab_size=_VOCABULARY, layer_embeddings=None))
    model.initialize(0)
    rows = [np.random.default_rng(n).integers(_VOCABULARY, size=min(n, config.max_positions)) for n in _LENGTHS]
    batch = packing.collate([Group.of(Example(row, np.ones(len(row), bool))) for row in rows], shares=False)
    try:
        found, seconds = _trial(copy.deepcopy(model).to(GPU), batch)
        wanted, cpu_seconds = _trial(model, batch)
        problem = self_check.difference(found, wanted, self_check.TOLERANCES["fp32"])
    except Exception as error:  # an op that it lacks, or a version of macOS that torch does not support
        problem = console.summary_of(error)
    if problem:
        console.say(f"warning: Apple's GPU failed the self-check: {problem}. The CPU is used. Please report this line.")
    return not problem and (is_asked_for or seconds * _LEAST_LEAD < cpu_seconds)
