"""The head's log-probabilities, for which no kernel stands in, against fp64."""

import torch
import torch.nn.functional as F

from nanotrain import ops
from nanotrain.ops.arguments import TrainedRows

VOCABULARY = 33_001  # the logits of 256 tokens are a chunk


def assert_near(ours, exact, rel):
    assert (ours.double() - exact).norm() < rel * exact.norm()


def test_each_token_gets_its_own_log_probability_and_gradient_across_chunks():
    targets, ids, upstream = torch.randint(VOCABULARY, (300,)), torch.tensor([7, 2]), torch.randn(300)
    targets[[0, 149]] = torch.tensor([2, 7])
    leaves = [torch.randn(shape).requires_grad_() for shape in ((300, 8), (VOCABULARY, 8), (VOCABULARY,), (2, 8))]
    ours = ops.head_log_probs(leaves[0], ops.Head(*leaves[1:3], TrainedRows(ids, leaves[3])), targets)
    hidden, weight, bias, values = (leaf.double() for leaf in leaves)
    every = (hidden @ weight.index_copy(0, ids, values).T + bias).log_softmax(1)
    exact = every[torch.arange(300), targets]
    assert_near(ours, exact, 1e-5)
    for found, wanted in zip(*(torch.autograd.grad((y * upstream).sum(), leaves) for y in (ours, exact)), strict=True):
        assert_near(found, wanted, 1e-4)


def test_log_probabilities_keep_no_logits_for_the_backward_pass():
    hidden, weight, kept = torch.randn(300, 8, requires_grad=True), torch.randn(VOCABULARY, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x.detach(), lambda x: x):
        ops.head_log_probs(hidden, ops.Head(weight), torch.randint(VOCABULARY, (300,)))
    assert sum(kept) < 300 * VOCABULARY / 10


def test_an_offset_that_the_heads_rows_share_costs_bf16_no_digits():
    hidden, targets = torch.randn(40, 16).bfloat16(), torch.randint(101, (40,))
    weight = torch.randn(101, 16) * 0.3 + torch.randn(16) * 100
    exact = -F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="none")
    assert_near(ops.head_log_probs(hidden, ops.Head(weight), targets), exact, 0.01)
