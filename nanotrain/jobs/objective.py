"""Which objective a fine-tune has, how that reads its rows, and what is said of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nanotrain.common import UserError
from nanotrain.config.settings import Finetune
from nanotrain.data import Source, Tally
from nanotrain.data.chat.fields import Columns, Conversation
from nanotrain.data.datasets import prompt_rows
from nanotrain.data.datasets.pair_rows import PairEncoder
from nanotrain.data.datasets.responses import Responses
from nanotrain.data.datasets.row_table import Rows
from nanotrain.data.datasets.rows import RowEncoder
from nanotrain.inference import generator
from nanotrain.train import rewards
from nanotrain.train.objectives import Objective, dpo, grpo, sft

_SHORT_RESPONSE = 5  # words on average, up to which a response may well be hit exactly


def are_pairs(sources: Sequence[Source], columns: Columns) -> bool:
    found = {source.holds_pairs(columns): source.name for source in sources}
    if len(found) > 1:
        raise UserError(
            f"{found[True]} holds pairs of a chosen and a rejected answer, and {found[False]} does not. Use them one "
            "after the other, or take the chosen answers alone with FILE#response=chosen."
        )
    return True in found


def choose(settings: Finetune, sources: Sequence[Source], columns: Columns) -> str:
    name: str = settings.objective
    if name == "auto":
        name = "grpo" if settings.reward else "dpo" if are_pairs(sources, columns) else "sft"
    settings.check_objective(name)
    if name == "dpo" and any(columns.of(source.options).response for source in sources):
        raise UserError("a pair has two answers, and a response column is one. Name them as FILE#chosen=A,rejected=B.")
    if name != "dpo" and (named := [s.name for s in sources if s.options.keys() & {"chosen", "rejected"}]):
        raise UserError(f"the #chosen and #rejected of {named[0]} are for DPO, and this run is {name.upper()}.")
    return name


def reader(
    flags: Mapping[str, Any], functions: Sequence[rewards.Reward], encoder: RowEncoder
) -> Callable[[Source, Tally], Rows]:
    """`flags` are the objective's."""
    if flags["objective"] == "sft":
        return encoder.encode
    if flags["objective"] == "dpo":
        return PairEncoder.like(encoder).encode

    def ids_of(conversation: Conversation) -> list[int]:
        encoder.check_could_fit(conversation)
        return generator.prompt_ids(encoder.tokenizer, encoder.template, conversation)

    def encode(source: Source, tally: Tally) -> Rows:
        end, lengths = encoder.template.end, (encoder.limit, flags["max_new_tokens"])
        columns = replace(encoder.columns, passes_others_on=not all(reward.is_built_in for reward in functions))
        table = prompt_rows.encode(source, columns, encoder.system, ids_of, end, *lengths, tally)
        for reward in functions:
            rewards.check_answers(reward, table, tally)
            table.unused -= rewards.columns_read(reward, table)
        return table

    return encode


def build(
    flags: Mapping[str, Any],
    functions: Sequence[rewards.Reward],
    tables: Sequence[Rows],
    responses: Responses,
    encoder: RowEncoder,
    stop: Sequence[int],
    seed: int,
) -> Objective:
    if flags["objective"] == "sft":
        return sft.SFT(measures_accuracy=responses.are_exact or 0 < responses.mean_words <= _SHORT_RESPONSE)
    if flags["objective"] == "dpo":
        return dpo.DPO(flags["dpo_beta"])
    prompts = [table for table in tables if isinstance(table, prompt_rows.Prompts)]
    columns = list({name: None for table in prompts for name in table.columns})
    functions = [rewards.for_rows(reward, columns) for reward in functions]
    own = {name: value for name, value in flags.items() if name != "objective"}
    return grpo.GRPO(functions, encoder.tokenizer, stop, seed=seed, **own)


def describe(objective: Objective) -> dict[str, str]:
    if isinstance(objective, dpo.DPO):
        return {"Objective": f"DPO with beta {objective.beta:g}, against the model as it starts"}
    if not isinstance(objective, grpo.GRPO):
        return {}
    completions = f"{objective.groups_per_example} completions of up to {objective.max_new_tokens:,} tokens"
    kl = f", KL weight {objective.kl_weight:g}" if objective.kl_weight else ""
    return {
        "Objective": f"GRPO on {completions} for each prompt, at temperature {objective.temperature:g}{kl}",
        "Reward": " + ".join(reward.name for reward in objective.functions),
    }
