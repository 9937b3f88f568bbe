"""The objectives, and the choice among them. objective.py says what each one owns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nanotrain.common import UserError
from nanotrain.config.settings import Finetune, flag
from nanotrain.data import Source
from nanotrain.data.chat.fields import Columns
from nanotrain.train.objectives import classify, custom, dpo, grpo, kto, sft
from nanotrain.train.objectives.objective import Functions, Objective

# --objective auto takes the first that is asked for, or else SFT.
OBJECTIVES = {kind.name: kind for kind in (custom.CustomLoss, grpo.GRPO, dpo.DPO, kto.KTO, classify.Classify, sft.SFT)}


def choose(
    settings: Finetune, sources: Sequence[Source], columns: Columns, functions: Functions, seq_len: int
) -> Objective:
    """Its `settings` name it, and have its own flags filled in."""
    asked_for = (kind for kind in OBJECTIVES.values() if kind.is_asked_for(settings, sources, columns))
    kind = OBJECTIVES.get(settings.objective) or next(asked_for, sft.SFT)
    for other in OBJECTIVES.values():
        if given := [name for name in other.flags if name not in kind.flags and vars(settings)[name] not in (None, ())]:
            problem = f"{flag(given[0])} is for --objective {other.name}, and this run is {kind.name}"
            raise UserError(f"{problem}. Leave it out, or change the objective.")
    if kind.rows_per_group == 1 and (named := [s.name for s in sources if s.options.keys() & {"chosen", "rejected"}]):
        raise UserError(f"the #chosen and #rejected of {named[0]} are for pairs, and this run is {kind.name}.")
    kind.check(settings)
    own: dict[str, Any] = {name: vars(settings)[name] or value for name, value in kind.flag_defaults(seq_len).items()}
    own["objective"] = kind.name
    return kind(replace(settings, **own), functions)
