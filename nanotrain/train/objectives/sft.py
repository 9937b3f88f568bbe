"""Next-token prediction, for pretraining and supervised fine-tuning."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nanotrain.data import Example, Group
from nanotrain.model.layers import TokenTable
from nanotrain.ops import Batch
from nanotrain.ops.arguments import head_chunk_rows
from nanotrain.train.objectives import Objective


class SFT(Objective):
    """The mean cross-entropy over a step's scored tokens."""

    def __init__(self, measures_accuracy: bool = False) -> None:
        self.measures_accuracy = measures_accuracy  # on held-out rows

    def group(self, example: Example) -> Group:
        return Group([example], weight=example.targets)

    def metrics(self, head: TokenTable, hidden: Tensor, batch: Batch, groups: Sequence[Group]) -> dict[str, Tensor]:
        found = {"loss": head.loss(hidden, batch.targets.tokens, batch.targets.counts)}
        if self.measures_accuracy and not torch.is_grad_enabled():
            found["accuracy"] = _rows_right(head, hidden, batch, len(groups))
        return found


def _rows_right(head: TokenTable, hidden: Tensor, batch: Batch, rows: int) -> Tensor:
    """Greedy decoding writes a response exactly if each of its tokens is the likeliest after those before it."""
    chunks = hidden.split(head_chunk_rows(len(hidden), len(head.weight), hidden.is_cpu))
    likeliest = torch.cat([head.logits(chunk.float()).argmax(1) for chunk in chunks])
    return (batch.targets.sum_by_row((likeliest != batch.targets.tokens).float(), rows) == 0).sum().float()
