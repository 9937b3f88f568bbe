"""prompts.safetensors: a hash of each prompt in a run's data, to tell a test row that the model has seen."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from nanotrain.common import console, files
from nanotrain.config import run_record
from nanotrain.data.datasets.row_table import Rows
from nanotrain.formats.hf.pretrained import Pretrained

FILE, VERSION = "prompts.safetensors", 1


def keys_of(tables: Sequence[Rows]) -> np.ndarray:
    return np.unique(np.concatenate([np.frombuffer(table.prompt_keys, np.uint64) for table in tables]))


def read(run: Path) -> np.ndarray | None:
    if not (run / FILE).is_file():
        return None
    try:
        with safetensors.safe_open(run / FILE, "np") as file:
            files.check_version(run / FILE, int((file.metadata() or {})["version"]), VERSION)
            return file.get_tensor("keys")
    except (safetensors.SafetensorError, KeyError, ValueError):
        console.say(f"warning: {run / FILE} is damaged, so the prompts that were trained on are not known.")
        return None


def add(run: Path, keys: np.ndarray | None, start: Pretrained | None) -> None:
    """A run has also seen its earlier data, and whatever its starting model had. Where that was fine-tuned here on rows
    that are no longer known, there is no file: it would claim that they are new."""
    own, inherited = read(run), of_model(start.folder) if start else None
    known = [found for found in (keys, own, inherited) if found is not None]
    if not known or (own is None and inherited is None and start and start.notes.template):
        return
    keys = np.unique(np.concatenate(known))
    with files.atomic(run / FILE) as partial:
        partial.write_bytes(safetensors.numpy.save({"keys": keys}, {"version": str(VERSION)}))


def of_model(folder: Path) -> np.ndarray | None:
    run = run_record.holding(folder)
    return read(run) if run else None
