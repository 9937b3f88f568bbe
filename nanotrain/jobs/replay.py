"""A few new rows would make a model forget its old ones, so a run that goes on from another mixes those in."""

import dataclasses
import random

from nanotrain.common import UserError, console
from nanotrain.config import run_record
from nanotrain.config.settings import flag
from nanotrain.data import Example, Tokenizer
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.run import audit, stored_rows
from nanotrain.run.stored_rows import Rows
from nanotrain.train.objectives import Objective

_PROMPTING = ("template", "system", "prompt_format")


def _prompt(row: Example, tokenizer: Tokenizer) -> str:
    """But for case and spacing."""
    return "".join(tokenizer.decode(row.tokens[: row.scored.argmax()].tolist()).lower().split())


def _old_rows(objective: Objective, start: Pretrained) -> Rows | None:
    run = run_record.holding(start.folder)
    record = run_record.read(run) if run else None
    is_alike = record and record.identity.get("objective") == objective.name
    return stored_rows.read_rows(run, record, start.tokenizer) if run and record and is_alike else None


def _obstacle(rows: Rows, old: Rows | None, start: Pretrained) -> str | None:
    if not old:
        return f"{start.name} lies in no run of this objective that has kept its rows"
    if not (rows.survey.template and old.survey.template) or any(dataset.weight for dataset in rows.training):
        return "that is for prompts and responses, in sources without weights"
    differing = (name for name in _PROMPTING if getattr(old.survey.info, name) != getattr(rows.survey.info, name))
    return next((f"{start.name} was trained with another {flag(name)}" for name in differing), None)


def with_old_rows(rows: Rows, objective: Objective, start: Pretrained, tokenizer: Tokenizer) -> Rows:
    """Those whose prompt is among the new ones have been corrected. Many new rows are taken for the whole of the data,
    from which the user may have removed some on purpose."""
    settings, survey, count = objective.settings, rows.survey, sum(map(len, rows.training))
    old = _old_rows(objective, start) if settings.old_rows != 0 and objective.old_rows_for_each else None
    if not settings.old_rows and not (old and 2 * count < sum(map(len, old.training))):
        return rows
    if (obstacle := _obstacle(rows, old, start)) and settings.old_rows:
        raise UserError(f"--old-rows cannot mix any in: {obstacle}. Change that, or leave the flag out.")
    if obstacle or not old:
        console.note(f"no old rows are mixed in, so the model may forget them: {obstacle}")
        return rows
    known = {_prompt(d.at(i).rows[0], tokenizer) for d in rows.training + rows.held_out for i in range(len(d))}
    kept = [row for d in old.training for i in range(len(d)) if _prompt(row := d.at(i).rows[0], tokenizer) not in known]
    kept = [row for row in kept if len(row.tokens) <= (settings.seq_len or len(row.tokens))]
    wanted = int(min(len(kept), settings.old_rows or objective.old_rows_for_each * count))
    if not wanted:
        return rows
    mixed = Dataset(f"the rows of {start.name}")
    for row in random.Random(settings.seed).sample(kept, wanted):
        mixed.add([(row.tokens.tolist(), row.scored.tolist())], b"")
    del mixed.keys[:]
    labels = {*old.survey.info.labels, *(label for d in rows.training for label in d.responses.distinct)}
    info = dataclasses.replace(
        survey.info,
        seq_len=max(survey.info.seq_len or 0, int(mixed.row_lengths.max())),
        labels=tuple(sorted(labels)) if old.survey.info.labels and rows.training[0].responses.distinct else (),
    )
    said = audit.describe_prompts(info)
    said |= {"Old rows": f"{wanted:,} of {start.name} are mixed in; --old-rows 0 leaves them out"}
    survey = dataclasses.replace(
        survey, info=info, is_exact=survey.is_exact or bool(info.labels), description=survey.description | said
    )
    return Rows([*rows.training, mixed], rows.held_out, survey)
