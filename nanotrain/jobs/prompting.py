"""How rows become prompts: as the flags say, or else as the model was trained."""

import datetime
from collections.abc import Sequence
from pathlib import Path

from nanotrain.common import UserError, console, did_you_mean
from nanotrain.config.settings import Evaluate, Finetune, Generate, flag
from nanotrain.data.fields import Columns
from nanotrain.data.prompt_format import PromptFormat
from nanotrain.data.readers import decoding
from nanotrain.data.responses import MOST_LABELS
from nanotrain.data.row_table import Rows
from nanotrain.data.rows import RowEncoder
from nanotrain.data.sources import Source
from nanotrain.formats.pretrained import Notes, Pretrained

_MOST_CHOICES = 100_000


def columns_of(settings: Evaluate | Finetune | Generate, notes: Notes | None = None) -> Columns:
    notes = notes or Notes()
    form = PromptFormat(settings.prompt_format) if settings.prompt_format else None
    if settings.prompt_format is None and notes.prompt_format:
        form = PromptFormat(notes.prompt_format, is_inherited=True)
    text, response = (
        (None, None) if isinstance(settings, Generate) else (settings.text_column, settings.response_column)
    )
    beside = None if isinstance(settings, Finetune) else notes.further_columns
    return Columns(
        text, settings.prompt_column, response, prompt_format=form, trained=notes.columns, trained_beside=beside
    )


def system_of(settings: Evaluate | Finetune | Generate, start: Pretrained) -> str | None:
    if (start.notes.template if settings.template == "auto" else settings.template) == "none":
        if settings.system:
            raise UserError("--system needs a template, and with none a model just continues text. Name a --template.")
        return None
    return start.notes.system if settings.system is None else settings.system or None


def row_encoder(
    settings: Evaluate | Finetune, start: Pretrained, limit: int, today: datetime.date | None, asks: bool = True
) -> RowEncoder:
    return RowEncoder(
        tokenizer=start.tokenizer,
        make_template=lambda: start.template(settings.template, today, settings.parse_special_tokens),
        columns=columns_of(settings, start.notes),
        limit=limit,
        parse_special=settings.parse_special_tokens,
        system=system_of(settings, start),
        whole_text=isinstance(settings, Evaluate),
        asks=asks,
        spare_limit=start.spec.max_length if isinstance(settings, Evaluate) else None,
    )


def check_has_prompts(settings: Evaluate | Finetune, tables: Sequence[Rows]) -> None:
    given = [flag(name) for name in ("system", "prompt_format") if getattr(settings, name)]
    if given and not any(table.templated for table in tables):
        raise UserError(f"{given[0]} is for rows with a prompt and a response, and these are plain text. Leave it out.")


def notes_of(encoder: RowEncoder, tables: Sequence[Rows], labels: tuple[str, ...]) -> Notes:
    """What a run remembers of these rows."""
    columns: dict[str, str] = {}
    for table in reversed(tables):  # those of the first source count most
        columns |= encoder.columns.of(table.source.options).named
    columns = {**encoder.columns.trained, **columns}
    if not any(table.templated for table in tables):
        return Notes(columns=columns)
    form = encoder.columns.prompt_format
    further = tuple(sorted({name for table in tables for name in table.used}))
    return Notes(
        system=encoder.system,
        prompt_format=form.text if form else None,
        columns=columns,
        further_columns=further,
        labels=labels,
    )


def files_read(sources: Sequence[Source], choices: str | None) -> list[Path]:
    return [
        *(path for source in sources for path in source.files),
        *([Path(choices)] if choices and choices != "auto" else []),
    ]


def choices_of(given: str | None, start: Pretrained) -> tuple[str, ...]:
    """For --choices."""
    if given is None:
        return ()
    if given == "auto":
        if not start.notes.labels:
            raise UserError(
                f"{start.name} remembers no labels: a run keeps up to {MOST_LABELS:,} short responses, if they stand "
                "in two rows each on average. Give --choices a file with one on each line."
            )
        return start.notes.labels
    if not Path(given).is_file():
        raise UserError(f"there is no file {given}. --choices takes a file with one answer on each line, or auto.")
    with decoding.unpacked(Path(given)) as (_, file), decoding.decoded(file, given, None) as text:
        choices = tuple(dict.fromkeys(filter(None, (line.strip("\ufeff").strip() for line in text))))
    if not 2 <= len(choices) <= _MOST_CHOICES:
        raise UserError(f"{given} has {len(choices):,} choice(s). Write from 2 to {_MOST_CHOICES:,}, one on each line.")
    if start.notes.labels and (unknown := [choice for choice in choices if choice not in start.notes.labels]):
        problem = f"{len(unknown):,} choice(s) are no label that the model was trained on, such as {unknown[0]!r:.60}"
        console.note(f"{problem}. {did_you_mean(unknown[0], start.notes.labels)}".rstrip(". "))
    return choices
