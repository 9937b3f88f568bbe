"""Head and cross-entropy as one op. A head that is trained goes a chunk of tokens at a time."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nanotrain.ops import reference
from nanotrain.ops.arguments import TrainedRows, head_chunk_rows
from nanotrain.ops.cpu import frozen_head, kernels, products
from nanotrain.ops.cpu.kernels import FP32, Gradients, call, check, code


def _head_operand(weight: Tensor, trained: TrainedRows | None, dtype: torch.dtype, cap: float | None) -> Tensor:
    """The weight with its trained rows in place and, if it is to be rounded, without its mean row."""
    if dtype == FP32:
        return weight.float().index_copy(0, *trained) if trained else weight
    if cap:
        return weight.to(dtype).index_copy(0, trained.ids, trained.values.to(dtype)) if trained else weight.to(dtype)
    check(weight.dtype, weight.shape[:2], weight)
    operand, mean = kernels.empty(*weight.shape, dtype=torch.bfloat16), reference.mean_row(weight)
    call("shift_rows", code(weight.dtype, is_weight=True), weight, mean, operand, *weight.shape)
    return operand.index_copy_(0, trained.ids, (trained.values - mean).to(dtype)) if trained else operand


class _HeadLoss(Function):
    """Finds the gradients in the forward pass, while each chunk of logits exists; backward only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, _: Any, options: Any) -> Tensor:
        """The fourth input is trained.values again, where autograd can see it."""
        trained, targets, counts, cap, train = options
        want_hidden, want_weight, want_bias, want_rows = (train and want for want in ctx.needs_input_grad[:4])
        dtype, (tokens, width), vocabulary = hidden.dtype, hidden.shape, len(weight)
        check(torch.int64, (tokens,), targets)
        check(FP32, (tokens,), counts)
        operand = _head_operand(weight, trained, dtype, cap)
        d_hidden = kernels.empty(tokens, width, dtype=dtype) if want_hidden else None
        d_weight = kernels.empty(vocabulary, width) if want_weight else None
        d_bias = torch.zeros(vocabulary) if want_bias else None
        d_rows = torch.zeros_like(trained.values) if trained and want_rows else None
        rows = head_chunk_rows(tokens, vocabulary)
        buffer, losses = kernels.empty(rows, vocabulary), kernels.empty(tokens)
        for first in range(0, max(tokens, 1), rows):
            chunk = slice(first, first + rows)
            x = hidden[chunk]
            logits = products.matmul(dtype, x, operand.T, buffer[: len(x)], bias)
            tensors = logits, targets[chunk], counts[chunk], losses[chunk]
            call("cross_entropy", code(dtype), *tensors, len(x), vocabulary, cap or 0.0, train)
            d_logits = logits.view(dtype)[:, :vocabulary]  # the gradient takes the logits' memory
            if d_hidden is not None:
                products.matmul(dtype, d_logits, operand, d_hidden[chunk])
            if d_weight is not None:
                products.matmul(dtype, d_logits.T, x, d_weight, accumulate=first > 0)
            if d_bias is not None:
                d_bias += d_logits.sum(dim=0, dtype=FP32)
            if trained and d_rows is not None:
                products.matmul(dtype, d_logits[:, trained.ids].T, x, d_rows, accumulate=True)
        if trained and d_weight is not None:
            d_weight[trained.ids] = 0
        ctx.save_for_backward(d_hidden, d_weight, d_bias, d_rows)
        return losses.sum(dtype=torch.float64).float()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> Gradients:
        scale = d_loss.item()
        gradients = [d if d is None or scale == 1 else d.mul_(scale) for d in ctx.saved_tensors]
        return *gradients, None


def _if_frozen(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, trained: TrainedRows | None, targets: Tensor, cap: float | None
) -> Tensor | None:
    """The log-probabilities, where frozen_head.py can give them."""
    if len(targets) and not 0 <= targets.min() <= targets.max() < len(weight):
        raise IndexError(f"a target is outside the vocabulary of {len(weight)}")
    if not (torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))):
        with contextlib.suppress(frozen_head.Unlikely):
            return frozen_head.log_probs(hidden, weight, None if bias is None else bias.float(), trained, targets, cap)
    return None


def head_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    trained: TrainedRows | None,
    targets: Tensor,
    cap: float | None = None,
) -> Tensor:
    log_probs = _if_frozen(hidden, weight, bias, trained, targets, cap)
    return reference.head_log_probs(hidden, weight, bias, trained, targets, cap) if log_probs is None else log_probs


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    trained: TrainedRows | None,
    targets: Tensor,
    counts: Tensor,
    cap: float | None = None,
) -> Tensor:
    if (log_probs := _if_frozen(hidden, weight, bias, trained, targets, cap)) is not None:
        return -(log_probs * counts).sum(dtype=torch.float64).float()
    row_values = trained.values if trained else None
    bias = None if bias is None else bias.float()
    return _HeadLoss.apply(hidden, weight, bias, row_values, (trained, targets, counts, cap, torch.is_grad_enabled()))
