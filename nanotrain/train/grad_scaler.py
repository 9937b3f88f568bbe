"""Decides whether a step counts, and keeps fp16's loss scale. It works on the device, so the host need not wait."""

import torch
from torch import Tensor

from nanotrain.train.state import State

_UPDATES_BEFORE_A_LARGER_SCALE = 2000


class GradScaler:
    """Holds four of a State's numbers, until `store`."""

    def __init__(self, state: State, device: torch.device, scales_loss: bool) -> None:
        self.scales_loss = scales_loss
        self.updates = torch.full((), state.updates, device=device)
        self.skipped_in_a_row = torch.full((), state.skipped_in_a_row, device=device)
        self.updates_at_this_scale = torch.full((), state.updates_at_this_scale, device=device)
        self.loss_scale = torch.full((), state.loss_scale, device=device)

    def update(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Whether the update may be applied."""
        finite = (loss + grad_norm).isfinite()
        failed = ~finite
        self.updates = self.updates + finite
        if self.scales_loss:
            overflowed = failed & loss.isfinite() & (self.loss_scale > 1)  # the scale's fault, not the run's
            streak = self.updates_at_this_scale + finite
            grows = streak >= _UPDATES_BEFORE_A_LARGER_SCALE
            self.loss_scale = self.loss_scale * torch.where(overflowed, 0.5, 1 + grows)
            self.updates_at_this_scale = streak * ~(overflowed | grows)
            failed = failed & ~overflowed
        self.skipped_in_a_row = (self.skipped_in_a_row + failed) * ~finite
        return finite

    def store(self, state: State) -> None:
        counts = torch.stack([self.updates, self.skipped_in_a_row, self.updates_at_this_scale])
        state.updates, state.skipped_in_a_row, state.updates_at_this_scale = counts.tolist()
        state.loss_scale = self.loss_scale.item()
