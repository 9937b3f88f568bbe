"""What a run keeps of its rows (internals/formats.md): all for a resume, a few for an export, and their prompts."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from nanotrain.config import run_record
from nanotrain.data import Example, Tokenizer
from nanotrain.data.datasets.dataset import Dataset, content_of
from nanotrain.formats.arrays import ArrayFile
from nanotrain.formats.hf import calibration
from nanotrain.formats.hf.pretrained import Pretrained, TrainingInfo

ROWS = ArrayFile("rows.safetensors", 1, "the sources are read again")
EXPORT_ROWS = ArrayFile("export_rows.safetensors", 1, "the export goes without the run's rows")
PROMPTS = ArrayFile("prompts.safetensors", 1, "the prompts that were trained on are not known")
BENCHMARKS = ArrayFile("benchmarks.safetensors", 1, "the benchmarks are no longer scored")
FILES = ROWS, EXPORT_ROWS, PROMPTS, BENCHMARKS
_HELD_OUT_ROWS, _HELD_OUT_TOKENS = 500, 16_384


@dataclasses.dataclass(frozen=True, kw_only=True)
class Survey:
    """All that a fine-tune learns from reading its sources, beside the tokens."""

    info: TrainingInfo
    template: str | None  # the source of the one that the rows went through; None for plain text
    saved_templates: tuple[str | None, str | None]
    stop: list[int]  # the tokens that end an answer
    is_exact: bool
    is_short: bool
    tally: dict[str, int]
    description: dict[str, str]  # for the opening lines
    counts: dict[str, Any]  # for summary.json


class Rows(NamedTuple):
    training: list[Dataset]
    held_out: list[Dataset]  # those of --eval-data
    survey: Survey

    @property
    def identity(self) -> dict[str, str]:
        return {"content.examples": content_of(self.training), "content.eval_data": content_of(self.held_out)}


def with_plain_details(datasets: Sequence[Dataset]) -> bool:
    """Leaves their details as a resume will find them. False if some are more than JSON holds, such as bytes."""
    try:
        plain = json.loads(json.dumps([dataset.details for dataset in datasets]))
    except TypeError:
        return False
    for dataset, details in zip(datasets, plain, strict=True):
        dataset.details = details
    return True


def write_rows(run: Path, rows: Rows, tokenizer: Tokenizer) -> None:
    datasets = [*rows.training, *rows.held_out]
    arrays = {f"{n}.{name}": np.asarray(getattr(d, name)) for n, d in enumerate(datasets) for name in Dataset.ARRAYS}
    listed = [{"name": dataset.name, "weight": dataset.weight, "details": dataset.details} for dataset in datasets]
    text = json.dumps({"sources": listed, "training": len(rows.training), "survey": msgspec.to_builtins(rows.survey)})
    arrays["json"] = np.frombuffer(text.encode(), np.uint8)
    ROWS.write(run, arrays, tokenizer=tokenizer.fingerprint, **rows.identity)


def read_rows(run: Path, record: run_record.RunRecord, tokenizer: Tokenizer) -> Rows | None:
    """If they are those that the record names."""
    identity = {name: record.identity[name] for name in ("content.examples", "content.eval_data")}
    if not (arrays := ROWS.read(run, tokenizer=tokenizer.fingerprint, **identity)):
        return None
    stored, datasets = json.loads(arrays["json"].tobytes()), []
    for number, source in enumerate(stored["sources"]):
        datasets.append(dataset := Dataset(source["name"], source["weight"]))
        dataset.details = source["details"]
        for name in Dataset.ARRAYS:
            del getattr(dataset, name)[:]
            getattr(dataset, name).frombytes(arrays.pop(f"{number}.{name}").tobytes())
    count = stored["training"]
    return Rows(datasets[:count], datasets[count:], msgspec.convert(stored["survey"], Survey))


class ExportRows(NamedTuple):
    training: Sequence[np.ndarray] = ()
    held_out: Sequence[Example] = ()


def _within_limits(rows: Iterable[Example]) -> Iterator[Example]:
    """What a row shares with the one before it does not count, since it is computed once."""
    tokens, previous = 0, np.empty(0)
    for row in itertools.islice(rows, _HELD_OUT_ROWS):
        yield row
        length = min(len(row.tokens), len(previous))
        tokens += len(row.tokens) - int(np.cumprod(row.tokens[:length] == previous[:length]).sum())
        previous = row.tokens
        if tokens >= _HELD_OUT_TOKENS:
            return


def _joined(rows: Sequence[calibration.Row], dtype: type) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *(np.asarray(row, dtype) for row in rows)])


def write_export_rows(run: Path, rows: Iterable[list[int]], checked: Iterable[Example], tokenizer: Tokenizer) -> None:
    """A GGUF export is fitted to the first, and checked on the others."""
    training, held_out = list(rows), list(_within_limits(row for row in checked if row.targets))
    arrays = {
        "training.tokens": _joined(training, np.uint32),
        "training.lengths": np.array([len(row) for row in training], np.int64),
        "held_out.tokens": _joined([row.tokens for row in held_out], np.uint32),
        "held_out.scored": _joined([row.scored for row in held_out], bool),
        "held_out.lengths": np.array([len(row.tokens) for row in held_out], np.int64),
    }
    EXPORT_ROWS.write(run, arrays, tokenizer=tokenizer.fingerprint)


def export_rows_of(model: Pretrained) -> ExportRows:
    """Those of the run that a model lies in, if they are its tokenizer's ids."""
    if not (arrays := EXPORT_ROWS.read(run_record.holding(model.folder), tokenizer=model.tokenizer.fingerprint)):
        return ExportRows()

    def rows(part: str, name: str) -> list[np.ndarray]:
        return np.split(arrays[f"{part}.{name}"], arrays[f"{part}.lengths"].cumsum())[:-1]

    held_out = list(map(Example, rows("held_out", "tokens"), rows("held_out", "scored")))
    return ExportRows(rows("training", "tokens"), held_out)


def prompts_of(model: Pretrained | None) -> np.ndarray | None:
    """A sorted hash for each prompt that it was trained on, by which a test row that it has seen is told."""
    arrays = PROMPTS.read(run_record.holding(model.folder)) if model else None
    return arrays["keys"] if arrays else None


def add_prompts(run: Path, keys: np.ndarray | None, start: Pretrained | None) -> None:
    """A run has also seen its earlier data, and whatever its starting model had. Where that was fine-tuned here on rows
    that are no longer known, there is no file: it would claim that they are new."""
    own, inherited = (PROMPTS.read(run) or {}).get("keys"), prompts_of(start)
    known = [found for found in (keys, own, inherited) if found is not None]
    if known and not (own is None and inherited is None and start and start.info.template):
        PROMPTS.write(run, {"keys": np.unique(np.concatenate(known))})
