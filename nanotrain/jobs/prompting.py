"""How rows become prompts: as the flags say, or else as the model was trained."""

import datetime
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, console, did_you_mean, files
from nanotrain.config.settings import Evaluate, Finetune, Generate, flag
from nanotrain.data.chat.fields import Columns, PromptFormat
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.data.datasets.responses import MOST_LABELS
from nanotrain.data.read import readers
from nanotrain.data.read.row import plain_name
from nanotrain.data.sources import Source
from nanotrain.formats.hf.pretrained import Pretrained, TrainingInfo
from nanotrain.inference.generator import Generator
from nanotrain.inference.guides import LabelGuide
from nanotrain.inference.sampling import Guide

_MOST_CHOICES, _NEW_TOKENS = 100_000, 200

Guides = Callable[[], Guide]  # gives a new one for each completion


def columns_of(settings: Evaluate | Finetune | Generate, info: TrainingInfo | None = None) -> Columns:
    info = info or TrainingInfo()
    form = PromptFormat(settings.prompt_format) if settings.prompt_format else None
    if settings.prompt_format is None and info.prompt_format:
        form = PromptFormat(info.prompt_format, is_inherited=True)
    columns = Columns(
        prompt=settings.prompt_column,
        system=settings.system_column,
        ignored=frozenset(map(plain_name, [*settings.ignore_columns, *info.ignored_columns])),
        prompt_format=form,
        trained=info.columns,
        learns_predictions=isinstance(settings, Finetune),
        trained_beside=None if isinstance(settings, Finetune) else info.further_columns,
    )
    if isinstance(settings, Generate):
        return replace(columns, passes_others_on=True)
    text, response, reasoning = settings.text_column, settings.response_column, settings.reasoning_column
    return replace(columns, text=text, response=response, reasoning=reasoning)


def parses_special(settings: Evaluate | Finetune | Generate, start: Pretrained) -> bool:
    return start.info.parse_special_tokens if settings.parse_special_tokens is None else settings.parse_special_tokens


def max_new_tokens(settings: Evaluate | Generate, start: Pretrained, longest_reference: int = 0) -> int:
    return settings.max_new_tokens or max(_NEW_TOKENS, 2 * start.info.longest_response, 2 * longest_reference)


def system_of(settings: Evaluate | Finetune | Generate, start: Pretrained) -> str | None:
    if (start.info.template if settings.template == "auto" else settings.template) == "none":
        if settings.system:
            raise UserError("--system needs a template, and with none a model just continues text. Name a --template.")
        return None
    return start.info.system if settings.system is None else settings.system or None


def row_encoder(
    settings: Evaluate | Finetune, start: Pretrained, window: int, today: datetime.date | None, asks: bool = True
) -> RowEncoder:
    """Without --seq-len, a row may be as long as the model allows."""
    parse_special = parses_special(settings, start)
    return RowEncoder(
        tokenizer=start.tokenizer,
        make_template=lambda: start.template(settings.template, today, parse_special),
        columns=replace(columns_of(settings, start.info), asks=asks),
        limit=settings.seq_len or start.spec.max_length,
        parse_special=parse_special,
        system=system_of(settings, start),
        whole_text=isinstance(settings, Evaluate),
        window=window,
        spare_limit=start.spec.max_length if isinstance(settings, Evaluate) else None,
    )


def check_flags_apply(settings: Evaluate | Finetune, datasets: Sequence[Dataset]) -> None:
    given = [flag(name) for name in ("system", "prompt_format") if getattr(settings, name)]
    if given and not any(dataset.templated for dataset in datasets):
        raise UserError(f"{given[0]} is for rows with a prompt and a response, and these are plain text. Leave it out.")
    for name in ("system_column", "reasoning_column"):
        if (column := getattr(settings, name)) and not any(plain_name(column) in dataset.used for dataset in datasets):
            raise UserError(f"no row has anything for {flag(name)} in a column {column:.60}. Check the name.")


def files_read(sources: Sequence[Source], choices: str | None) -> list[Path]:
    named = [Path(choices)] if choices and Path(choices).is_file() else []
    return [path for source in sources for path in source.files] + named


def _check_answers_at_once(start: Pretrained, option: str) -> None:
    if start.info.reasons:
        raise UserError(f"{start.name} has learned to reason first, which {option} leaves no room for. Leave it out.")


def schema_guide(generator: Generator, schema: dict[str, Any]) -> Guides:
    _check_answers_at_once(generator.start, "a schema")
    return generator.grammars.guides(schema)


def guide_of(settings: Evaluate | Generate, generator: Generator) -> Guides | None:
    """For --schema or, without --choices, for a model that was trained on labels alone."""
    start = generator.start
    if settings.schema and settings.schema != "auto":
        return schema_guide(generator, files.read_json(Path(settings.schema)))
    if settings.schema:
        if not start.info.schema:
            raise UserError(f"{start.name} remembers no schema: a run on JSON responses does. Give --schema a file.")
        return schema_guide(generator, start.info.schema)
    is_for_labels = not settings.choices and start.info.labels and generator.confidence
    return functools.partial(LabelGuide, generator.labels) if is_for_labels else None


def choices_in(given: str) -> tuple[str, ...]:
    if not Path(given).is_file():
        raise UserError(
            f"there is no file {given}. --choices takes one with an answer on each line or, for a run, auto."
        )
    with readers.unpacked(Path(given)) as (_, file), readers.decoded(file, given, None) as text:
        choices = tuple(dict.fromkeys(filter(None, (line.strip("\ufeff").strip() for line in text))))
    if not 2 <= len(choices) <= _MOST_CHOICES:
        raise UserError(f"{given} has {len(choices):,} choice(s). Write from 2 to {_MOST_CHOICES:,}, one on each line.")
    return choices


def choices_of(given: str | None, start: Pretrained) -> tuple[str, ...]:
    """For --choices."""
    if given is None or given == "none":
        return ()
    _check_answers_at_once(start, "--choices")
    if given == "auto":
        if not start.info.labels:
            raise UserError(
                f"{start.name} remembers no labels: a run keeps up to {MOST_LABELS:,} short responses, if they stand "
                "in two rows each on average. Give --choices a file with one on each line."
            )
        return start.info.labels
    choices = choices_in(given)
    if start.info.labels and (unknown := [choice for choice in choices if choice not in start.info.labels]):
        problem = f"{len(unknown):,} choice(s) are no label that the model was trained on, such as {unknown[0]!r:.60}"
        console.note(f"{problem}. {did_you_mean(unknown[0], start.info.labels)}".rstrip(". "))
    return choices
