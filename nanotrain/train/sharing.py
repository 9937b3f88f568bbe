"""How much of a run's rows will be computed, judged by its first steps."""

from nanotrain.data import Group, Loader, packing
from nanotrain.train.objectives import Objective

_SAMPLE_EXAMPLES = 256


def first_steps(loader: Loader, objective: Objective, per_step: int, examples: int | None) -> list[list[Group]]:
    """`per_step` and `examples`, the run's length where it is known, count for one process."""
    per_step = min(per_step, 4 * _SAMPLE_EXAMPLES)
    examples = examples or _SAMPLE_EXAMPLES + per_step
    return [
        [objective.group(loader.at(index)) for index in range(first, min(first + per_step, examples))]
        for first in range(0, min(_SAMPLE_EXAMPLES, examples), per_step)
    ]


def computed_share(steps: list[list[Group]], pass_tokens: int = 1 << 60) -> float:
    """From 0 to 1."""
    passes = (part for groups in steps for part in packing.passes(groups, pass_tokens, True))
    computed = sum(packing.computed_tokens(part, True) for part in passes)
    return computed / sum(group.length for groups in steps for group in groups)
