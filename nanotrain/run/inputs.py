"""A run's sources, and whether it must read them. One that has begun has its own tokens."""

import dataclasses
import functools
import glob
import json
import os
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, console, files
from nanotrain.config import run_record, values
from nanotrain.config.settings import Training
from nanotrain.data import Source
from nanotrain.data.benchmarks import is_benchmark
from nanotrain.data.chat.fields import Columns
from nanotrain.data.sources import content_of, find_sources


def _exists(name: str) -> bool:
    return os.path.exists(name) or bool(glob.glob(name, recursive=True))


class Inputs:
    def __init__(self, settings: Training, columns: Columns, record: run_record.RunRecord | None) -> None:
        """`record` is that of the run which goes on, if there is one."""
        self._settings = settings
        self.asks = settings.allow_new_data or not record  # else the run has settled how its data is read
        self._columns = dataclasses.replace(columns, asks=self.asks)
        self.are_stored = bool(record and not settings.allow_new_data and self._are_those_of(record))
        if not self.are_stored:
            self._check()

    @functools.cached_property
    def sources(self) -> list[Source]:
        return find_sources(self._settings.data, self._settings.encoding, self._columns)

    @functools.cached_property
    def _held_out(self) -> list[Source]:
        return find_sources(self._settings.eval_data, self._settings.encoding, self._columns, "validation")

    @functools.cached_property
    def benchmark_sources(self) -> list[Source]:
        """The run's own column flags are for its other sources."""
        return [source for source in self._held_out if is_benchmark(source, Columns())]

    @functools.cached_property
    def eval_sources(self) -> list[Source]:
        return [source for source in self._held_out if source not in self.benchmark_sources]

    def _are_those_of(self, record: run_record.RunRecord) -> bool:
        """Sources that the command names are compared byte for byte, so that an edit is not passed over."""
        given, known = json.loads(json.dumps(vars(self._settings))), record.chosen.get("inputs")

        def are_same(*names: str) -> bool:
            return all(given.get(name) == record.settings.get(name) for name in names)

        if not known or not are_same(*run_record.READING):
            return False
        if are_same("data", "eval_data") and not (self._settings.names_data and all(map(_exists, known["paths"]))):
            return True
        return self.as_json()["content"] == known["content"]

    def _check(self) -> None:
        out, sources, eval_sources = Path(self._settings.out or ""), self.sources, self.eval_sources
        trained = [source.files for source in sources if source.files and not source.is_selected and self.asks]
        if same := next((own for own in eval_sources if own.is_folder and own.files in trained), None):
            raise UserError(f"{same.name} has no validation or test files for --eval-data. Leave that flag out.")
        if any(source.weight for source in eval_sources):
            console.note("the weights of --eval-data are not used: all of it is scored once")
        if any(out.resolve() == Path(source.name).resolve() for source in sources + eval_sources):
            raise UserError(f"{out} holds the data, which the run's own files would join. Choose another --out.")

    @property
    def were_found(self) -> bool:
        return "sources" in vars(self)

    def as_json(self) -> dict[str, Any]:
        """For run.json."""
        settings = self._settings
        named = [Path(vars(settings).get(name) or "") for name in ("template", "tokenizer")]
        others = [file for path in named for file in (path, path / "tokenizer.json") if path.name and file.is_file()]
        content = [content_of(self.sources), content_of(self._held_out), *map(files.sha256, others)]
        paths = [values.split_source(text)[0] for text in settings.data + settings.eval_data] + list(map(str, others))
        return {"paths": list(filter(_exists, paths)), "content": files.fingerprint(content)}
