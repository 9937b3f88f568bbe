"""Cross-entropy and its gradient in place. A program reads its row twice, the second time from the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _logits(row, bias, column, vocabulary, width, CAP: tl.constexpr):
    x = tl.load(row + column, column < width).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column, column < vocabulary)
    if CAP is not None:
        x = CAP * (2 * tl.sigmoid(2 * x / CAP) - 1)  # tanh
    return tl.where(column < vocabulary, x, -float("inf"))


@triton.jit
def _cross_entropy(logits, bias, targets, factors, losses, vocabulary, width, CAP: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * width, tl.load(targets + token).to(tl.int32)
    largest, total, at_target = -float("inf"), 0.0, 0.0
    for first in range(0, vocabulary, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        x = _logits(row, bias, column, vocabulary, width, CAP)
        larger = tl.maximum(largest, tl.max(x))
        total, largest = total * tl.exp(largest - larger) + tl.sum(tl.exp(x - larger)), larger
        at_target += tl.sum(tl.where(column == target, x, 0.0))
    log_total, factor = largest + tl.log(total), tl.load(factors + token)
    tl.store(losses + token, log_total - at_target)
    for first in range(0, width, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        x = _logits(row, bias, column, vocabulary, width, CAP)
        probabilities = tl.exp(x - log_total)
        gradient = tl.where(column == target, probabilities - 1, probabilities) * factor
        if CAP is not None:
            gradient *= tl.maximum(1 - x * x / (CAP * CAP), 0.0)
        tl.store(row + column, gradient, column < width)


def cross_entropy_(
    logits: Tensor, bias: Tensor | None, targets: Tensor, factors: Tensor, vocabulary: int, cap: float | None
) -> Tensor:
    assert logits.is_contiguous()
    losses, (tokens, width) = logits.new_empty(len(logits), dtype=torch.float32), logits.shape
    columns = min(8192, max(512, triton.next_power_of_2(width)))
    tensors = logits, bias, targets.contiguous(), factors.contiguous(), losses
    _cross_entropy[(tokens,)](*tensors, vocabulary, width, cap, columns, num_warps=columns // 512)
    return losses
