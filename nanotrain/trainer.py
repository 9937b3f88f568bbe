"""The trainer for a loop of one's own: the commands' own, set up from finetune's keywords and fed with rows."""

import copy
import dataclasses
import datetime
import json
import math
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import torch
from torch import Tensor

from nanotrain import api, python_data
from nanotrain.common import UserError, console, files, validation
from nanotrain.config import run_record
from nanotrain.config.defaults import DataSize
from nanotrain.config.resolve import resolve
from nanotrain.config.settings import ONLY_FOR_RUNS, Finetune, Generate
from nanotrain.data import Group, Source, Tally
from nanotrain.data.chat import cutting
from nanotrain.data.chat.fields import Columns
from nanotrain.data.datasets.dataset import Dataset, cuts_of, examples_of
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.data.read.row import Row, Usable, row_of
from nanotrain.formats.hf import card, hub, untrained_tokens
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.formats.hf.tensor_files import RowSource
from nanotrain.jobs import finetune, generate, prompting, reading
from nanotrain.model import fp8
from nanotrain.python_data import Name, Table
from nanotrain.run import audit, overwrite, results, setup
from nanotrain.run.monitor import MOST_SKIPPED_IN_A_ROW
from nanotrain.run.stored_rows import Survey
from nanotrain.train import machine as machines
from nanotrain.train import memory, objectives, streaming, trainer
from nanotrain.train.machine import Machine, StepShape
from nanotrain.train.objectives import Objective
from nanotrain.train.objectives.custom import CustomLoss, checked_loss
from nanotrain.train.objectives.sft import SFT

if TYPE_CHECKING:
    from nanotrain.keywords import SamplingKeywords, TrainerKeywords

Loss = Callable[[list[Tensor], list[Any]], Tensor]
_PROBE = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}


@dataclasses.dataclass(frozen=True)
class Result:
    """Of `Trainer.forward_backward`."""

    loss: float
    logprobs: list[Tensor]  # for each row, those of its scored tokens, without gradients; none for DPO, KTO or GRPO
    metrics: dict[str, float]  # all of the objective's numbers


@dataclasses.dataclass(frozen=True)
class _GivenRows(Source):
    given: Sequence[Row] = ()

    def rows(self, usable: Usable, tally: Tally, is_quiet: bool = False) -> Generator[Row, None, None]:
        yield from self.given


class _Numbered(SFT):
    """Remembers the row that each example is from: a chat or a long text may become several."""

    def __init__(self, settings: Finetune, reads_other_columns: bool) -> None:
        super().__init__(settings)
        self.reads_other_columns = reads_other_columns

    def read(self, encoder: RowEncoder, source: Source, tally: Tally) -> Dataset:
        return encoder.encode(source, tally, lambda row: row.where)


class Trainer(trainer.Trainer):
    """`model` is a Hub id, a folder or a run, and `settings` are those of `finetune`."""

    def __init__(self, model: Name | None = None, **keywords: "Unpack[TrainerKeywords]") -> None:
        named, functions = python_data.with_named_functions({**keywords, "model": model})
        flags = api.flags_of(Finetune, named)
        settings = resolve(Finetune, flags, is_run=False)
        if settings.classify:
            raise UserError("a classifier is fitted to all of its rows at once. Call finetune(classify=True).")
        if settings.teacher:
            raise UserError("a teacher scores all rows before the first step. Call finetune(teacher=...).")
        if unused := [name for name in flags if name in ONLY_FOR_RUNS]:
            console.note(f"a Trainer leaves these to your loop, and does not use them: {', '.join(unused)}")
        self._start = start = Pretrained(settings.model, settings.revision)
        start.spec.check_trainable()
        machine = setup.fitted_to(setup.machine_for(settings), settings, start.spec)
        machine, length = dataclasses.replace(machine, compiles=False), start.length(settings.seq_len)
        self._encoder = prompting.row_encoder(settings, start, length, datetime.date.today())
        self._objective = objectives.choose(settings, (), self._encoder.columns, functions, length)
        config = finetune.adapter_for(settings, start)
        self._settings, config = finetune.with_defaults(self._objective, start, config, DataSize(), is_new=False)

        # Until rows come, all that is known of their tokens is the template's.
        self._seen = self._probe()
        if config and (ids := untrained_tokens.find(start, config, self._encoder.template, [self._seen], True)):
            config = untrained_tokens.trained_too(start, config, ids)
        self._blueprint = finetune.blueprint_for(start, config, self._survey()).with_fitted_base(
            settings, machine, None, None
        )
        self._free, self._memory_plans = (
            machines.free_memory(machine.device),
            dict[StepShape, tuple[int, int, bool, bool]](),
        )
        self._plan_memory(machine, [self._seen.at(0)])
        if machine.precision == "fp8":
            fp8.check_fits(self._blueprint.meta_model)
        decoder = self._blueprint.build(settings, machine)
        self._writer = self._blueprint.writer(decoder, setup.storage_for(settings, machine).dtype)
        super().__init__(decoder, self._objective, machine, length, setup.optimizer_config(self._settings))
        self._blueprint.fill(self, settings.seed)
        self._objective.begin(self, None)
        self._has_rows, self._told, self._saved = False, set[str](), set[Path]()

    def _probe(self) -> Dataset:
        source = _GivenRows("a plain exchange", (), given=[Row({"messages": list(_PROBE)}, "a plain exchange")])
        plain = copy.copy(self._encoder)
        plain.columns, plain.limit, plain.template = Columns(), self._start.spec.max_length, self._encoder.template
        return plain.encode(source, Tally())

    def _survey(self) -> Survey:
        seen, source = self._seen, Source(self._seen.name, ())
        return reading.survey_of(self._objective, self._start, self._encoder, [source], [seen], seen.longest, Tally())

    def _plan_memory(self, machine: Machine, examples: Sequence[Group]) -> tuple[int, int, bool, bool]:
        """As a run does, but for each size of batch: the tokens of a micro-batch, those that there is room to keep
        beside it, whether blocks are recomputed, and whether rows share prefixes."""
        settings, objective, model, free = self._settings, self._objective, self._blueprint.meta_model, self._free
        length = max(self._start.length(settings.seq_len), cutting.rounded_up(self._seen.longest))
        count = math.ceil(len(examples) / machine.processes.size) * objective.groups_per_example
        shape = StepShape(examples=count, max_length=min(length, self._encoder.limit), uniform=False)
        if shape not in self._memory_plans:
            shares = settings.share_starts and not machines.why_no_sharing(model, machine, shape.max_length)
            mean_length = sum(example.length for example in examples) / len(examples)
            extra_bytes = objective.extra_bytes(model, len(examples), mean_length)
            estimate = setup.estimate_for(settings, machine, model, shape.max_length, free, shape, extra_bytes)
            share = setup.computed_share([examples]) if shares and not objective.new_tokens else 1
            tokens = settings.pass_tokens or setup.pass_tokens_for(estimate, shape, objective, mean_length, free, share)
            largest = max(tokens, objective.rows_per_group * shape.max_length)
            memory.check_fits(estimate, shape.max_length, largest, free, could_freeze=not estimate.frozen)
            self._memory_plans[shape] = tokens, estimate.spare_tokens(largest, free), estimate.recompute, shares
        return self._memory_plans[shape]

    def _read(self, objective: Objective, rows: Sequence[Any]) -> Dataset:
        encoder, tally, settings = self._encoder, Tally(), self._settings
        places = [f"rows[{index}]" for index in range(len(rows))]
        given = [
            row_of(json.loads(python_data.as_json(*pair)).items(), pair[1]) for pair in zip(rows, places, strict=True)
        ]
        source = _GivenRows("rows", (), given=given)
        encoder.columns = dataclasses.replace(encoder.columns, passes_others_on=objective.reads_other_columns)
        dataset = objective.read(encoder, source, tally)
        if not self._has_rows and reading.fit_template(objective, encoder, [dataset]):
            dataset = objective.read(encoder, source, tally := Tally())
        if dataset.cut and not (settings.seq_len or settings.allow_cuts):
            cutting.check_few_are_cut(cuts_of([dataset]), encoder.limit, encoder.limit, False, False)
        audit.show_tally(Tally({text: count for text, count in tally.items() if text not in self._told}))
        self._told.update(+tally)
        if self._has_rows:
            dataset.remember(self._seen)
        self._seen, self._has_rows = dataset, True
        return dataset

    def forward_backward(self, rows: Iterable[Mapping[str, Any]] | Table, loss: Loss | None = None) -> Result:  # type: ignore[override]
        """Adds the gradient of the rows' loss to those since the last `step`.

        `loss(logprobs, rows)` gets a 1-D tensor for each row, with the log-probabilities of its scored tokens, and
        returns one number. Without it, the loss is the objective's: by default, the mean cross-entropy.
        """
        items = python_data.rows_of(rows, "rows")
        items = [] if isinstance(items, str | Mapping) or not isinstance(items, Iterable) else list(items)
        if not items or not all(isinstance(item, Mapping) for item in items):
            raise UserError(f"rows is {rows!r:.60}. Give a list of one or more dicts, or a table.")
        objective = self._objective
        loss = loss or (objective.loss.function if isinstance(objective, CustomLoss) else None)
        if loss is not None and not callable(loss):
            raise UserError(f"loss is {loss!r:.60}, and must be a function of logprobs and rows.")
        reader = (
            _Numbered(self._settings, reads_other_columns=bool(loss))
            if loss or objective.teaches_responses
            else objective
        )
        examples = list(examples_of([dataset := self._read(reader, items)]))
        plan = self._plan_memory(self.machine, examples)
        self.pass_tokens, self.kept_tokens, self.model.recompute, self.shares_prefixes = plan

        def by_row(log_probs: list[Tensor]) -> list[Tensor]:
            if reader is objective:
                return []
            parts = {f"rows[{index}]": [torch.empty(0)] for index in range(len(items))}
            for example, values in zip(examples, log_probs, strict=True):
                parts[example.details].append(values)
            return list(map(torch.cat, parts.values()))

        if loss:
            name = getattr(loss, "__name__", "function")
            batch = self.prepare(self.processes.share(examples))
            batch = batch._replace(loss=lambda log_probs: checked_loss(loss(by_row(log_probs), items), name))
        else:
            objective.fit([dataset], DataSize(), self._start.tokenizer, self._start.stop_tokens(self._encoder.template))
            batch = objective.prepare(self, examples)
        super().forward_backward(batch)
        metrics, log_probs = self.result(batch)
        return Result(metrics["loss"], by_row(log_probs), metrics)

    def step(self, lr: float | None = None) -> float:  # type: ignore[override]
        """Clips the gradients and updates the weights. Returns the gradients' norm before clipping."""
        if not self.has_gradients:
            raise UserError("there are no gradients to take a step with. Call forward_backward first.")
        rate = self._settings.lr if lr is None else float(lr)
        super().step(validation.checked(rate, validation.NonNegativeFloat, "lr"))
        grad_norm, skipped = self.read()["grad_norm"], self.state.skipped_in_a_row
        if skipped >= MOST_SKIPPED_IN_A_ROW:
            raise UserError(
                f"the loss or gradient was not finite {skipped} steps in a row. Check the loss, or lower lr."
            )
        if skipped:
            console.say(f"warning: step {self.state.step:,} is skipped: the loss or gradient is not finite.")
        return grad_norm

    def generate_all(
        self, prompts: Iterable[api.Prompt | Mapping[str, Any]] | Table, **sampling: "Unpack[SamplingKeywords]"
    ) -> list[str | None]:
        """As `Model.generate_all`, with the weights as they are now."""
        if self.machine.shards:
            raise UserError("a sharded model cannot write. Leave out shard, or load what save() wrote.")
        start, survey, template = self._start, self._survey(), self._encoder.template
        used = template if survey.template else generate.template_for(Generate(model=start.name), start)
        own = finetune.live_generator(self._settings, self.machine, start, used, survey, self.model)
        return api.Model(own, Generate(model=start.name)).generate_all(prompts, **sampling)

    def save(self, folder: Name) -> Path:
        """Writes what a run's final/ holds. A model that is there from before is kept under another name."""
        path, start = Path(folder).expanduser().absolute(), self._start
        if path.resolve() == start.base_folder.resolve() or (path / run_record.FILE).exists():
            raise UserError(
                f"{folder} holds a run, or the model that this trainer started from. Choose another folder."
            )
        blueprint = finetune.blueprint_for(start, self._blueprint.adapter_config, self._survey())
        blueprint = dataclasses.replace(blueprint, input_squares=self._blueprint.input_squares)
        records = self._writer.json_files | {"generation_config.json": blueprint.generation}
        writer = dataclasses.replace(self._writer, json_files=records, save_extras=blueprint.save_extras)
        settings = {name: value for name, value in vars(self._settings).items() if name not in ONLY_FOR_RUNS}
        summary = results.summary_of(self._blueprint, self, settings | {"precision": self.machine.precision})

        def write(weights: Mapping[str, RowSource]) -> None:
            if (
                not (path / hub.INFO_FILE).is_file()
                and os.path.lexists(path)
                and (path.is_file() or any(path.iterdir()))
            ):
                raise UserError(f"{folder} holds files that nanotrain did not write. Choose another folder.")
            with files.writing_alone(path), files.atomic(path) as partial:
                partial.mkdir()
                writer.save(partial, weights)
                card.write(partial, summary | {"sources": [], "own_flags": []}, start.base_name)
                earlier = files.set_aside(path, "earlier") if (path / hub.INFO_FILE).is_file() else None
            if earlier and path in self._saved:
                overwrite.remove_model(earlier)
            elif earlier:
                console.note(f"the model that was in {folder} is now in {earlier}")
            self._saved.add(path)

        streaming.on_main(self.processes, self.parameters, write)
        return Path(folder)
