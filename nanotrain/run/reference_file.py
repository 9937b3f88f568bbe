"""reference.safetensors: what DPO's starting model gave each answer, computed once and kept with the run."""

import hashlib
import itertools
import math
import time
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from nanotrain.common import UserError, console, files
from nanotrain.data import Loader
from nanotrain.train.engine import Engine
from nanotrain.train.loop import SAMPLE_EXAMPLES
from nanotrain.train.objectives import dpo

FILE, VERSION = "reference.safetensors", 1
_SECONDS_BETWEEN_SAVES = 60


def _digest(keys: np.ndarray, values: np.ndarray) -> str:
    return hashlib.sha256(keys.tobytes() + values.tobytes()).hexdigest()


def _read(run: Path, origin: str) -> dict[int, float]:
    """Nothing if it is missing, damaged or of an earlier start in this folder."""
    if not (run / FILE).is_file():
        return {}
    try:
        with safetensors.safe_open(run / FILE, "np") as file:
            about, keys, values = file.metadata() or {}, file.get_tensor("keys"), file.get_tensor("log_probs")
        files.check_version(run / FILE, int(about["version"]), VERSION)
        if about["sha256"] != _digest(keys, values):
            raise ValueError("it fails its checksum")
        return dict(zip(keys.tolist(), values.tolist(), strict=True)) if about["origin"] == origin else {}
    except (safetensors.SafetensorError, KeyError, ValueError):
        console.say(f"warning: {run / FILE} is damaged, so the reference is computed again.")
        return {}


def _write(run: Path, origin: str, known: dict[int, float]) -> None:
    keys, values = np.fromiter(known, np.uint64), np.fromiter(known.values(), np.float64)
    about = {"version": str(VERSION), "origin": origin, "sha256": _digest(keys, values)}
    with files.atomic(run / FILE) as partial:
        partial.write_bytes(safetensors.numpy.save({"keys": keys, "log_probs": values}, about))


def complete(
    run: Path, origin: str, engine: Engine, loader: Loader, examples: int, has_start: bool
) -> dict[int, float]:
    """For the pairs that a run of this length uses. `has_start` says that the engine has the run's first weights."""
    processes, known = engine.machine.processes, _read(run, origin)
    pairs = itertools.chain(loader.distinct(max(examples, SAMPLE_EXAMPLES)), loader.held_out_examples())
    missing = [row for row in dpo.distinct_answers(pairs) if dpo.key_of(row) not in known]
    processes.barrier()  # all have read what the main one will replace
    if missing and not has_start:
        raise UserError(f"{run / FILE} lacks {len(missing):,} answers. Give --model as the run first had it.")
    if not missing:
        return known
    console.say(f"Scoring {len(missing):,} answers with the starting model, which is the reference")
    saved_at = time.monotonic()
    with console.progress("Reference", len(missing), unit=" answers") as bar:
        for found in dpo.answer_log_probs(engine, missing):
            if not all(map(math.isfinite, found.values())):
                raise UserError("the model's output is not finite. Check its weights, or try --precision fp32.")
            known |= found
            bar.update(len(found))
            if processes.is_main and time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                _write(run, origin, known)
                saved_at = time.monotonic()
    processes.on_main(lambda: _write(run, origin, known))
    return known
