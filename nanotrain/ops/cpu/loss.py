"""Head and cross-entropy as one op.

A head that is trained goes a chunk of tokens at a time. A frozen one goes a tile of the vocabulary at a time, and takes
each logit against its token's target. So one pass over it gives the loss and the hidden states' gradient, and its rows
are packed once for all tokens. The target is left out of the sums, so a small loss is exact.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nanotrain.ops import reference
from nanotrain.ops.arguments import Head, head_chunk_rows, head_tile
from nanotrain.ops.cpu import library, products
from nanotrain.ops.cpu.library import FP32, Gradients, call, check, code

_LARGEST_ODDS = 2.0**99  # kernels/ops/cross_entropy.h stops at twice this


class _Unlikely(Exception):
    """The odds against a target are past the range of the sums."""


class _Operand:
    """The head's rows as they are multiplied: with the trained ones in place and, if that rounds them or their logits,
    without the mean of some rows."""

    def __init__(self, head: Head, dtype: torch.dtype, is_exact: bool = False) -> None:
        self.weight, bias, self.trained, self.cap, self.int8 = head
        self.dtype, self.bias = dtype, None if bias is None else bias.float()
        self.mean = None if dtype == FP32 or self.cap or is_exact or self.int8 else reference.mean_row(self.weight)

    def _rounded(self, rows: Tensor) -> Tensor:
        return (rows if self.mean is None else rows - self.mean).to(self.dtype)

    def at(self, ids: Tensor) -> Tensor:
        rows = self._rounded(self.weight[ids])
        if self.trained:
            places, which = (ids[:, None] == self.trained.ids).nonzero().unbind(1)
            rows[places] = self._rounded(self.trained.values[which])
        return rows.float()

    def trained_in(self, first: int, count: int) -> Tensor | None:
        """Which of the trained rows are in a tile, if any."""
        if self.trained and (is_inside := (first <= self.trained.ids) & (self.trained.ids < first + count)).any():
            return is_inside.nonzero()[:, 0]
        return None

    def tile(self, first: int, count: int) -> Tensor:
        rows = self.weight[first : first + count]
        if self.mean is not None:
            shifted = library.empty(*rows.shape, dtype=self.dtype)
            call("shift_rows", code(rows.dtype, is_weight=True), rows, self.mean, shifted, *rows.shape)
            rows = shifted
        if self.trained and (inside := self.trained_in(first, count)) is not None:
            values = self._rounded(self.trained.values[inside])
            rows = rows.to(self.dtype, copy=self.mean is None).index_copy_(0, self.trained.ids[inside] - first, values)
        return rows


class _FrozenLogProbs(Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _: Tensor | None, operand: Any, targets: Tensor, train: bool) -> Tensor:
        """The second input is trained.values again, where autograd can see it."""
        bias, cap = operand.bias, operand.cap
        (tokens, width), dtype, vocabulary = hidden.shape, hidden.dtype, len(operand.weight)
        want_hidden, want_rows = (train and want for want in ctx.needs_input_grad[:2])
        target_rows = operand.at(targets)
        own = reference.soft_cap((hidden * target_rows).sum(1) + (0 if bias is None else bias[targets]), cap)
        odds = torch.zeros(tokens, dtype=torch.float64)  # against the target
        pulls = torch.zeros(tokens, width) if want_hidden else None  # the other rows, weighted by their odds
        row_odds = torch.zeros(tokens, len(operand.trained.ids)) if want_rows else None
        count = head_tile(tokens, vocabulary, torch.get_num_threads())[1]
        buffer = library.empty(tokens * count)
        for first in range(0, vocabulary, count):
            inside, size = operand.trained_in(first, count), min(count, vocabulary - first)
            rows = None if operand.int8 and inside is None else operand.tile(first, count)
            logits, own_bias = buffer[: tokens * size].view(tokens, size), None if bias is None else bias[first:][:size]
            if rows is None:
                products.int8_matmul(hidden, operand.int8, True, logits, own_bias, first=first)
            else:
                products.matmul(dtype, hidden, rows.T, logits, own_bias)
            call("odds_against_targets", code(dtype), logits, targets, own, odds, *logits.shape, first, cap or 0.0)
            weights = logits.view(dtype)[:, :size]  # they take the logits' memory
            if pulls is not None and rows is None:
                products.int8_matmul(weights, operand.int8, False, pulls, first=first, accumulate=True)
            elif pulls is not None and rows is not None:
                products.matmul(dtype, weights, rows, pulls, accumulate=True)
            if row_odds is not None and inside is not None:
                row_odds[:, inside] = weights[:, operand.trained.ids[inside] - first].float()
        if (odds > _LARGEST_ODDS).any():
            raise _Unlikely
        total = (1 + odds).float()[:, None]
        push = (odds * (1 - (own / cap).square() if cap else 1)).float()[:, None]  # of the target's own row
        if pulls is not None:
            pulls.addcmul_(target_rows, push, value=-1).div_(-total)
        if row_odds is not None:
            row_odds = ((targets[:, None] == operand.trained.ids) * push - row_odds) / total
        ctx.save_for_backward(pulls, row_odds, hidden if want_rows else None)
        ctx.dtype = dtype
        return -odds.log1p().float()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Gradients:
        by_hidden, by_logit, hidden = ctx.saved_tensors
        d_hidden = None if by_hidden is None else (by_hidden * d_out[:, None]).to(ctx.dtype)
        return d_hidden, None if by_logit is None else (by_logit * d_out[:, None]).T @ hidden.float(), None, None, None


class _HeadLoss(Function):
    """Finds the gradients in the forward pass, while each chunk of logits exists; backward only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, _: Any, *options: Any) -> Any:
        """The fourth input is trained.values again, where autograd can see it."""
        operand, targets, counts, train = options
        trained, cap = operand.trained, operand.cap
        want_hidden, want_weight, want_bias, want_rows = (train and want for want in ctx.needs_input_grad[:4])
        dtype, (tokens, width), vocabulary = hidden.dtype, hidden.shape, len(weight)
        check(FP32, (tokens,), counts)
        matrix = operand.tile(0, vocabulary)
        matrix = matrix if dtype == FP32 else matrix.to(dtype)  # once for all chunks
        d_hidden = library.empty(tokens, width, dtype=dtype) if want_hidden else None
        d_weight = library.empty(vocabulary, width) if want_weight else None
        d_bias = torch.zeros(vocabulary) if want_bias else None
        d_rows = torch.zeros_like(trained.values) if trained and want_rows else None
        rows = head_chunk_rows(tokens, vocabulary)
        buffer, losses = library.empty(rows, vocabulary), library.empty(tokens)
        for first in range(0, max(tokens, 1), rows):
            chunk = slice(first, first + rows)
            x = hidden[chunk]
            logits = products.matmul(dtype, x, matrix.T, buffer[: len(x)], bias)
            tensors = logits, targets[chunk], counts[chunk], losses[chunk]
            call("cross_entropy", code(dtype), *tensors, len(x), vocabulary, cap or 0.0, train)
            d_logits = logits.view(dtype)[:, :vocabulary]  # the gradient takes the logits' memory
            if d_hidden is not None:
                products.matmul(dtype, d_logits, matrix, d_hidden[chunk])
            if d_weight is not None:
                products.matmul(dtype, d_logits.T, x, d_weight, accumulate=first > 0)
            if d_bias is not None:
                d_bias += d_logits.sum(dim=0, dtype=FP32)
            if trained and d_rows is not None:
                products.matmul(dtype, d_logits[:, trained.ids].T, x, d_rows, accumulate=True)
        if trained and d_weight is not None:
            d_weight[trained.ids] = 0
        ctx.save_for_backward(d_hidden, d_weight, d_bias, d_rows)
        ctx.mark_non_differentiable(log_probs := -losses)
        return (losses * counts).sum(dtype=torch.float64).float(), log_probs

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: Tensor) -> Gradients:
        scale = d_loss.item()
        gradients = [d if d is None or scale == 1 else d.mul_(scale) for d in ctx.saved_tensors]
        return *gradients, None, None, None, None


def _if_frozen(hidden: Tensor, head: Head, targets: Tensor) -> Tensor | None:
    """The log-probabilities, where they can go by tiles."""
    weight, bias, trained, *_ = head
    check(weight.dtype, (len(weight), hidden.shape[1]), weight)
    check(torch.int64, (len(hidden),), targets)
    if len(targets) and not 0 <= targets.min() <= targets.max() < len(weight):
        raise IndexError(f"a target is outside the vocabulary of {len(weight)}")
    train = torch.is_grad_enabled()
    if train and (weight.requires_grad or (bias is not None and bias.requires_grad)):
        return None
    head = head if products.is_in_integers(hidden.dtype, len(hidden)) else head._replace(int8=None)
    operand = _Operand(head, hidden.dtype, is_exact=weight.dtype == hidden.dtype and library.selected().own_matmul)
    size, _ = head_tile(len(hidden), len(weight), torch.get_num_threads())
    chunks, values = zip(hidden.split(size), targets.split(size), strict=True), trained.values if trained else None
    try:
        return torch.cat([_FrozenLogProbs.apply(x, values, operand, own, train) for x, own in chunks])
    except _Unlikely:
        return None


def head_log_probs(hidden: Tensor, head: Head, targets: Tensor) -> Tensor:
    log_probs = _if_frozen(hidden, head, targets)
    return reference.head_log_probs(hidden, head, targets) if log_probs is None else log_probs


def head_loss(hidden: Tensor, head: Head, targets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    if (log_probs := _if_frozen(hidden, head, targets)) is not None:
        return -(log_probs * counts).sum(dtype=torch.float64).float(), log_probs.detach()
    operand, values = _Operand(head._replace(int8=None), hidden.dtype), head.trained.values if head.trained else None
    return _HeadLoss.apply(hidden, head.weight, operand.bias, values, operand, targets, counts, torch.is_grad_enabled())
