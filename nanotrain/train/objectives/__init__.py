"""An objective says what is learned: which rows an example becomes, and the loss on them."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from nanotrain.data import Group
from nanotrain.model.layers import TokenTable
from nanotrain.ops import Batch


class Objective(Protocol):
    rows_per_group: int  # at most
    reads_groups: bool  # whether `metrics` does in training, which a CUDA graph could not repeat

    def group(self, example: Any) -> Group:
        """What the model reads for one of the loader's examples."""

    def metrics(self, head: TokenTable, hidden: Tensor, batch: Batch, groups: Sequence[Group]) -> dict[str, Tensor]:
        """Sums over one pass: "loss", and others to report. Each is divided by the weight of the step's groups,
        but a held-out "accuracy" by their number.

        `hidden` has a row for each of `batch.targets`, whose `sum_by_row` has the groups' rows in their order.
        """
