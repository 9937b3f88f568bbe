"""Reads a fine-tune's sources for its objective, refuses what cannot be meant, and notes what a run must remember."""

import dataclasses
import datetime
import re
from collections.abc import Sequence
from typing import Any

from nanotrain.common import UserError, console
from nanotrain.config.settings import Finetune
from nanotrain.data import Source, Tally, Template
from nanotrain.data.chat import cutting, doubts
from nanotrain.data.chat.cutting import LOST_EXCHANGES, LOST_PROMPT, LOST_TAIL
from nanotrain.data.chat.fields import Columns
from nanotrain.data.datasets.dataset import Dataset, cuts_of
from nanotrain.data.datasets.encoder import EMPTY_PROMPT, RowEncoder
from nanotrain.data.datasets.responses import Responses
from nanotrain.data.read.row import NUMBERED
from nanotrain.data.tokenizer.documents import QUOTED_SPECIAL
from nanotrain.formats.hf.pretrained import Pretrained, TrainingInfo
from nanotrain.jobs import prompting
from nanotrain.run import audit
from nanotrain.run.stored_rows import Rows, Survey
from nanotrain.train.objectives import Objective

_FEW_ROWS = 10
_NO_INPUT = re.compile(r"(.*_)?(id|idx|index|score|rating|split)|unnamed:_\d+")


def _check_is_meant(settings: Finetune, start: Pretrained, rows: int, tally: Tally) -> None:
    """What is an oddity in a few rows is a mistake in most."""
    if 2 * tally[EMPTY_PROMPT] > rows:
        raise UserError(f"{tally[EMPTY_PROMPT]:,} of {rows:,} rows have an empty prompt. Check --prompt-column.")
    if settings.parse_special_tokens is None and tally[QUOTED_SPECIAL] > max(rows / 2, _FEW_ROWS):
        raise UserError(
            f"most rows hold strings that are special tokens of {start.name}. If they are meant as tokens, add "
            "--parse-special-tokens; for the model to spell them out as text, add --no-parse-special-tokens."
        )


def _check_prompts_differ(dataset: Dataset, source: Source, columns: Columns) -> None:
    """Where many rows have one prompt, what they are about is in another column."""
    left_out = sorted(name for name in dataset.unused - columns.ignored if not _NO_INPUT.fullmatch(name))
    rows, names = len(dataset.prompt_keys), next(iter(dataset.forms)).split("/")
    is_judged = "marks" in source.options  # then it may well have many answers to a prompt
    if left_out and len(names) == 2 and not is_judged and len(set(dataset.prompt_keys)) <= max(1, rows // 5) < rows:
        problem = f"most rows of {source.name} have the same prompt, and the model would not see"
        raise doubts.of_left_out(problem, left_out, [names[0], *left_out])


def _info_of(
    objective: Objective, start: Pretrained, encoder: RowEncoder, sources: Sequence[Source], datasets: Sequence[Dataset]
) -> TrainingInfo:
    """How the result is to be prompted. Plain text leaves that as it was."""
    own, old = encoder.columns, start.info
    named = {role: name for role, name in (("system", own.system), ("reasoning", own.reasoning)) if name}
    for source in reversed(sources):  # those of the first count most
        named |= own.of(source.options).named
    # A place in one file says nothing of the next, which may have a header.
    columns = {**own.trained, **{role: name for role, name in named.items() if not name.startswith(NUMBERED)}}
    if not any(dataset.templated for dataset in datasets):
        return dataclasses.replace(old, columns=columns or old.columns)
    labels = Responses.joined(dataset.responses for dataset in datasets).labels
    return TrainingInfo(
        template=encoder.template.kind,
        system=encoder.system,
        prompt_format=own.prompt_format.text if own.prompt_format else None,
        columns=columns,
        further_columns=tuple(sorted({name for dataset in datasets for name in dataset.used})),
        ignored_columns=tuple(sorted(own.ignored)),
        parse_special_tokens=encoder.parse_special,
        longest_response=max(old.longest_response, objective.new_tokens, *(d.longest_response for d in datasets)),
        reasons=encoder.template.has_met_reasoning if objective.teaches_responses else old.reasons,
        labels=labels if objective.teaches_responses else old.labels,
        schema=None if objective.teaches_responses else old.schema,
    )


def _counts(datasets: Sequence[Dataset], tally: Tally) -> dict[str, Any]:
    return {
        "sources": [
            {"name": d.name, "rows": d.read, "fields": dict(d.forms), "tokens": len(d.tokens)} for d in datasets
        ],
        "rows_read": sum(dataset.read for dataset in datasets),
        "rows_dropped": sum(dataset.dropped for dataset in datasets),
        "rows_truncated": {"exchanges": tally[LOST_EXCHANGES], "prompt": tally[LOST_PROMPT], "tail": tally[LOST_TAIL]},
    }


def fit_template(objective: Objective, encoder: RowEncoder, datasets: Sequence[Dataset]) -> bool:
    """Switches its thinking on or off if the responses call for that. They must then be read again."""
    is_used = objective.teaches_responses and any(dataset.templated for dataset in datasets)
    if fitted := is_used and encoder.template.fitted_to_responses():
        console.note(f"the template's thinking is switched {'on' if fitted.thinks else 'off'}, to suit the responses")
        encoder.template = fitted
    return bool(fitted)


def read(
    objective: Objective,
    start: Pretrained,
    encoder: RowEncoder,
    sources: Sequence[Source],
    eval_sources: Sequence[Source],
) -> Rows:
    settings, tally = objective.settings, Tally()
    encoder.columns = dataclasses.replace(encoder.columns, passes_others_on=objective.reads_other_columns)
    training = [objective.read(encoder, source, tally) for source in sources]
    if fit_template(objective, encoder, training):
        tally = Tally()
        training = [objective.read(encoder, source, tally) for source in sources]
    held_out = [objective.read(encoder, source, tally) for source in eval_sources]

    if asks := encoder.columns.asks:
        prompting.check_flags_apply(settings, training)
        for dataset, source in zip(training, sources, strict=True) if objective.teaches_responses else ():
            _check_prompts_differ(dataset, source, encoder.columns)
        _check_is_meant(settings, start, sum(dataset.read for dataset in training + held_out), tally)
    limits = encoder.limit, start.spec.max_length
    cutting.check_few_are_cut(cuts_of(training), *limits, bool(settings.seq_len), settings.allow_cuts or not asks)
    survey = survey_of(objective, start, encoder, sources, training, max(d.longest for d in training + held_out), tally)
    if not survey.template and settings.template != "auto" and encoder.template.kind != "none":
        console.note("the rows are plain text, so the template is not used")
    survey.description.update(audit.describe_files(sources, eval_sources))
    return Rows(training, held_out, survey)


def survey_of(
    objective: Objective,
    start: Pretrained,
    encoder: RowEncoder,
    sources: Sequence[Source],
    training: Sequence[Dataset],
    longest: int,
    tally: Tally,
) -> Survey:
    template = encoder.template if any(dataset.templated for dataset in training) else None
    seq_len = min(encoder.limit, max(start.length(objective.settings.seq_len), cutting.rounded_up(longest)))
    info = dataclasses.replace(_info_of(objective, start, encoder, sources, training), seq_len=seq_len)
    responses = Responses.joined(dataset.responses for dataset in training)
    return Survey(
        info=info,
        template=template.source if template else None,
        saved_templates=template.to_save if template else (None, None),
        stop=start.stop_tokens(template),
        is_exact=responses.are_exact,
        is_short=responses.are_short,
        tally=dict(tally),
        description={
            "Read": console.listing([audit.describe_rows(dataset) for dataset in training]),
            "Loss": f"on responses, in {template.origin}" if template else "on all of the text",
            **(audit.describe_prompts(info) if template else {}),
        },
        counts=_counts(training, tally),
    )


def template_of(survey: Survey, start: Pretrained, today: datetime.date) -> Template | None:
    """The one that the rows went through."""
    info = survey.info
    if not survey.template or not info.template:
        return None
    return Template(
        info.template, survey.template, "the run's template", start.tokenizer, today, info.parse_special_tokens
    )
