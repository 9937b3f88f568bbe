"""Head and cross-entropy as one op, a chunk of tokens at a time. The gradient takes the logits' memory."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.ops import reference
from nanotrain.ops.arguments import Head, TrainedRows, head_chunk_rows
from nanotrain.ops.cuda.checked import kernel_op
from nanotrain.ops.cuda.linear import add_product_

_ROW_MULTIPLE = 16  # cuBLAS is slow on rows of logits that are not aligned
_LARGEST_FP16_GRADIENT = 2.0**14  # small probabilities would underflow without a scale


def _sample(normal: Callable[..., Tensor]) -> tuple[Any, ...]:
    logits, bias, factors = 3 * normal(9, 5008), normal(5001).float(), normal(9).float()
    return logits, bias, torch.arange(9, device=logits.device) * 625, factors, 5001, 8.0


@kernel_op("cross_entropy", _sample, mutates=["logits"])
def cross_entropy_(
    logits: Tensor, bias: Tensor | None, targets: Tensor, factors: Tensor, vocabulary: int, cap: float | None
) -> Tensor:
    """Each row's loss. The logits become its gradient times the row's factor, and 0 past the vocabulary."""
    capped = reference.soft_cap(logits[:, :vocabulary].float() + (0 if bias is None else bias), cap)
    log_probs = capped.log_softmax(1)
    is_target = torch.arange(vocabulary, device=logits.device) == targets[:, None]
    gradient = (log_probs.exp() - is_target.float()) * factors[:, None] * (1 - (capped / cap).square() if cap else 1)
    logits.copy_(F.pad(gradient, (0, logits.shape[1] - vocabulary)))
    return -log_probs.gather(1, targets[:, None])[:, 0]


def _head_operand(weight: Tensor, trained: TrainedRows | None, dtype: torch.dtype, cap: float | None) -> Tensor:
    """With its trained rows in place and, if the logits are rounded and not capped, without the mean of some rows."""
    shifts = dtype.itemsize == 2 and not cap
    mean = reference.mean_row(weight) if shifts else 0
    operand = F.pad((weight - mean).to(dtype), (0, 0, 0, -len(weight) % _ROW_MULTIPLE))
    return operand.index_copy_(0, trained.ids, (trained.values - mean).to(dtype)) if trained else operand


class _HeadLoss(torch.autograd.Function):
    """Finds the gradients in the forward pass, while each chunk of logits exists; backward only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, values: Any, *rest: Any) -> Any:
        """`values` and `ids` are those of the trained rows, and `wanted` says which of the four need a gradient."""
        ids, targets, counts, cap, wanted = rest
        operand = _head_operand(weight, None if ids is None else TrainedRows(ids, values), hidden.dtype, cap)
        rows, vocabulary = head_chunk_rows(len(hidden), len(weight), on_cpu=False), len(weight)
        # A bf16 head that takes one chunk gets its gradient in the backward pass, scaled and in bf16 at once.
        is_late = wanted[1] and ids is None and rows >= len(hidden) and weight.dtype == hidden.dtype == torch.bfloat16
        d_hidden, d_weight, d_bias, d_values = (
            torch.empty_like(x, dtype=torch.float32) if want and not (is_late and x is weight) else None
            for x, want in zip((hidden, weight, bias, values), wanted, strict=True)
        )
        gain = _LARGEST_FP16_GRADIENT / counts.abs().max().clamp(min=1) if hidden.dtype == torch.float16 else None
        factors = counts if gain is None else counts * gain
        losses = []
        for first in range(0, len(hidden), rows):
            chunk, beta = slice(first, first + rows), float(first > 0)
            d_logits = hidden[chunk] @ operand.T
            losses.append(cross_entropy_(d_logits, bias, targets[chunk], factors[chunk], vocabulary, cap))
            if d_hidden is not None:
                add_product_(d_hidden[chunk], d_logits, operand, 0)
            if d_weight is not None:
                add_product_(d_weight, d_logits.T[:vocabulary], hidden[chunk], beta)
            if d_bias is not None:
                d_bias = d_logits.sum(0, dtype=torch.float32)[:vocabulary] + (d_bias if first else 0)
            if d_values is not None:
                add_product_(d_values, d_logits[:, ids].T, hidden[chunk], beta)
        if ids is not None and d_weight is not None:
            d_weight.index_fill_(0, ids, 0)
        late = (d_logits[:, :vocabulary], hidden) if is_late else (None, None)
        ctx.save_for_backward(gain, *late, d_hidden, d_weight, d_bias, d_values)
        ctx.mark_non_differentiable(log_probs := -torch.cat(losses))
        return -(log_probs * counts).sum(), log_probs

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gain, d_logits, hidden, *unscaled = ctx.saved_tensors
        scale = d_loss if gain is None else d_loss / gain
        gradients = [None if d is None else d * scale for d in unscaled]
        if d_logits is not None:
            gradients[1] = d_logits.T @ (hidden * scale)
        return *gradients, None, None, None, None, None


def head_loss(hidden: Tensor, head: Head, targets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    weight, bias, trained, cap, _ = head
    ids, values = trained or (None, None)
    inputs = hidden, weight, None if bias is None else bias.float(), values
    wanted = tuple(x is not None and x.requires_grad and torch.is_grad_enabled() for x in inputs)
    return _HeadLoss.apply(*inputs, ids, targets, counts, cap, wanted)
