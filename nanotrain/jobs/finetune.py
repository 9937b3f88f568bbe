"""From a model and examples to an adapter folder or a model folder."""

import copy
import dataclasses
import datetime
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nanotrain.common import UserError, console
from nanotrain.config.defaults import BATCH_SIZE, DataSize
from nanotrain.config.settings import Finetune
from nanotrain.data import Tally, Template
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.datasets import dataset
from nanotrain.data.datasets.dataset import LEAST_HELD_OUT, Dataset
from nanotrain.formats.hf import lora_setup, untrained_tokens
from nanotrain.formats.hf.adapter_config import AdapterConfig
from nanotrain.formats.hf.classifier import Classifier
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.inference import generator, sampling
from nanotrain.jobs import classifying, concluding, distilling, prompting, reading, replay
from nanotrain.model import Decoder
from nanotrain.run import overwrite, report, setup, stored_rows
from nanotrain.run.blueprint import Blueprint
from nanotrain.run.checkpoints import saved_adapter
from nanotrain.run.job import Data, Job
from nanotrain.run.session import Session
from nanotrain.run.stored_rows import Rows, Survey
from nanotrain.train import objectives
from nanotrain.train.machine import Machine
from nanotrain.train.objectives import Functions, Objective
from nanotrain.train.objectives.classify import Classify


def adapter_for(settings: Finetune, start: Pretrained) -> AdapterConfig | None:
    start.check_is_all_text()
    flags = {name: getattr(settings, name) for name in lora_setup.PEFT_KEYS}
    return lora_setup.adapter_config(start, settings.lora, flags)


def with_defaults(
    objective: Objective, start: Pretrained, config: AdapterConfig | None, size: DataSize, is_new: bool
) -> tuple[Finetune, AdapterConfig | None]:
    """The objective's settings with nothing left open, and the adapter with its dropout."""
    lora = lora_setup.as_flags(config)
    given: dict[str, Any] = vars(objective.settings) | lora | ({} if objective.uses_dropout else {"lora_dropout": None})
    usual = {"batch_size": BATCH_SIZE, "optimizer": "adamw"}
    usual |= objective.defaults(size, start.spec.config.hidden_size, lora, is_new)
    given |= {name: value for name, value in usual.items() if given[name] is None}
    settings = Finetune(**given)
    return settings, config and config.changed(lora_dropout=settings.lora_dropout)


def blueprint_for(start: Pretrained, config: AdapterConfig | None, survey: Survey) -> Blueprint:
    return Blueprint(
        spec=start.spec,
        start=start,
        adapter_config=config,
        tokenizer=start.tokenizer,
        templates=survey.saved_templates,
        info=survey.info,
        generation=start.generation | {"eos_token_id": survey.stop if len(survey.stop) > 1 else survey.stop[0]},
    )


def _with_untrained_tokens(
    session: Session, blueprint: Blueprint, template: Template | None, datasets: Sequence[Dataset]
) -> Blueprint:
    """A run that has saved keeps the rows that it trains. A dry run asks the tokenizer alone."""
    start, config, folder = blueprint.start, blueprint.adapter_config, session.folder
    if not start or not config:
        return blueprint
    if isinstance(start, Classifier):
        config = start.adapted(config, classifying.commonest_tokens(datasets))
    if saved := saved_adapter(folder.path, folder.final) if folder.stored else None:
        listed = AdapterConfig.read(saved, str(saved)).json.get("trainable_token_indices")
        config = config.changed(trainable_token_indices=listed) if listed else config
    if isinstance(start, Classifier):
        return dataclasses.replace(blueprint, adapter_config=config)
    reads_weights = not saved and not session.settings.dry_run
    if reads_weights:
        session.check_could_fit(blueprint.meta_model, blueprint.info.seq_len or 1)
    ids = session.processes.on_main(
        functools.partial(untrained_tokens.find, start, config, template, datasets, reads_weights)
    )
    if ids and saved:
        finding = untrained_tokens.described(start, ids)
        console.say(f"warning: {finding}, and this run keeps their rows frozen, as it began. A new --out trains them.")
    elif ids:
        config = untrained_tokens.trained_too(start, config, ids)
    return dataclasses.replace(blueprint, adapter_config=config)


def _sample(settings: Finetune, start: Pretrained, template: Template | None, survey: Survey, model: Decoder) -> str:
    asked = Conversation([{"role": "user", "content": settings.sample_prompt}]).with_system(survey.info.system)
    form = prompting.columns_of(settings, start.info).prompt_format
    asked = asked.formatted(form) if form and len(form.columns) == 1 else asked
    ids = generator.prompt_ids(start.tokenizer, template, asked)
    most = min(60, start.spec.max_length - len(ids))
    completion = sampling.Completion(ids, most, survey.stop, sampling.Sampler())
    answer = generator.continuation(model, start.tokenizer, completion)
    return f"> {settings.sample_prompt}\n{''.join(answer)}"


def live_generator(
    settings: Finetune, machine: Machine, start: Pretrained, template: Template | None, survey: Survey, model: Decoder
) -> generator.Generator:
    """For a model that is being trained."""
    start = copy.copy(start)
    start.info, storage = survey.info, setup.storage_for(settings, machine)
    return generator.Generator(start, machine.device, storage, template, survey.info.parse_special_tokens, model)


def _rows(
    session: Session, start: Pretrained, today: datetime.date, functions: Functions, answer_rows: Callable[[], None]
) -> tuple[Objective, Rows, bool]:
    """The run's own rows, or else those of its sources. Last comes whether they are yet to be stored."""
    settings, folder, inputs = session.settings, session.folder, session.inputs
    assert isinstance(settings, Finetune)
    columns, length = prompting.columns_of(settings, start.info), start.length(settings.seq_len)
    if (
        inputs.are_stored
        and folder.stored
        and (rows := stored_rows.read_rows(folder.path, folder.stored, start.tokenizer))
    ):
        return objectives.choose(settings, (), columns, functions, length), rows, False
    encoder = prompting.row_encoder(settings, start, folder.choose("window", length), today, inputs.asks)
    with folder.reading_again():
        answer_rows()
        objective = objectives.choose(settings, inputs.sources, encoder.columns, functions, length)
        rows = reading.read(objective, start, encoder, inputs.sources, inputs.eval_sources)
    original = start.original if isinstance(start, Classifier) else start
    rows = replay.with_old_rows(rows, objective, original, start.tokenizer)
    return objective, rows, stored_rows.with_plain_details(rows.training + rows.held_out)


def run(settings: Finetune, listeners: Sequence[report.Listener] = (), functions: Functions | None = None) -> None:
    session = Session(settings, prompting.columns_of(settings), listeners)
    start = Pretrained(settings.model if settings.lora else session.starting_weights(settings.model), session.revision)
    session.accept(start.spec, start)
    if classifying.is_classifier(start) and not settings.classify:
        raise UserError(f"{start.name} is a classifier. Add --classify to go on from it.")
    config = None if settings.classify else adapter_for(settings, start)

    with session.open_folder("adapter" if config else "model") as folder:
        teacher, original = distilling.teacher_of(session), start

        def answer_rows() -> None:
            if teacher:
                distilling.answer_rows(session, teacher, original)

        if settings.classify:
            if "labels" not in folder.chosen:
                answer_rows()
            start = classifying.classifier_for(session, start)
            config = adapter_for(settings, start)
        today = datetime.date.fromisoformat(folder.choose("date", datetime.date.today().isoformat()))
        objective, rows, must_store = _rows(session, start, today, functions or {}, answer_rows)
        training, held_out, survey = rows
        if teacher:
            objective.learn_from(teacher)
        if teacher and must_store:
            if isinstance(start, Classifier):
                distilling.check_labels(teacher.start, start.labels)
            distilling.check_vocabulary(teacher.start, start.tokenizer)
            distilling.check_prompting(teacher.start, survey.info)
        if isinstance(objective, Classify) and isinstance(start, Classifier):
            objective.label_ids, objective.names = start.label_ids, classifying.name_rows(start, survey.info.system)
        tally, scores_overlap = Tally(survey.tally), folder.chosen.get("scores_overlap", False)
        division = settings.eval_fraction, settings.seed, tally, scores_overlap
        loader = dataset.row_loader(training, held_out, *division, folder.choose("least_held_out", LEAST_HELD_OUT))
        scored = sum(d.scored.tobytes().count(1) for d in training)
        size = DataSize(loader.epoch, scored, survey.is_exact, survey.is_short, has_old_rows=not training[-1].keys)
        objective.fit(training + held_out, size, start.tokenizer, survey.stop)
        settings, config = with_defaults(objective, start, config, size, is_new=not folder.stored)
        session.settle(dataclasses.replace(settings, seq_len=survey.info.seq_len), rows.identity | objective.identity)
        if objective.has_reference and session.has_start:  # for evaluate, from any folder
            folder.chosen["reference"] = str(start.folder.resolve()) if Path(start.name).is_dir() else start.name

        if survey.info.labels and objective.name == "sft" and not folder.stored and not size.has_old_rows:
            console.note("the responses are labels, which --classify learns many times as fast")

        def store(run: Path) -> None:
            if must_store:
                stored_rows.write_rows(run, rows, start.tokenizer)
            if isinstance(start, Classifier) and not (folder.stored and Path(start.reference).exists()):
                start.save()
            stored_rows.add_prompts(run, dataset.prompt_keys_of(training), start)

        trained = f"LoRA of rank {settings.lora_rank} on {' '.join(settings.lora_targets)}" if config else "all weights"
        trained += f", in its first {start.layers} layers" if isinstance(start, Classifier) else ""
        data = Data(
            loader=loader,
            lengths=np.concatenate([d.row_lengths for d in training]),
            tally=tally,
            description={"Model": f"{start.name} ({start.spec.model_type}), {trained}"}
            | ({"Teacher": teacher.name} if teacher else {})
            | survey.description
            | objective.describe(),
            counts=survey.counts,
            store=store,
        )
        template = reading.template_of(survey, start, today)
        blueprint = _with_untrained_tokens(session, blueprint_for(start, config, survey), template, training)
        sample = functools.partial(_sample, settings, start, template, survey) if settings.sample_prompt else None

        def conclude(model: Decoder, rows: int, result: Path) -> dict[str, str]:
            live = live_generator(settings, session.machine, start, template, survey, model)
            return concluding.conclude(session, live, loader, rows, result)

        job = Job(blueprint, objective, data, sample)
        if objective.teaches_responses and template and survey.is_exact:
            on_labels = ((overwrite.SUSPECTS,), concluding.TIME_SHARE) if survey.info.labels else ()
            job = Job(blueprint, objective, data, sample, conclude, *on_labels)
        session.train(job)
