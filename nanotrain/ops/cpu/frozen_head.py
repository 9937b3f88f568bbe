"""Log-probabilities under a head that is not trained, a tile of the vocabulary at a time.

Each logit is taken against its token's target, so one pass over the head gives the loss and the hidden states'
gradient, and its rows are packed once for all tokens. The target is left out of the sums, so a small loss is exact.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nanotrain.ops import reference
from nanotrain.ops.arguments import TrainedRows, head_tile
from nanotrain.ops.cpu import kernels, library, products
from nanotrain.ops.cpu.kernels import FP32, Gradients, call, check, code

_LARGEST_ODDS = 2.0**99  # kernels/ops/cross_entropy.h stops at twice this


class Unlikely(Exception):
    """The odds against a target are past the range of the sums."""


class _Operand:
    """The head's rows as they are multiplied: with the trained ones in place and, if that rounds them or their logits,
    without the mean of some rows."""

    def __init__(self, weight: Tensor, trained: TrainedRows | None, dtype: torch.dtype, cap: float | None) -> None:
        self.weight, self.trained, self.dtype, self.mean = weight, trained, dtype, None
        if dtype != FP32 and not cap and not (weight.dtype == dtype and library.selected().own_matmul):
            self.mean = reference.mean_row(weight)

    def _rounded(self, rows: Tensor) -> Tensor:
        return (rows if self.mean is None else rows - self.mean).to(self.dtype)

    def at(self, ids: Tensor) -> Tensor:
        rows = self._rounded(self.weight[ids])
        if self.trained:
            places, which = (ids[:, None] == self.trained.ids).nonzero().unbind(1)
            rows[places] = self._rounded(self.trained.values[which])
        return rows.float()

    def tile(self, first: int, count: int) -> tuple[Tensor, Tensor | None]:
        """Also which of the trained rows are in it, if any."""
        rows, inside = self.weight[first : first + count], None
        if self.mean is not None:
            shifted = kernels.empty(*rows.shape, dtype=self.dtype)
            call("shift_rows", code(rows.dtype, is_weight=True), rows, self.mean, shifted, *rows.shape)
            rows = shifted
        if self.trained and (is_inside := (first <= self.trained.ids) & (self.trained.ids < first + count)).any():
            inside = is_inside.nonzero()[:, 0]
            values = self._rounded(self.trained.values[inside])
            rows = rows.to(self.dtype).index_copy(0, self.trained.ids[inside] - first, values)
        return rows, inside


class _LogProbs(Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, _: Tensor | None, options: Any) -> Tensor:
        """The second input is trained.values again, where autograd can see it."""
        operand, bias, targets, cap, train = options
        (tokens, width), dtype, vocabulary = hidden.shape, hidden.dtype, len(operand.weight)
        want_hidden, want_rows = (train and want for want in ctx.needs_input_grad[:2])
        target_rows = operand.at(targets)
        own = reference.soft_cap((hidden * target_rows).sum(1) + (0 if bias is None else bias[targets]), cap)
        odds = torch.zeros(tokens, dtype=torch.float64)  # against the target
        pulls = torch.zeros(tokens, width) if want_hidden else None  # the other rows, weighted by their odds
        row_odds = torch.zeros(tokens, len(operand.trained.ids)) if want_rows else None
        count = head_tile(tokens, vocabulary, torch.get_num_threads())[1]
        buffer = kernels.empty(tokens * count)
        for first in range(0, vocabulary, count):
            rows, inside = operand.tile(first, count)
            logits = buffer[: tokens * len(rows)].view(tokens, len(rows))
            products.matmul(dtype, hidden, rows.T, logits, None if bias is None else bias[first : first + count])
            call("odds_against_targets", code(dtype), logits, targets, own, odds, *logits.shape, first, cap or 0.0)
            weights = logits.view(dtype)[:, : len(rows)]  # they take the logits' memory
            if pulls is not None:
                products.matmul(dtype, weights, rows, pulls, accumulate=True)
            if row_odds is not None and inside is not None:
                row_odds[:, inside] = weights[:, operand.trained.ids[inside] - first].float()
        if (odds > _LARGEST_ODDS).any():
            raise Unlikely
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
        return d_hidden, None if by_logit is None else (by_logit * d_out[:, None]).T @ hidden.float(), None


def log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, trained: TrainedRows | None, targets: Tensor, cap: float | None
) -> Tensor:
    check(weight.dtype, (len(weight), hidden.shape[1]), weight)
    check(torch.int64, (len(hidden),), targets)
    operand, values = _Operand(weight, trained, hidden.dtype, cap), trained.values if trained else None
    size, _ = head_tile(len(hidden), len(weight), torch.get_num_threads())
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    parts = [_LogProbs.apply(x, values, (operand, bias, own, cap, torch.is_grad_enabled())) for x, own in chunks]
    return torch.cat(parts)
