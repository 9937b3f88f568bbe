"""export_rows.safetensors: a few of a run's rows as token ids, on which a GGUF export is fitted and checked."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from nanotrain.common import console, files
from nanotrain.config import run_record
from nanotrain.data import Example
from nanotrain.formats.hf import calibration
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.run.task import Task
from nanotrain.train.objectives import OnPolicy

FILE, VERSION = "export_rows.safetensors", 1
_HELD_OUT_ROWS, _HELD_OUT_TOKENS = 500, 16_384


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


def _held_out(task: Task) -> Iterator[Example]:
    """Of a pair, the chosen answer. GRPO's rows have none, so their prompts are scored."""
    for example in task.loader.held_out_examples():
        row = task.objective.group(example).rows[0]
        if isinstance(task.objective, OnPolicy):
            row = Example(example.tokens, np.ones(len(example.tokens), bool))
        if row.targets:
            yield row


def _joined(rows: Sequence[calibration.Row], dtype: type) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *(np.asarray(row, dtype) for row in rows)])


def write(run: Path, task: Task, replaces: bool) -> None:
    if not replaces and (run / FILE).exists():
        return
    training = list(calibration.sample(task.training_rows(), task.spec.max_length))
    held_out = list(_within_limits(_held_out(task)))
    tensors = {
        "training.tokens": _joined(training, np.uint32),
        "training.lengths": np.array([len(row) for row in training], np.int64),
        "held_out.tokens": _joined([row.tokens for row in held_out], np.uint32),
        "held_out.scored": _joined([row.scored for row in held_out], bool),
        "held_out.lengths": np.array([len(row.tokens) for row in held_out], np.int64),
    }
    about = {"version": str(VERSION), "tokenizer": task.tokenizer.fingerprint, "sha256": _digest(tensors)}
    with files.atomic(run / FILE) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, about))


def _digest(tensors: dict[str, np.ndarray]) -> str:
    return hashlib.sha256(b"".join(tensors[name].tobytes() for name in sorted(tensors))).hexdigest()


def of_model(model: Pretrained) -> ExportRows:
    """Those of the run that a model lies in, if they are its tokenizer's ids."""
    run = run_record.holding(model.folder)
    if not run or not (run / FILE).is_file():
        return ExportRows()
    try:
        with safetensors.safe_open(run / FILE, "np") as file:
            about = file.metadata() or {}
        files.check_version(run / FILE, int(about["version"]), VERSION)
        tensors = safetensors.numpy.load((run / FILE).read_bytes())
        if about["sha256"] != _digest(tensors):
            raise ValueError("it fails its checksum")
    except (safetensors.SafetensorError, KeyError, ValueError):
        console.say(f"warning: {run / FILE} is damaged, so the export goes without the run's rows.")
        return ExportRows()
    if about.get("tokenizer") != model.tokenizer.fingerprint:
        return ExportRows()

    def rows(part: str, name: str) -> list[np.ndarray]:
        return np.split(tensors[f"{part}.{name}"], tensors[f"{part}.lengths"].cumsum())[:-1]

    held_out = list(map(Example, rows("held_out", "tokens"), rows("held_out", "scored")))
    return ExportRows(rows("training", "tokens"), held_out)
