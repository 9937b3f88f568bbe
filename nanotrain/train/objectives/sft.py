"""Next-token prediction, for pretraining and supervised fine-tuning."""

from collections.abc import Sequence

from torch import Tensor

from nanotrain.data import Example, Group
from nanotrain.model.layers import TokenTable
from nanotrain.ops import Batch


class SFT:
    """The mean cross-entropy over a step's scored tokens."""

    rows_per_group = 1

    def group(self, example: Example) -> Group:
        return Group([example], weight=example.targets)

    def metrics(self, head: TokenTable, hidden: Tensor, batch: Batch, groups: Sequence[Group]) -> dict[str, Tensor]:
        return {"loss": head.loss(hidden, batch.targets.tokens, batch.targets.counts)}
