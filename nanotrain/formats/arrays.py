"""The one way to keep arrays beside a run: safetensors, with a version and a checksum in the metadata."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from nanotrain.common import console, files


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].data)
    return digest.hexdigest()


class ArrayFile(NamedTuple):
    name: str
    version: int
    without_it: str  # what happens if it is damaged

    def write(self, run: Path, arrays: dict[str, np.ndarray], **owner: str) -> None:
        """`owner` says what the arrays are valid for."""
        metadata = {"version": str(self.version), "sha256": _digest(arrays), **owner}
        with files.atomic(run / self.name) as partial:
            partial.write_bytes(safetensors.numpy.save(arrays, metadata))

    def read(self, run: Path | None, **owner: str) -> dict[str, np.ndarray] | None:
        """None if it is missing, damaged or of another owner."""
        if not run or not (path := run / self.name).is_file():
            return None
        try:
            with safetensors.safe_open(path, "np") as file:
                metadata, arrays = file.metadata() or {}, safetensors.numpy.load_file(path)
            files.check_version(path, int(metadata["version"]), self.version)
            if metadata.get("sha256") not in (None, _digest(arrays)):
                raise ValueError("it fails its checksum")
        except (safetensors.SafetensorError, KeyError, ValueError):
            console.say(f"warning: {path} is damaged, so {self.without_it}.")
            return None
        return arrays if owner.items() <= metadata.items() else None
