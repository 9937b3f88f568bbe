"""What pretrain or finetune asks a Session to train."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nanotrain.data import Loader, Tally
from nanotrain.model import Decoder
from nanotrain.run.blueprint import Blueprint
from nanotrain.train.objectives import Objective
from nanotrain.train.plan import Plan


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data:
    loader: Loader
    lengths: np.ndarray  # of the rows or documents
    tally: Tally
    description: dict[str, str]  # for the opening lines
    counts: dict[str, Any]  # for summary.json
    store: Callable[[Path], None]  # keeps it in the run's folder

    def training_rows(self) -> Iterator[np.ndarray]:
        """The tokens of each, in the order of the first epoch."""
        return (row.tokens for index in range(self.loader.epoch) for row in self.loader.at(index).rows)


@dataclasses.dataclass(frozen=True)
class Job:
    blueprint: Blueprint
    objective: Objective
    data: Data
    sample: Callable[[Decoder], str] | None  # shows what the model writes
    # Adds to the result's folder, after so many rows, and returns lines to show. With its files, and its share of time:
    conclude: Callable[[Decoder, int, Path], dict[str, str]] = lambda model, rows, folder: {}
    files: tuple[str, ...] = ()
    concluding_share: float = 0.0
    most_tokens: float = math.inf  # that --minutes may plan
    regularization: Callable[[Plan], dict[str, float]] | None = None  # pretraining's, which follows from its length
