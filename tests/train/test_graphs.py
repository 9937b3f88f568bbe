"""The inputs of a CUDA graph. bench/gpu_rehearsal.py records graphs, and bench/gpu_check.py replays them."""

import pytest
import torch
from tiny import CPU, example

from nanotrain.data import Group, packing
from nanotrain.train.graphs import _Inputs

FIXED = packing.FixedShapes(size=37, max_length=16, uniform=False, max_rows=3)


def batch_of(*lengths):
    return FIXED([Group([example(torch.arange(length), 2)], 1) for length in lengths], shares=True)


def test_the_next_inputs_arrive_in_the_tensors_of_the_first():
    inputs = _Inputs((batch_of(5, 9), None, 0.5), CPU)
    batch, nothing, factor = inputs.on_device
    inputs.send((sent := batch_of(16, 3, 7), None, 0.25))
    assert nothing is None and factor.shape == () and factor == 0.25
    for found, wanted in (
        (batch.segments[:5], sent.segments[:5]),
        (batch.targets, sent.targets),
        (batch[::3], sent[::3]),
    ):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
        assert all(tensor.data_ptr() % 16 == 0 for tensor in found)


def test_other_shapes_are_refused():
    with pytest.raises(AssertionError):
        _Inputs([torch.zeros(4)], CPU).send([torch.zeros(3)])
