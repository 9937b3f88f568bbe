"""Steps as CUDA graphs."""

import pytest
import torch
from cuda_graph import Recording, on_a_card
from tiny import CPU, example

from bench import gpu_checks
from nanotrain import ops
from nanotrain.data import Group, packing
from nanotrain.ops import hardware
from nanotrain.train import compiling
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


@pytest.mark.parametrize(
    "flags,unused_bytes",
    [
        ({"rows": False}, 1e9),
        ({"lora": True, "shares": True, "recompute": True}, 1e9),
        ({"lora": True, "base": "int4"}, 0),  # evaluating must make room
        pytest.param({"precision": "fp16", "optimizer": "muon"}, 1e9, marks=pytest.mark.slow),
        ({"precision": "bf16", "state_precision": "bf16"}, 1e9),
    ],
    ids=str,
)
@pytest.mark.one_in(3)
def test_replayed_steps_are_the_same_steps(monkeypatch, flags, unused_bytes):
    """With one and two passes, a changing rate, overflows, and evaluation in between."""
    monkeypatch.setattr(hardware, "compiles", lambda device: True)
    monkeypatch.setattr(compiling, "compiled", lambda function, switch, **options: function)
    monkeypatch.setattr(ops, "_replacements", lambda tensor: ops.cuda.OPS)

    def train():
        trainer = gpu_checks._trainer("cpu", compile=True, **flags)
        trainer.state.loss_scale = 2.0**22
        outcomes = gpu_checks._outcomes(trainer, flags.get("rows", True), steps=15)
        return outcomes, trainer.parameters, vars(trainer.state) | {"trend": None}

    with on_a_card(monkeypatch, 0, peak_bytes=1e9):  # a step that fills the card is not recorded
        expected = train()
        assert not Recording.replays
    with on_a_card(monkeypatch, unused_bytes):
        found = train()
        assert Recording.replays > 2 * 14
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
