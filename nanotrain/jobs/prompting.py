"""How rows become prompts: as the flags say, or else as the model was trained."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nanotrain.common import UserError, console, did_you_mean
from nanotrain.config.settings import Evaluate, Finetune, Generate, flag
from nanotrain.data.chat import doubts
from nanotrain.data.chat.fields import Columns, PromptFormat
from nanotrain.data.datasets.responses import MOST_LABELS
from nanotrain.data.datasets.row_table import Rows
from nanotrain.data.datasets.rows import EMPTY_PROMPT, RowEncoder
from nanotrain.data.read import readers
from nanotrain.data.read.row import NUMBERED, Tally, plain_name
from nanotrain.data.sources import Source
from nanotrain.data.tokenizer.documents import QUOTED_SPECIAL
from nanotrain.formats.hf.pretrained import Notes, Pretrained

_MOST_CHOICES, _FEW_ROWS, _NEW_TOKENS = 100_000, 10, 200
_NO_INPUT = re.compile(r"(.*_)?(id|idx|index|score|rating|split)|unnamed:_\d+")


def columns_of(settings: Evaluate | Finetune | Generate, notes: Notes | None = None) -> Columns:
    notes = notes or Notes()
    form = PromptFormat(settings.prompt_format) if settings.prompt_format else None
    if settings.prompt_format is None and notes.prompt_format:
        form = PromptFormat(notes.prompt_format, is_inherited=True)
    columns = Columns(
        prompt=settings.prompt_column,
        system=settings.system_column,
        ignored=frozenset(map(plain_name, [*settings.ignore_columns, *notes.ignored_columns])),
        prompt_format=form,
        trained=notes.columns,
        trained_beside=None if isinstance(settings, Finetune) else notes.further_columns,
    )
    if isinstance(settings, Generate):
        return replace(columns, passes_others_on=True)
    text, response, reasoning = settings.text_column, settings.response_column, settings.reasoning_column
    return replace(columns, text=text, response=response, reasoning=reasoning)


def parses_special(settings: Evaluate | Finetune | Generate, start: Pretrained) -> bool:
    return start.notes.parse_special_tokens if settings.parse_special_tokens is None else settings.parse_special_tokens


def max_new_tokens(settings: Evaluate | Generate, start: Pretrained, longest_reference: int = 0) -> int:
    return settings.max_new_tokens or max(_NEW_TOKENS, 2 * start.notes.longest_response, 2 * longest_reference)


def system_of(settings: Evaluate | Finetune | Generate, start: Pretrained) -> str | None:
    if (start.notes.template if settings.template == "auto" else settings.template) == "none":
        if settings.system:
            raise UserError("--system needs a template, and with none a model just continues text. Name a --template.")
        return None
    return start.notes.system if settings.system is None else settings.system or None


def row_encoder(
    settings: Evaluate | Finetune, start: Pretrained, window: int, today: datetime.date | None, asks: bool = True
) -> RowEncoder:
    """Without --seq-len, a row may be as long as the model allows."""
    parse_special = parses_special(settings, start)
    return RowEncoder(
        tokenizer=start.tokenizer,
        make_template=lambda: start.template(settings.template, today, parse_special),
        columns=replace(columns_of(settings, start.notes), asks=asks),
        limit=settings.seq_len or start.spec.max_length,
        parse_special=parse_special,
        system=system_of(settings, start),
        whole_text=isinstance(settings, Evaluate),
        window=window,
        spare_limit=start.spec.max_length if isinstance(settings, Evaluate) else None,
    )


def check_flags_apply(settings: Evaluate | Finetune, tables: Sequence[Rows]) -> None:
    given = [flag(name) for name in ("system", "prompt_format") if getattr(settings, name)]
    if given and not any(table.templated for table in tables):
        raise UserError(f"{given[0]} is for rows with a prompt and a response, and these are plain text. Leave it out.")
    for name in ("system_column", "reasoning_column"):
        if (column := getattr(settings, name)) and not any(plain_name(column) in table.used for table in tables):
            raise UserError(f"no row has anything for {flag(name)} in a column {column:.60}. Check the name.")


def check_is_meant(settings: Finetune, start: Pretrained, rows: int, tally: Tally) -> None:
    """What is an oddity in a few rows is a mistake in most."""
    if 2 * tally[EMPTY_PROMPT] > rows:
        raise UserError(f"{tally[EMPTY_PROMPT]:,} of {rows:,} rows have an empty prompt. Check --prompt-column.")
    if settings.parse_special_tokens is None and tally[QUOTED_SPECIAL] > max(rows / 2, _FEW_ROWS):
        raise UserError(
            f"most rows hold strings that are special tokens of {start.name}. If they are meant as tokens, add "
            "--parse-special-tokens; for the model to spell them out as text, add --no-parse-special-tokens."
        )


def check_prompts_differ(table: Rows, columns: Columns) -> None:
    """Where many rows have one prompt, what they are about is in another column."""
    left_out = sorted(name for name in table.unused - columns.ignored if not _NO_INPUT.fullmatch(name))
    rows, names = len(table.prompt_keys), next(iter(table.forms)).split("/")
    is_judged = "marks" in table.source.options  # then it may well have many answers to a prompt
    if left_out and len(names) == 2 and not is_judged and len(set(table.prompt_keys)) <= max(1, rows // 5) < rows:
        problem = f"most rows of {table.source.name} have the same prompt, and the model would not see"
        raise doubts.of_left_out(problem, left_out, [names[0], *left_out])


def notes_of(encoder: RowEncoder, tables: Sequence[Rows], labels: tuple[str, ...]) -> Notes:
    """What a run remembers of these rows."""
    own = encoder.columns
    named = {role: name for role, name in (("system", own.system), ("reasoning", own.reasoning)) if name}
    for table in reversed(tables):  # those of the first source count most
        named |= own.of(table.source.options).named
    # A place in one file says nothing of the next, which may have a header.
    columns = {**own.trained, **{role: name for role, name in named.items() if not name.startswith(NUMBERED)}}
    if not any(table.templated for table in tables):
        return Notes(columns=columns)
    return Notes(
        system=encoder.system,
        prompt_format=own.prompt_format.text if own.prompt_format else None,
        columns=columns,
        further_columns=tuple(sorted({name for table in tables for name in table.used})),
        ignored_columns=tuple(sorted(own.ignored)),
        parse_special_tokens=encoder.parse_special,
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
    if start.notes.reasons:
        raise UserError(f"{start.name} has learned to reason first, which --choices leaves no room for. Leave it out.")
    if given == "auto":
        if not start.notes.labels:
            raise UserError(
                f"{start.name} remembers no labels: a run keeps up to {MOST_LABELS:,} short responses, if they stand "
                "in two rows each on average. Give --choices a file with one on each line."
            )
        return start.notes.labels
    if not Path(given).is_file():
        raise UserError(f"there is no file {given}. --choices takes a file with one answer on each line, or auto.")
    with readers.unpacked(Path(given)) as (_, file), readers.decoded(file, given, None) as text:
        choices = tuple(dict.fromkeys(filter(None, (line.strip("\ufeff").strip() for line in text))))
    if not 2 <= len(choices) <= _MOST_CHOICES:
        raise UserError(f"{given} has {len(choices):,} choice(s). Write from 2 to {_MOST_CHOICES:,}, one on each line.")
    if start.notes.labels and (unknown := [choice for choice in choices if choice not in start.notes.labels]):
        problem = f"{len(unknown):,} choice(s) are no label that the model was trained on, such as {unknown[0]!r:.60}"
        console.note(f"{problem}. {did_you_mean(unknown[0], start.notes.labels)}".rstrip(". "))
    return choices
