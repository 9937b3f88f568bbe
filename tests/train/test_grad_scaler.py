"""fp16's loss scale, against torch.amp."""

import math

import torch

from nanotrain.train.optimizer import GradScaler
from nanotrain.train.state import State


def judge(state, grad_norm):
    scaler = GradScaler(torch.device("cpu"), scales_loss=True)
    scaler.load(state)
    scaler.update(torch.tensor(1.0), torch.tensor(grad_norm))
    scaler.store(state)


def test_the_scale_falls_and_grows_as_torchs_does():
    state, theirs, weight = State(), torch.amp.GradScaler("cpu"), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    for grad in [1.0] * 5 + [math.inf] * 2 + [1.0] * 2002:
        optimizer.zero_grad()
        theirs.scale(weight * grad).backward()
        theirs.step(optimizer)
        theirs.update()
        judge(state, grad)
        assert state.loss_scale == theirs.get_scale()
    assert (state.loss_scale, state.updates) == (2**15, 2007)


def test_a_gradient_that_overflows_unscaled_counts_as_divergence():
    state = State(loss_scale=4.0)
    for _ in range(5):
        judge(state, math.inf)
    assert (state.loss_scale, state.skipped_in_a_row, state.updates) == (1, 3, 0)
