"""Decides whether a step counts, and keeps fp16's loss scale. It works on the device, so the host need not wait."""

import torch
from torch import Tensor

from nanotrain.train.state import State

_UPDATES_BEFORE_A_LARGER_SCALE = 2000


def _numbers(state: State) -> tuple[float, ...]:
    return state.updates, state.skipped_in_a_row, state.updates_at_this_scale, state.loss_scale


class GradScaler:
    """Holds four of a State's numbers, between `load` and `store`. They stay in place, for CUDA graphs."""

    def __init__(self, device: torch.device, scales_loss: bool) -> None:
        self.scales_loss = scales_loss
        self._counts, self.loss_scale = torch.zeros(3, dtype=torch.int64, device=device), torch.ones((), device=device)
        self.updates, self.skipped_in_a_row, self.updates_at_this_scale = self._counts
        self._known: tuple[float, ...] = ()  # what the state had when they last agreed

    def load(self, state: State) -> None:
        """Only if something else has changed the state: it lags behind steps that were not read."""
        if _numbers(state) != self._known:
            self._known = _numbers(state)
            for tensor, number in zip([*self._counts, self.loss_scale], self._known, strict=True):
                tensor.fill_(number)

    def update(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Whether the update may be applied."""
        finite = (loss + grad_norm).isfinite()
        failed = ~finite
        self.updates += finite
        if self.scales_loss:
            overflowed = failed & loss.isfinite() & (self.loss_scale > 1)  # the scale's fault, not the run's
            streak = self.updates_at_this_scale + finite
            grows = streak >= _UPDATES_BEFORE_A_LARGER_SCALE
            self.loss_scale *= torch.where(overflowed, 0.5, 1 + grows)
            self.updates_at_this_scale.copy_(streak * ~(overflowed | grows))
            failed = failed & ~overflowed
        self.skipped_in_a_row.add_(failed).mul_(~finite)
        return finite

    def store(self, state: State) -> None:
        state.updates, state.skipped_in_a_row, state.updates_at_this_scale = self._counts.tolist()
        if self.scales_loss:
            state.loss_scale = self.loss_scale.item()
        self._known = _numbers(state)
