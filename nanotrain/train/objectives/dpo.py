"""Direct preference optimisation (Rafailov et al., 2023), with the sigmoid loss.

The reference is a number for each answer, computed before training, so no second model is ever in memory.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.data import Example, Group, Pair, packing
from nanotrain.data.datasets.row_table import short_hash
from nanotrain.model.layers import TokenTable
from nanotrain.ops import Batch
from nanotrain.train.engine import Engine
from nanotrain.train.objectives import Objective

_ROWS_AT_ONCE = 256


def key_of(row: Example) -> int:
    return short_hash(row.tokens.tobytes() + row.scored.tobytes())


class DPO(Objective):
    unit = "pairs"
    rows_per_group = 2
    has_values = True
    uses_dropout = False

    def __init__(self, beta: float) -> None:
        self.beta = beta
        self.at_start = {"loss": math.log(2), "margin": 0.0, "chosen_reward": 0.0, "rejected_reward": 0.0}
        # Each answer's log-probability, by key_of. Until it is known, pairs can be shown and timed, but not learned.
        self.reference: Mapping[int, float] | None = None

    def group(self, example: Pair) -> Group:
        known = self.reference
        return Group(example, weight=1, row_values=[0.0 if known is None else known[key_of(row)] for row in example])

    def metrics(self, head: TokenTable, hidden: Tensor, batch: Batch, groups: Sequence[Group]) -> dict[str, Tensor]:
        assert batch.values is not None
        targets, reference = batch.targets, batch.values.of_rows[:-1]
        log_probs = targets.sum_by_row(head.log_probs(hidden, targets.tokens), len(reference))
        is_pair = targets.sum_by_row(targets.counts, len(reference))[::2] > 0  # and not filler
        chosen, rejected = (self.beta * (log_probs - reference)).view(-1, 2).unbind(1)
        margin = chosen - rejected
        return {
            "loss": -(F.logsigmoid(margin) * is_pair).sum(),
            "pair_accuracy": (margin > 0).sum(dtype=torch.float32),
            "margin": margin.sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }


def distinct_answers(pairs: Iterable[Pair]) -> list[Example]:
    """Those that start alike stand together."""
    rows = {key_of(row): row for pair in pairs for row in pair}
    return [group.rows[0] for group in packing.in_trie_order(Group([row], 0) for row in rows.values())]


def answer_log_probs(engine: Engine, rows: Sequence[Example]) -> Iterator[dict[int, float]]:
    """By key_of, some rows at a time. The ranks divide the work, and each gets all results."""
    processes = engine.machine.processes
    size = _ROWS_AT_ONCE * processes.size
    for first in range(0, len(rows), size):
        some = rows[first : first + size]
        own = [some[index] for index in processes.share(range(len(some)))]
        sums = processes.gather_json([float(values.sum(dtype=float)) for values in engine.log_probs(own)])
        yield dict(zip(map(key_of, some), (value for part in sums for value in part), strict=True))
