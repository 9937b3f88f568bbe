"""How much of a run's rows will be computed, judged by its first steps."""

import math

from nanotrain.data import Loader, packing
from nanotrain.train.objectives import Objective

_SAMPLE_EXAMPLES = 256


def computed_share(loader: Loader, objective: Objective, per_step: int, pass_tokens: int = 1 << 60) -> float:
    """From 0 to 1. `per_step` counts the examples of one process."""
    per_step = min(per_step, 4 * _SAMPLE_EXAMPLES)
    tokens = computed = 0
    for step in range(math.ceil(_SAMPLE_EXAMPLES / per_step)):
        groups = [objective.group(loader.at(step * per_step + index)) for index in range(per_step)]
        tokens += sum(group.length for group in groups)
        computed += sum(packing.computed_tokens(part, True) for part in packing.passes(groups, pass_tokens, True))
    return computed / tokens
