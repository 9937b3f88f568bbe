"""What a fine-tune on labels or JSON adds to its result: the fit of its confidence, suspects.csv, and the schema."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from nanotrain.common import UserError, console
from nanotrain.config.settings import Finetune
from nanotrain.data import Group, Loader, schemas
from nanotrain.data.chat.thoughts import without_reasoning
from nanotrain.formats.hf.pretrained import TrainingInfo
from nanotrain.inference.answers import labelled
from nanotrain.inference.confidence import Confidence
from nanotrain.inference.generator import Generator
from nanotrain.jobs import classifying, suspects
from nanotrain.run.overwrite import SUSPECTS
from nanotrain.run.session import Session

TIME_SHARE = 0.08  # of a run on labels, for all of this
_MOST_ROWS, _MOST_HELD_OUT = 20_000, 1000
_TEMPERATURE, _WITH_SMOOTHING = 1.5, 0.6  # before any held-out row is seen


def _exchanges(generator: Generator, examples: Iterable[Group]) -> Iterator[tuple[list[int], str]]:
    """Each response, with the tokens before it."""
    stop = generator.start.stop_tokens(generator.template)
    for tokens, scored in (example.rows[0] for example in examples):
        for first, end in np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2):
            response = list(itertools.takewhile(lambda id_: id_ not in stop, tokens[first:end].tolist()))
            yield tokens[:first].tolist(), without_reasoning(generator.start.tokenizer.decode(response))


def conclude(session: Session, generator: Generator, loader: Loader, trained: int, result: Path) -> dict[str, str]:
    """After `trained` rows. Returns what there is to say. A sharded model cannot be asked."""
    info, can_ask, lines = generator.start.info, not session.machine.shards, dict[str, str]()
    exchanges = list(_exchanges(generator, loader.distinct(min(loader.epoch, max(trained, _MOST_ROWS)))))
    schema, is_taught = None, isinstance(session.settings, Finetune) and session.settings.teacher
    if any(text.startswith(("{", "[")) for _, text in exchanges):
        decode = generator.start.tokenizer.decode
        schema = schemas.derived([(decode(prompt), text) for prompt, text in exchanges])
        dataclasses.replace(TrainingInfo.read(result), schema=schema).save(result)

    labels = set(info.labels)
    known = [(prompt, text) for prompt, text in exchanges if text in labels]
    # Responses also repeat where whole rows do, or where chats end in "Goodbye".
    distinct = len({hash(tuple(prompt)) for prompt, _ in known})
    is_classifier = classifying.is_classifier(generator.start)
    are_labels = is_classifier or (2 <= len(labels) <= distinct / 2 and not schema)
    if info.reasons or not are_labels or len(known) < 0.99 * len(exchanges):
        return lines
    fit = Confidence.of_rows(known[:_MOST_ROWS], _WITH_SMOOTHING if is_classifier and not is_taught else _TEMPERATURE)
    held_out = list(_exchanges(generator, loader.held_out_examples() if can_ask else ()))
    held_out = held_out[:: math.ceil(len(held_out) / _MOST_HELD_OUT) or 1]
    answers = zip(labelled(generator, [prompt for prompt, _ in held_out], "Calibrating"), held_out, strict=True)
    fit.calibrated((r.prompt, label, r.decisions, label == right) for (r, label), (_, right) in answers).save(result)
    lines["Confidence"] = (
        f"calibrated on {len(held_out):,} held-out rows" if held_out else "a guess: no rows were held out"
    )
    if is_taught:  # it has learned the teacher's labels, and not the rows'
        return lines
    try:
        suspects.write(session, generator, loader.epoch, trained)
    except (UserError, OSError) as error:  # the run has its own tokens, and its sources may be gone
        console.note(f"there is no {SUSPECTS}: {error}")
        return lines
    return lines | {"Suspects": f"{session.folder.path / SUSPECTS} begins with the rows whose label may be wrong"}
