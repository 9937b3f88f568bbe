"""Direct preference optimisation (Rafailov et al., 2023), with the sigmoid loss.

The reference is a number for each answer, computed before training, so no second model is ever in memory.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.common import UserError, console
from nanotrain.config.settings import Finetune
from nanotrain.data import Example, Group, Source, Tally, packing
from nanotrain.data.chat.fields import Columns
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.data.datasets.pair_rows import encode_pairs
from nanotrain.formats.arrays import ArrayFile
from nanotrain.model import Decoder
from nanotrain.model.layers import TokenTable
from nanotrain.ops import Batch
from nanotrain.train.objectives.objective import Functions, Objective, Reference, RunInfo
from nanotrain.train.state import Metrics
from nanotrain.train.trainer import StepBatch, Trainer

REFERENCE = ArrayFile("reference.safetensors", 1, "the reference is computed again")
BETA = 0.1
_ROWS_AT_ONCE, _SECONDS_BETWEEN_SAVES = 256, 60

LogProbs = dict[int, float]  # each answer's, by its key


def _unknown_answers(pairs: Iterable[Group], known: Mapping[int, float]) -> list[Example]:
    """Each once. Those with a common prefix stand together."""
    rows = {row.key: row for pair in pairs for row in pair.rows}
    return [group.rows[0] for group in packing.in_trie_order(Group.of(rows[key]) for key in rows if key not in known)]


def score_answers(
    trainer: Trainer, pairs: Iterable[Group], known: LogProbs, title: str, save: Callable[[], None] = lambda: None
) -> LogProbs:
    """Adds to `known` what it lacks, and calls `save` now and then."""
    rows, size, saved_at = _unknown_answers(pairs, known), _ROWS_AT_ONCE * trainer.processes.size, time.monotonic()
    with console.progress(title, len(rows), unit=" answers") as bar:
        for some in (rows[first : first + size] for first in range(0, len(rows), size)):
            sums = [float(values.numpy().sum(dtype=float)) for values in trainer.all_log_probs(some)]
            if not all(map(math.isfinite, sums)):
                raise UserError("the model's output is not finite. Check its weights, or try --precision fp32.")
            known.update(zip((row.key for row in some), sums, strict=True))
            bar.update(len(some))
            if trainer.processes.is_main and time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                save()
                saved_at = time.monotonic()
    return known


def pair_sums(log_ratios: Tensor, beta: float, is_pair: Tensor | float = 1) -> dict[str, Tensor]:
    """`log_ratios` is (pairs, 2): how far each answer's log-probability lies above the reference's."""
    chosen, rejected = (beta * log_ratios).unbind(1)
    margin = chosen - rejected
    return {
        "loss": -(F.logsigmoid(margin) * is_pair).sum(),
        "pair_accuracy": (margin > 0).sum(dtype=torch.float32),
        "margin": margin.sum(),
        "chosen_reward": chosen.sum(),
        "rejected_reward": rejected.sum(),
    }


class DPO(Objective):
    name = "dpo"
    flags: ClassVar = {"dpo_beta": BETA}
    rates = 1e-4, 2e-6
    files = (REFERENCE.name,)
    unit = "pairs"
    meaning = "Losses are DPO's, for each pair. They start at 0.693."
    rows_per_group, has_values, has_reference = 2, True, True

    def __init__(self, settings: Finetune, functions: Functions | None = None) -> None:
        super().__init__(settings)
        self.beta = settings.dpo_beta or BETA
        self.at_start = {"loss": math.log(2), "margin": 0.0, "chosen_reward": 0.0, "rejected_reward": 0.0}
        self.reference: LogProbs = {}
        self._start: Reference | None = None  # where the pairs are not known beforehand

    @classmethod
    def is_asked_for(cls, settings: object, sources: Sequence[Source], columns: Columns) -> bool:
        found = {source.holds_pairs(columns): source.name for source in sources}
        if len(found) > 1:
            raise UserError(
                f"{found[True]} holds pairs of a chosen and a rejected answer, and {found[False]} does not. Use them "
                "one after the other, or take the chosen answers alone with FILE#response=chosen."
            )
        return True in found

    def read(self, encoder: RowEncoder, source: Source, tally: Tally) -> Dataset:
        if encoder.columns.of(source.options).response:
            raise UserError("a pair has two answers, and a response column is one. Name them: FILE#chosen=A,rejected=B")
        return encode_pairs(encoder, source, tally)

    def describe(self) -> dict[str, str]:
        return {"Objective": f"DPO with beta {self.beta:g}, against the model as it starts"}

    def shown(self, example: Group) -> dict[str, Example]:
        titles = (f"{side}, with scored tokens in [[ ]]" for side in ("chosen", "rejected"))
        return dict(zip(titles, example.rows, strict=True))

    def extra_bytes(self, model: Decoder, examples: int, mean_length: float) -> int:
        return Reference.bytes_for(model) if self.settings.minutes else 0  # while the first steps are timed

    def begin(self, trainer: Trainer, run: RunInfo | None) -> None:
        if not run:
            self._start = Reference(trainer, run)
            return
        stored, self._start = REFERENCE.read(run.folder, origin=run.origin), None
        self.reference = dict(zip(stored["keys"].tolist(), stored["log_probs"].tolist(), strict=True)) if stored else {}
        pairs = list(itertools.chain(run.loader.distinct(run.examples), run.loader.held_out_examples()))
        trainer.processes.barrier()  # all have read what the main one will replace
        if not (missing := len(_unknown_answers(pairs, self.reference))):
            return
        if not run.has_start:
            file = run.folder / REFERENCE.name
            raise UserError(f"{file} lacks {missing:,} answers. Give --model as the run first had it.")

        def save() -> None:
            keys, values = np.fromiter(self.reference, np.uint64), np.fromiter(self.reference.values(), np.float64)
            REFERENCE.write(run.folder, {"keys": keys, "log_probs": values}, origin=run.origin)

        console.say(f"Scoring {missing:,} answers with the starting model, which is the reference")
        score_answers(trainer, pairs, self.reference, "Reference", save)
        trainer.processes.on_main(save)

    def _with_reference(self, trainer: Trainer, pairs: Sequence[Group]) -> list[Group]:
        """This rank's share."""
        if self._start:
            with self._start:
                score_answers(trainer, pairs, self.reference, "Reference")
        own = trainer.processes.share(pairs)
        return [Group(pair.rows, 1, [self.reference[row.key] for row in pair.rows]) for pair in own]

    def prepare(self, trainer: Trainer, examples: Sequence[Group]) -> StepBatch:
        return trainer.prepare(self._with_reference(trainer, examples))

    def evaluate(self, trainer: Trainer, examples: Sequence[Group]) -> Metrics:
        return trainer.evaluate(self._with_reference(trainer, examples))

    def sums(self, head: TokenTable, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        assert batch.values is not None
        targets, reference = batch.targets, batch.values.of_rows[:-1]
        log_probs = targets.sum_by_row(head.log_probs(hidden, targets.tokens), len(reference))
        is_pair = targets.sum_by_row(targets.counts, len(reference))[::2] > 0  # and not filler
        return pair_sums((log_probs - reference).view(-1, 2), self.beta, is_pair)
