"""Head and cross-entropy as one op, a chunk of tokens at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nanotrain.ops.native import kernels
from nanotrain.ops.native.kernels import FP32
from nanotrain.ops.native.library import Library
from nanotrain.ops.shapes import Rows, head_chunk_rows


def _head_operand(library: Library, weight: Tensor, trained: Rows | None, dtype: torch.dtype) -> Tensor:
    """The weight with its trained rows in place and, if it is to be rounded, without its mean row."""
    if dtype == FP32:
        return weight.float().index_copy(0, *trained) if trained else weight
    operand, mean = kernels.center_rows(library, weight)
    return operand.index_copy_(0, trained.ids, (trained.values - mean).to(dtype)) if trained else operand


class _HeadLoss(Function):
    """Finds the gradients in the forward pass, while each chunk of logits exists; backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        row_values: Tensor | None,  # trained.values again, where autograd can see it
        trained: Rows | None,
        targets: Tensor,
        library: Library,
        train: bool,
    ) -> Tensor:
        want_hidden, want_weight, want_bias, want_rows = (train and want for want in ctx.needs_input_grad[:4])
        dtype, (tokens, width), vocabulary = hidden.dtype, hidden.shape, len(weight)
        operand = _head_operand(library, weight, trained, dtype)
        d_hidden = kernels.empty(tokens, width, dtype=dtype) if want_hidden else None
        d_weight = kernels.empty(vocabulary, width) if want_weight else None
        d_bias = torch.zeros(vocabulary) if want_bias else None
        d_rows = torch.zeros_like(trained.values) if trained and want_rows else None
        rows, loss = head_chunk_rows(tokens, vocabulary), 0.0
        buffer = kernels.empty(rows, vocabulary)
        for first in range(0, max(tokens, 1), rows):
            chunk = slice(first, first + rows)
            x = hidden[chunk]
            logits = kernels.matmul(library, dtype, x, operand.T, buffer[: len(x)], bias)
            losses, d_logits = kernels.cross_entropy(library, logits, targets[chunk], dtype, train)
            loss += losses.sum(dtype=torch.float64).item()
            if d_hidden is not None:
                kernels.matmul(library, dtype, d_logits, operand, d_hidden[chunk])
            if d_weight is not None:
                kernels.matmul(library, dtype, d_logits.T, x, d_weight, accumulate=first > 0)
            if d_bias is not None:
                d_bias += d_logits.sum(dim=0, dtype=FP32)
            if trained and d_rows is not None:
                kernels.matmul(library, dtype, d_logits[:, trained.ids].T, x, d_rows, accumulate=True)
        if trained and d_weight is not None:
            d_weight[trained.ids] = 0
        ctx.save_for_backward(d_hidden, d_weight, d_bias, d_rows)
        return torch.tensor(loss, dtype=FP32)

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        scale = d_loss.item()
        return *[d if d is None or scale == 1 else d.mul_(scale) for d in ctx.saved_tensors], None, None, None, None


def head_loss(
    library: Library, hidden: Tensor, weight: Tensor, bias: Tensor | None, trained: Rows | None, targets: Tensor
) -> Tensor:
    row_values, bias = trained.values if trained else None, bias if bias is None else bias.float()
    return _HeadLoss.apply(hidden, weight, bias, row_values, trained, targets, library, torch.is_grad_enabled())
