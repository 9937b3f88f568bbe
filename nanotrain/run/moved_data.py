"""Finds a stopped run's token files after `prepare` has moved them into earlier-ID/ (docs/formats.md)."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from nanotrain.common import UserError, console
from nanotrain.config import run_record, values
from nanotrain.config.settings import Pretrain
from nanotrain.data.sources import PREPARED, content_of, find_sources


def _earlier_places(name: str) -> dict[Path, str]:
    """Where a prepared folder, or files in one, would be in each of its earlier-ID/."""
    path = Path(name)
    for folder in (path, path.parent):
        if os.path.isfile(folder / PREPARED):
            return {earlier: str(earlier / path.relative_to(folder)) for earlier in sorted(folder.glob("earlier-*"))}
    return {}


def _with_content(texts: Sequence[str], content: object) -> tuple[str, ...]:
    """The sources, each in the place that gives the run's content. Where none does, the usual refusal follows."""
    options = []
    for text in texts:
        name = values.split_source(text)[0]
        options.append([text, *(text.replace(name, place, 1) for place in _earlier_places(name).values())])
    if any(len(places) > 1 for places in options):
        for candidate in itertools.product(*options):
            with contextlib.suppress(UserError):
                if content_of(find_sources(candidate)) == content:
                    return candidate
    return tuple(texts)


def followed(settings: Pretrain) -> Pretrain:
    out = Path(settings.out or "")
    is_done = (out / "final").exists() and not settings.extend  # then other data can only mean another run
    record = run_record.read(out) if run_record.has_saved(out) and not is_done and not settings.dry_run else None
    if not record:
        return settings
    data = _with_content(settings.data, record.identity.get("content.data"))
    eval_data = _with_content(settings.eval_data, record.identity.get("content.eval_data"))
    moved = [text for text in data + eval_data if text not in settings.data + settings.eval_data]
    if not moved:
        return settings
    console.say(
        "warning: the data was prepared again with another tokenizer, so this run goes on with its own, which is now "
        f"{', '.join(moved)}. To train on the new data, choose another --out."
    )
    tokenizer = settings.tokenizer
    for earlier, place in _earlier_places(tokenizer).items() if tokenizer else ():
        if any(earlier.name in text for text in moved):  # it went along with the token files
            tokenizer = place
    return dataclasses.replace(settings, data=data, eval_data=eval_data, tokenizer=tokenizer)
