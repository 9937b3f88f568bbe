"""An objective owns its job: which rows it reads, its defaults, its set-up, its loss, its evaluation and its alarms."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from nanotrain.common import UserError
from nanotrain.config.defaults import DataSize, scaled_lr
from nanotrain.config.settings import Finetune, is_on
from nanotrain.data import Example, Group, Loader, Source, Tally, Tokenizer
from nanotrain.data.chat.fields import Columns
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.model import Decoder
from nanotrain.model.layers import TokenTable
from nanotrain.ops import Batch
from nanotrain.train.machine import Machine
from nanotrain.train.objectives.teacher import Teacher
from nanotrain.train.state import Metrics, State
from nanotrain.train.trainer import RowLoss, StepBatch, Trainer

Functions = Mapping[str, Callable[..., Any]]  # those of a Python caller, by the names that the settings have for them

_UNFIT = {  # for an objective that compares with a reference
    "--lora-dropout": "it compares log-probabilities, which dropout would make noisy",
    "--precision fp8": "it compares log-probabilities that differ by less than FP8 rounds them",
    "--text-column": "it learns from answers to prompts",
}


class RunInfo(NamedTuple):
    folder: Path
    origin: str  # ties a file to its run
    loader: Loader
    examples: int  # that it draws, held-out ones aside
    has_start: bool  # whether the trainer has the run's first weights, and not a checkpoint's


class Problem(NamedTuple):
    text: str
    is_failure: bool  # else the result is at least as good as the start


class Objective:
    """A subclass defines `sums`, a loss for each micro-batch, or `row_loss`, one for the whole step.

    Every rank calls `prepare` and `evaluate` with the same examples, and takes its share.
    """

    name: ClassVar[str]
    flags: ClassVar[Mapping[str, Any]] = {}  # its own, with their defaults
    rates: ClassVar[tuple[float, float]]  # the default --lr with LoRA, and with all weights
    files: ClassVar[Sequence[str]] = ()  # that it writes into the run's folder
    unit = "rows"  # what its examples are called
    score, is_higher_better = "loss", False  # the metric by which its models are judged
    meaning = ""  # of its numbers, for the model card
    untuned = "Untuned"  # what the model is called before the first step
    old_rows_for_each = 0.0  # new one, in a run that goes on from another
    least_warmup = 0  # in steps, where --warmup is a fraction
    least_share = 0.5  # of --minutes, which the steps get however long it took to start
    at_start: Metrics | None = None  # its means before training, where those are the same on any data

    teaches_responses = False  # whether the model will answer as the rows do
    has_reference = False  # whether its loss compares with the model that the run started from
    reads_other_columns = False
    suits_int8 = False  # whether it has been seen to train as well on an int8 base
    exact_blocks = 0  # the last ones, which stay as they are under it
    uses_dropout = False
    is_on_policy = False  # whether `prepare` depends on the weights, and so cannot be called a step ahead
    rows_per_group = 1
    groups_per_example = 1
    new_tokens = 0  # that it may write after a row
    has_values = False  # whether its groups have any, which `sums` finds in `batch.values`

    teacher: Teacher | None = None

    def __init__(self, settings: Finetune | None = None, functions: Functions | None = None) -> None:
        """`settings` have its own flags filled in."""
        self.settings = settings or Finetune()
        self.identity: dict[str, Any] = {}  # what a resume must match beside the flags
        self.codes: list[str] = []  # fingerprints of the user's functions

    @classmethod
    def is_asked_for(cls, settings: Finetune, sources: Sequence[Source], columns: Columns) -> bool:
        """Under --objective auto."""
        return False

    @classmethod
    def check(cls, settings: Finetune) -> None:
        for option, reason in () if cls.uses_dropout else _UNFIT.items():
            if is_on(option, vars(settings)):
                raise UserError(f"{cls.name.upper()} does not go with {option}: {reason}. Leave that out.")

    @classmethod
    def flag_defaults(cls, seq_len: int) -> Mapping[str, Any]:
        return cls.flags

    def defaults(self, data: DataSize, width: int, lora: Mapping[str, Any], is_new: bool) -> dict[str, Any]:
        """For settings that depend on the model and the data. `lora` has LoRA's, if there is any."""
        if not lora:
            return {"lr": self.rates[1]}
        return {"lr": scaled_lr(self.rates[0], width, lora), "lora_dropout": 0.0}

    def read(self, encoder: RowEncoder, source: Source, tally: Tally) -> Dataset:
        return encoder.encode(source, tally)

    def fit(self, datasets: Sequence[Dataset], size: DataSize, tokenizer: Tokenizer, stop: list[int]) -> None:
        """Once the rows are known, whether they were read or stored. `stop` are the tokens that end an answer."""

    def learn_from(self, teacher: Teacher) -> None:
        if self.name not in ("sft", "classify"):
            raise UserError(f"--teacher is for SFT and --classify, and this run is {self.name}. Leave it out.")
        self.teacher, self.has_values, self.meaning = teacher, True, "Losses are KL divergences from the teacher."

    def _own(self, trainer: Trainer, examples: Sequence[Group]) -> Sequence[Group]:
        """This rank's share."""
        own = trainer.processes.share(examples)
        return self.teacher.with_targets(own) if self.teacher else own

    def describe(self) -> dict[str, str]:
        """For the opening lines."""
        return {}

    def shown(self, example: Group) -> dict[str, Example]:
        """For a dry run: its rows, by what is said of each."""
        return {"with scored tokens in [[ ]]": example.rows[0]}

    def checked_row(self, example: Group) -> Example:
        """On which an export measures what rounding costs."""
        return example.rows[0]

    def scoring_cost(self, model: Decoder, machine: Machine) -> float:
        """Of a held-out token, where a trained one costs 1. A held-out example is always one group."""
        return 1 / 3 / self.groups_per_example

    def extra_bytes(self, model: Decoder, examples: int, mean_length: float) -> int:
        """The memory that it takes beside a step's."""
        return 0

    def initialize(self, trainer: Trainer, loader: Loader) -> None:
        """May give the trained weights their first values. A resumed run has its own."""

    def begin(self, trainer: Trainer, run: RunInfo | None) -> None:
        """Before any step or checkpoint changes the weights. Without a `run`, the examples to come are not known."""

    def prepare(self, trainer: Trainer, examples: Sequence[Group]) -> StepBatch:
        batch = trainer.prepare(self._own(trainer, examples))
        loss = self.row_loss(trainer, examples)
        return batch._replace(loss=loss) if loss else batch

    def sums(self, head: TokenTable, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Over one micro-batch: "loss", and others to report. Each is divided by the weight of the step's groups.
        Only "log_probs", which has one for each target, is passed on as it is.

        `hidden` has a row for each of `batch.targets`, whose `sum_by_row` has the groups' rows in their order.
        """
        raise NotImplementedError

    def row_loss(self, trainer: Trainer, examples: Sequence[Group]) -> RowLoss | None:
        """A function of these examples' log-probabilities, in place of `sums`."""
        return None

    @torch.no_grad()
    def evaluate(self, trainer: Trainer, examples: Sequence[Group]) -> Metrics:
        if not (loss := self.row_loss(trainer, examples)):
            return trainer.evaluate(self._own(trainer, examples))
        found = loss(trainer.all_log_probs([example.rows[0] for example in examples]))
        return {name: value.item() for name, value in found.items()}

    def resume(self, folder: Path | None, step: int) -> None:
        """Before the loop goes on after `step`. Only the main rank gets the folder."""

    def after_step(self, state: State, metrics: Metrics) -> None:
        """It may warn."""

    def problems(self, state: State) -> list[Problem]:
        """Of a finished run, beside what the alarm of all runs finds."""
        return []


class Reference:
    """The model that a run started from. Only the trained weights are copied, and swapped in when it is needed."""

    def __init__(self, trainer: Trainer, run: RunInfo | None) -> None:
        if run and not run.has_start:
            raise UserError("this run compares with the model that it started from. Give that as --model.")
        self._pairs = [(weight, weight.detach().clone()) for weight in trainer.parameters.values()]

    @staticmethod
    def bytes_for(model: Decoder) -> int:
        return 4 * model.count_parameters()[0]

    @torch.no_grad()
    def _swap(self, *error: object) -> None:
        """In place, because CUDA graphs and the optimizer hold the weights' memory."""
        for weight, other in self._pairs:
            held = weight.clone()
            weight.copy_(other)
            other.copy_(held)

    __enter__ = __exit__ = _swap
