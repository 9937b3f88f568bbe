"""A pretraining run's token files. Those from elsewhere get a hard link in its folder, which takes no room."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, files
from nanotrain.config.run_record import RunRecord
from nanotrain.data import Source
from nanotrain.data.corpus.corpus import Tokenized
from nanotrain.data.tokenizer.tokenizer import tokenizer_in

Sources = tuple[list[Source], list[Source]]  # for training, and held out


def listed(run: Path, parts: Sequence[Tokenized]) -> list[dict[str, Any]]:
    """For run.json. A file is named within the run's folder if it lies there."""

    def entry(path: Path) -> dict[str, str]:
        place = path.relative_to(run) if path.is_relative_to(run / "data") else path.resolve()
        return {"path": place.as_posix(), "sha256": files.sampled_sha256(path)}

    return [
        {"name": p.source.name, "weight": p.source.weight, "tokens": p.count, "files": [entry(f.path) for f in p.files]}
        for p in parts
    ]


def _link_to(run: Path, file: dict[str, str]) -> Path:
    return run / "data" / "linked" / (file["sha256"][:16] + Path(file["path"]).suffix)


def link(run: Path, token_files: list[list[dict[str, Any]]]) -> None:
    for file in (file for sources in token_files for source in sources for file in source["files"]):
        if os.path.isabs(file["path"]):
            with contextlib.suppress(OSError):  # it is there already, or the file is on another disk and must stay
                _link_to(run, file).parent.mkdir(exist_ok=True)
                os.link(file["path"], _link_to(run, file))


def sources_of(run: Path, record: RunRecord) -> Sources | None:
    """None if a file is gone or has changed."""

    def found(file: dict[str, str]) -> Path:
        for path in (_link_to(run, file), run / file["path"]):
            if path.is_file() and files.sampled_sha256(path) == file["sha256"]:
                return path
        raise UserError(f"{file['path']} is gone.")

    def source_of(entry: dict[str, Any]) -> Source:
        return Source(entry["name"], tuple(map(found, entry["files"])), entry["weight"], entry["tokens"])

    with contextlib.suppress(UserError):
        tokenizer_in(run / "data", str(run))
        training, held_out = (list(map(source_of, entries)) for entries in record.chosen["token_files"])
        return training, held_out
    return None
