"""--overwrite: removes what a run wrote, and nothing that anyone else put beside it."""

import fnmatch
import os
import re
from collections.abc import Iterable
from pathlib import Path

from nanotrain.common import UserError, console, files
from nanotrain.config import run_record
from nanotrain.formats.hf import hub
from nanotrain.run import stored_rows

SUSPECTS = "suspects.csv"
RECORDS = ("metrics.jsonl", "summary.json", "loss.png", *(file.name for file in stored_rows.FILES))
_IN_A_MODEL = (*hub.SMALL_FILES, *hub.WEIGHT_FILES, hub.CARD_FILE, "state.json", "optimizer.safetensors")
_RESULT = re.compile(rf"final(-step-\d+(-\d+)?|{re.escape(files.PARTIAL)})?")
_CHECKPOINT = re.compile(rf"step-\d+(-damaged(-\d+)?|{re.escape(files.PARTIAL)})?")


def _model_folders(run: Path) -> list[Path]:
    found = [path for path in run.glob("final*") if _RESULT.fullmatch(path.name)]
    found += [path for path in sorted(run.glob("checkpoints/*")) if _CHECKPOINT.fullmatch(path.name)]
    return [path for path in found + _records(run) if path.is_dir()]


def _records(run: Path) -> list[Path]:
    record = run_record.read(run)
    return [run / Path(name).name for name in (*RECORDS, *(record.chosen.get("files", ()) if record else ()))]


def check_spares(run: Path, inputs: Iterable[Path]) -> None:
    """`inputs` are what the new run reads."""
    doomed = {path.resolve() for path in [*_model_folders(run), *_records(run)]}
    for path in inputs:
        if doomed & {path.resolve(), *path.resolve().parents}:
            raise UserError(f"--overwrite would delete {path}, which this run starts from. Choose another --out.")


def remove_model(folder: Path) -> None:
    if folder.is_symlink():
        return folder.unlink()
    for path in folder.iterdir():
        if not path.is_dir() and any(fnmatch.fnmatchcase(path.name, pattern) for pattern in _IN_A_MODEL):
            path.unlink()
    if any(folder.iterdir()):
        return console.note(
            f"{folder} holds files that are not the run's; they are in {files.set_aside(folder, 'kept')}"
        )
    return folder.rmdir()


def remove_run(run: Path) -> None:
    """run.json is left for the new run to replace. Token files stay too: they are reused only for the same text."""
    for folder in _model_folders(run):
        remove_model(folder)
    for path in [*_records(run), *run.glob("tensorboard/events.out.tfevents.*")]:
        path.unlink(missing_ok=True)
    if exports := [name for name in sorted(os.listdir(run)) if name == "merged" or name.endswith(".gguf")]:
        console.note(f"{', '.join(exports)} in {run} stay, and are still the earlier model")
