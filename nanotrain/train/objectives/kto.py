"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024): learning from single answers that are marked good or bad."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from nanotrain.common import UserError
from nanotrain.config.defaults import DataSize
from nanotrain.config.settings import Finetune
from nanotrain.data import Example, Group, Source, Tally, Tokenizer, prompts
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.chat.marks import Marks
from nanotrain.data.chat.templates import scoring_only
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.model import Decoder
from nanotrain.train.objectives.objective import Objective, Reference, RunInfo
from nanotrain.train.trainer import RowLoss, Trainer

_ROWS_AT_ONCE = 128


def _rated(encoder: RowEncoder, source: Source, dataset: Dataset, tally: Tally) -> Iterator[tuple[Conversation, bool]]:
    """A mark is about the last answer, so that alone is scored."""
    marks, columns = Marks(source.name, source.options.get("marks", "label")), encoder.columns.of(source.options)
    mark_column = (marks.column or "").partition(".")[0]
    columns = dataclasses.replace(columns, ignored=columns.ignored | {mark_column})
    for row in source.rows(columns.usable, tally):
        names, chat, used = columns.read(row)
        dataset.count_read(row, names, [*used, mark_column])
        if not isinstance(chat, Conversation):
            raise row.lacks("a prompt and an answer", "Name them with --prompt-column and --response-column")
        if (is_good := marks.is_good(row)) is None:
            dataset.drop(f"row(s) dropped: they have no {marks.column:.60}", tally)
        elif not chat.messages or chat.messages[-1]["role"] != "assistant":
            dataset.drop("row(s) dropped: they do not end with an answer", tally)
        else:
            dataset.prompt_keys.append(prompts.prompt_key(chat))
            chat = dataclasses.replace(chat, whole=chat.messages[:-1])  # a prompt's answers are held out together
            yield scoring_only(chat, [len(chat.messages) - 1]).with_system(encoder.system), is_good
    marks.check_clear()


def _mismatched(row: Example, other: Example, limit: int) -> Example:
    """The prompt of `row`, with the answer of `other`."""
    prompt, answer = row.scored.argmax(), other.scored.argmax()
    return Example(*(np.concatenate([own[:prompt], its[answer:]])[:limit] for own, its in zip(row, other, strict=True)))


def _summed(log_probs: Sequence[Tensor]) -> Tensor:
    return torch.stack([row.sum() for row in log_probs])


class KTO(Objective):
    name = "kto"
    flags: ClassVar = {"kto_beta": 0.1, "kto_bad_weight": 1.0}
    rates = 1e-4, 2e-6
    meaning = "Losses are KTO's, for each row. With equal weights they start at 0.5."
    has_reference = True

    @classmethod
    def check(cls, settings: Finetune) -> None:
        super().check(settings)
        if settings.batch_size == settings.grad_accum == 1:
            raise UserError("KTO compares each answer with another of its step. Give a --batch-size of 2 or more.")

    def read(self, encoder: RowEncoder, source: Source, tally: Tally) -> Dataset:
        dataset = Dataset(source.name, source.weight)
        rated = _rated(encoder, source, dataset, tally)
        while batch := list(itertools.islice(rated, _ROWS_AT_ONCE)):
            encoder.add_batch(dataset, [(chat, False, is_good) for chat, is_good in batch], tally)
        if not len(dataset):
            raise UserError(f"{source.name} has no answer that is marked true or false, and fits into --seq-len.")
        return dataset

    def fit(self, datasets: Sequence[Dataset], size: DataSize, tokenizer: Tokenizer, stop: list[int]) -> None:
        self._marks = [is_good for dataset in datasets for is_good in dataset.details]

    def describe(self) -> dict[str, str]:
        counts = f"{self._marks.count(True):,} good and {self._marks.count(False):,} bad answers"
        return {"Objective": f"KTO with beta {self.settings.kto_beta:g} on {counts}, against the model as it starts"}

    def shown(self, example: Group) -> dict[str, Example]:
        return {f"{'good' if example.details else 'bad'}, with scored tokens in [[ ]]": example.rows[0]}

    def extra_bytes(self, model: Decoder, examples: int, mean_length: float) -> int:
        return Reference.bytes_for(model)

    def begin(self, trainer: Trainer, run: RunInfo | None) -> None:
        self._reference = Reference(trainer, run)

    def row_loss(self, trainer: Trainer, examples: Sequence[Group]) -> RowLoss:
        """An answer's gain is judged against the KL from the reference, which mismatched answers estimate."""
        beta, bad_weight = self.settings.kto_beta, self.settings.kto_bad_weight
        assert beta and bad_weight
        rows, is_good = [example.rows[0] for example in examples], torch.tensor([e.details for e in examples])
        limit = trainer.model.config.max_positions
        mismatched = [_mismatched(row, rows[index - 1], limit) for index, row in enumerate(rows)]
        with self._reference:
            reference, of_mismatched = _summed(trainer.all_log_probs(rows + mismatched)).chunk(2)
        kl = (_summed(trainer.all_log_probs(mismatched)) - of_mismatched).mean().clamp(min=0)

        def loss(log_probs: list[Tensor]) -> dict[str, Tensor]:
            log_ratios = _summed(log_probs) - reference
            gain = beta * (log_ratios - kl)
            losses = torch.where(is_good, torch.sigmoid(-gain), bad_weight * torch.sigmoid(gain))
            sides = {"chosen_reward": log_ratios[is_good], "rejected_reward": log_ratios[~is_good]}
            return {"loss": losses.mean(), "kl": kl} | {name: beta * x.mean() for name, x in sides.items() if len(x)}

        return loss
