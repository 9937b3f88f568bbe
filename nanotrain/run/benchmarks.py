"""The benchmarks among --eval-data. A run keeps them, and scores them whenever it would its held-out rows."""

import json
import math
import re
from pathlib import Path

import numpy as np

from nanotrain.data import Tokenizer, benchmarks
from nanotrain.data.benchmarks import Item
from nanotrain.data.chat.fields import Columns
from nanotrain.run.inputs import Inputs
from nanotrain.run.stored_rows import BENCHMARKS
from nanotrain.train.state import Metrics
from nanotrain.train.trainer import Trainer

PREFIX = "eval_accuracy_"
_ROWS_DURING_A_RUN = 300


class Benchmarks:
    def __init__(self, inputs: Inputs, run: Path, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer, self._limit, self._items = tokenizer, limit, dict[str, list[Item]]()
        if not inputs.were_found and (arrays := BENCHMARKS.read(run)):
            stored = json.loads(arrays["json"].tobytes())
            self._items = {name: [Item(*fields) for fields in items] for name, items in stored.items()}
        for source in inputs.benchmark_sources if inputs.were_found else ():
            name = re.sub(r"\W+", "_", Path(source.name).name.partition(".")[0]).lower()
            name += f"_{len(self._items) + 1}" * (name in self._items)
            self._items[name] = benchmarks.items_of(source, Columns())
            benchmarks.examples_of(self._items[name], tokenizer, limit)  # what cannot be scored is refused now

    def __bool__(self) -> bool:
        return bool(self._items)

    def store(self, run: Path) -> None:
        if self._items:
            BENCHMARKS.write(run, {"json": np.frombuffer(json.dumps(self._items).encode(), np.uint8)})
        else:
            (run / BENCHMARKS.name).unlink(missing_ok=True)

    def measure(self, trainer: Trainer, is_last: bool) -> Metrics:
        """Only the last step is worth all rows."""
        found = {}
        for name, items in self._items.items():
            items = items if is_last else items[:: math.ceil(len(items) / _ROWS_DURING_A_RUN)]
            log_probs = trainer.all_log_probs(benchmarks.examples_of(items, self._tokenizer, self._limit))
            found[PREFIX + name] = float(np.mean(benchmarks.are_right(items, log_probs)[0]))
        return found
