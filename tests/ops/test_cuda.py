"""The ops that GPUs run in place of the reference ones, on the CPU."""

import pytest
import torch

from nanotrain.ops import cuda, reference
from nanotrain.ops.arguments import AdamWState, AdamWStep, Heads
from nanotrain.ops.batch import Segments


@pytest.mark.parametrize("lengths", [[5, 1, 9], [6, 6]])
def test_attention_without_host_reads_is_the_reference(lengths):
    heads, qkv, segments = Heads(4, 2, 8), torch.randn(sum(lengths), 64), Segments.of_lengths(lengths)
    torch.testing.assert_close(cuda.attention(qkv, segments, heads), reference.attention(qkv, segments, heads))


def test_fused_adamw_is_the_reference_and_skips_a_step():
    fused = [torch.randn(50), torch.zeros(50), torch.zeros(50)]
    plain = [tensor.clone() for tensor in fused]
    for number, applies in ((1, True), (1, False), (2, True)):
        grad = torch.randn(50) if applies else torch.full((50,), torch.nan)
        step = AdamWStep(0.1, 0.9, 0.95, 1e-8, 0.1, *map(torch.tensor, (0.3, number, applies)))
        reference.adamw([plain[0]], [AdamWState(grad, *plain[1:])], step)
        cuda.adamw([fused[0]], [AdamWState(grad, *fused[1:])], step)
    torch.testing.assert_close(fused, plain)
