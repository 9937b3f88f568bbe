"""From a model to a GGUF file with its Modelfile, and what the rounding costs."""

import json
import math
import os
from pathlib import Path

import numpy as np
import torch

from nanotrain.common import console, files, statistics
from nanotrain.config import run_record
from nanotrain.config.resolve import resolve
from nanotrain.config.settings import Evaluate, Export
from nanotrain.data import Example, Group, schemas
from nanotrain.data.datasets.dataset import examples_of, prompt_keys_of
from nanotrain.formats.gguf import modelfile, rounding
from nanotrain.formats.gguf.file import GgufWriter
from nanotrain.formats.gguf.tensors import named_tensors
from nanotrain.formats.hf import calibration
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.jobs import evaluate
from nanotrain.model import Decoder
from nanotrain.run import stored_rows
from nanotrain.train.machine import Machine
from nanotrain.train.state import Metrics

_MUCH_LOSS, _MUCH_ACCURACY = 0.1, 0.02
_LEAST_CONTEXT = 8192


def _given_rows(settings: Export, start: Pretrained) -> list[Example]:
    """Of a pair, the chosen answer."""
    flags = {"model": settings.model, "revision": settings.revision, "data": settings.data, **settings.reading}
    reading = resolve(Evaluate, flags)
    datasets = evaluate.read_rows(reading, start, evaluate.sources_of(reading, start)).datasets
    trained = stored_rows.prompts_of(start)
    if trained is not None and (seen := np.isin(prompt_keys_of(datasets), trained).sum()):
        console.say(f"warning: {seen:,} prompt(s) of --data were in the run's own data, which flatters the model.")
    return [example.rows[0] for example in examples_of(datasets)]


class GgufExport:
    """Refuses what it can before any weights are read."""

    def __init__(self, settings: Export, start: Pretrained, dtype: str) -> None:
        self.start, self.dtype, self.writer = start, dtype, GgufWriter(start)
        kept = stored_rows.export_rows_of(start) if dtype.startswith("q") else stored_rows.ExportRows()
        self.training, self.checked, self.checked_name = kept.training, kept.held_out, "held-out rows"
        if settings.data:
            self.checked, self.checked_name = _given_rows(settings, start), "rows of --data"

    @property
    def _context(self) -> int:
        """For Ollama, which sets memory aside for all of it, so that a model's 128k would be too much."""
        wanted = max(_LEAST_CONTEXT, 2 * (self.start.info.seq_len or 0))
        return min(wanted, self.writer.description.keys["context_length"])

    def _statistics(self, model: Decoder) -> calibration.ActivationStatistics:
        console.say(f"Choosing how to round each weight, on some {'training' if self.training else 'built-in'} rows")
        rows = self.training or calibration.built_in_rows(self.start)
        return calibration.collect(model, rows, self.start.name, with_gradients=True)

    def _score(self, model: Decoder, title: str) -> Metrics:
        machine = Machine(device=torch.device("cpu"), precision="fp32")
        return evaluate.score(model, machine, list(map(Group.of, self.checked)), title)

    def _cost(self, before: Metrics, after: Metrics) -> dict[str, str]:
        added, lost = after["loss"] - before["loss"], before["accuracy"] - after["accuracy"]
        lines = {"Loss": f"{before['loss']:.4f} before rounding, {after['loss']:.4f} in {self.dtype} ({added:+.4f})"}
        if self.start.info.labels or before["accuracy"] or after["accuracy"]:
            was, now = (statistics.described(found["accuracy"], len(self.checked)) for found in (before, after))
            lines["Accuracy"] = f"{was} before rounding\n{now} in {self.dtype}"
        is_beyond_chance = lost * len(self.checked) > 4.5  # a few rows flip either way
        if not math.isfinite(added) or added > _MUCH_LOSS or (lost > _MUCH_ACCURACY and is_beyond_chance):
            finer = "q8_0" if self.dtype == "q4_1" else "f16"
            console.say(f"warning: {self.dtype} costs this model much. --dtype {finer} is larger, and costs less.")
        checked = f"on {len(self.checked):,} {self.checked_name}; a close answer can differ in llama.cpp"
        return {"Checked": checked, **lines}

    def _commands(self, out: Path, for_ollama: Path | None) -> dict[str, str]:
        gguf = console.quoted(_nearby(out))
        name = modelfile.model_name(out, run_record.holding(self.start.folder))
        llama, ollama = f"llama-cli --jinja --temp 0 -m {gguf}", f"ollama run {name}"
        if not self.writer.vocabulary.has_template:
            llama = f"llama-completion -no-cnv -n 100 --temp 0 -m {gguf} -p TEXT"
        elif self.start.info.schema:
            schema = json.dumps(schemas.for_other_programs(self.start.info.schema))
            path = console.quoted(_nearby(modelfile.write(schema, out, ".schema.json")))
            llama, ollama = f"{llama} --json-schema-file {path} -st -p TEXT", f'{ollama} --format "$(cat {path})" TEXT'
        elif self.start.info.labels:  # in a chat, earlier turns would sway each answer
            llama, ollama = f"{llama} -st -p TEXT", f"{ollama} TEXT"
        if not for_ollama:
            return {"llama.cpp": llama, "Ollama": "cannot build this model's prompts, so there is no Modelfile"}
        return {
            "llama.cpp": llama,
            "Ollama": f"ollama create {name} -f {console.quoted(_nearby(for_ollama))}\n{ollama}",
        }

    def write(self, out: Path, model: Decoder) -> None:
        """It leaves `model` rounded."""
        tensors = named_tensors(model, self.writer.description.architecture)
        stored = rounding.rounded(tensors, self.dtype, self._statistics(model) if self.dtype == "q4_1" else None)
        with files.atomic(out, replaces=False) as partial:
            self.writer.write(partial, stored, self.dtype)
        text = modelfile.text(
            self.writer.vocabulary, out.name, self.writer.description.architecture.name, self._context
        )
        for_ollama = modelfile.write(text, out) if text else None
        beside = f", and {for_ollama.name} beside it" if for_ollama else ""
        console.say(f"Wrote {_nearby(out)} ({out.stat().st_size / 1e6:,.1f} MB){beside}")
        cost = {}
        if self.checked:
            before = self._score(model, "Before rounding")
            rounding.put_into_model(tensors, stored)
            cost = self._cost(before, self._score(model, f"In {self.dtype}"))
        elif self.dtype.startswith("q"):
            console.note("no held-out rows are at hand. To see what the rounding costs, give test rows as --data")
        console.table(cost | self._commands(out, for_ollama))


def _nearby(path: Path) -> Path:
    path = Path(os.path.abspath(path))
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
