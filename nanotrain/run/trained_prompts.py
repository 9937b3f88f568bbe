"""prompts.safetensors: a hash of each prompt in a run's data, to tell a test row that the model has seen."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from nanotrain.common import console, files
from nanotrain.config import run_record
from nanotrain.data.row_table import Rows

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


def add(run: Path, keys: np.ndarray | None, start: Path | None) -> None:
    """A run has also seen its earlier data, and whatever the model in the folder `start` had."""
    known = [found for found in (keys, read(run), of_model(start) if start else None) if found is not None]
    if not known:
        return
    keys = np.unique(np.concatenate(known))
    with files.atomic(run / FILE) as partial:
        partial.write_bytes(safetensors.numpy.save({"keys": keys}, {"version": str(VERSION)}))


def of_model(folder: Path) -> np.ndarray | None:
    run = run_record.holding(folder)
    return read(run) if run else None
