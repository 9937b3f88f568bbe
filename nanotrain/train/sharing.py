"""Whether rows can share their starts, and how much of them is then computed, judged by a run's first steps."""

from nanotrain.data import Group, Loader, packing
from nanotrain.model import Decoder
from nanotrain.train.engine import Machine
from nanotrain.train.objectives import Objective

_SAMPLE_EXAMPLES = 256


def obstacle(model: Decoder, machine: Machine, max_length: int) -> str | None:
    """Why each row must be computed whole."""
    for mixer in (block.mixer for block in model.blocks):
        if mixer.restart_length and mixer.restart_length < max_length:
            return f"this model gives all tokens other positions in rows longer than {mixer.restart_length:,}"
        if not mixer.branches_on_gpu and (machine.device.type != "cpu" or machine.compiles):
            return "on a GPU, this model's recurrent layers take whole rows only"
    return None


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
