"""From a model and examples to an adapter folder or a model folder."""

import dataclasses
import datetime
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nanotrain.common import console
from nanotrain.config import defaults
from nanotrain.config.settings import Finetune
from nanotrain.data import Tally
from nanotrain.data.chat import cutting
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.datasets import row_table, splits
from nanotrain.data.datasets.responses import Responses
from nanotrain.data.datasets.row_table import Rows
from nanotrain.data.datasets.rows import RowEncoder
from nanotrain.formats.hf import lora_setup, pretrained
from nanotrain.inference import generator, sampling
from nanotrain.jobs import objective as objectives
from nanotrain.jobs import prompting
from nanotrain.model import Decoder
from nanotrain.run import audit, report, trained_prompts
from nanotrain.run.session import Session
from nanotrain.run.task import Task
from nanotrain.run.trained_rows import with_untrained_tokens
from nanotrain.train import rewards
from nanotrain.train.objectives import Objective


def _read(
    session: Session, flags: Mapping[str, Any], functions: Sequence[rewards.Reward], encoder: RowEncoder
) -> tuple[list[Rows], list[Rows], Tally]:
    """The training and the held-out rows. They are read again if they show that the template should think, or not."""
    encode, tally = objectives.reader(flags, functions, encoder), Tally()
    tables = [encode(source, tally) for source in session.sources]
    sets_style = flags["objective"] == "sft" and any(table.templated for table in tables)
    if sets_style and (fitted := encoder.template.fitted_to_responses()):
        console.note(f"the template's thinking is switched {'on' if fitted.thinks else 'off'}, to suit the responses")
        encoder.template = fitted
        encode, tally = objectives.reader(flags, functions, encoder), Tally()
        tables = [encode(source, tally) for source in session.sources]
    return tables, [encode(source, tally) for source in session.eval_sources], tally


def run(
    settings: Finetune,
    listeners: Sequence[report.Listener] = (),
    objective: Objective | None = None,
    reward_functions: Mapping[str, rewards.Function] | None = None,
) -> None:
    session = Session(settings, prompting.columns_of(settings), listeners)
    functions = rewards.load(settings.reward, reward_functions or {})
    name = settings.model if settings.lora else session.starting_weights(settings.model)
    start = pretrained.Pretrained(name, session.revision)
    start.spec.check_trainable()
    start.check_is_all_text()
    session.fit_precision(start.spec)
    session.check_overwrite_spares(start)
    lora_flags = {name: getattr(settings, name) for name in lora_setup.PEFT_KEYS}
    config = lora_setup.adapter_config(start, settings.lora, lora_flags)
    seq_len = start.length(settings.seq_len)

    with session.open_folder("adapter" if config else "model") as folder:
        today = datetime.date.fromisoformat(folder.choose("date", datetime.date.today().isoformat()))
        encoder = prompting.row_encoder(settings, start, folder.choose("window", seq_len), today, session.asks)
        with folder.reading_again():
            kind = objectives.choose(settings, session.sources, encoder.columns)
            flags = defaults.for_objective(settings, kind, seq_len)
            tables, eval_tables, tally = _read(session, flags, functions, encoder)
        responses = Responses.joined(table.responses for table in tables)
        notes = prompting.notes_of(encoder, tables, responses.labels if kind == "sft" else start.notes.labels)
        longest = max(flags.get("max_new_tokens", 0), *(table.longest_response for table in tables))
        all_tables = [*tables, *eval_tables]
        if session.asks:
            prompting.check_flags_apply(settings, tables)
            for table in tables if kind == "sft" else ():
                prompting.check_prompts_differ(table, encoder.columns)
            prompting.check_is_meant(settings, start, sum(table.read for table in all_tables), tally)
        limits, is_allowed = (encoder.limit, start.spec.max_length), settings.allow_cuts or not session.asks
        cutting.check_few_are_cut(row_table.cuts_of(tables), *limits, bool(settings.seq_len), is_allowed)
        seq_len = min(encoder.limit, max(seq_len, cutting.rounded_up(max(table.longest for table in all_tables))))
        template = encoder.template if any(table.templated for table in tables) else None
        reasons = bool(template and template.has_met_reasoning) if kind == "sft" else start.notes.reasons
        notes = dataclasses.replace(notes, longest_response=max(longest, start.notes.longest_response), reasons=reasons)
        if not template and settings.template != "auto" and encoder.template.kind != "none":
            console.note("the rows are plain text, so the template is not used")
        scores_overlap = folder.choose("scores_overlap", bool(folder.stored))  # as runs did that lack the key
        loader = splits.row_loader(tables, eval_tables, settings.eval_fraction, settings.seed, tally, scores_overlap)
        size = defaults.DataSize(loader.epoch, sum(table.scored.count(1) for table in tables), responses.are_exact)
        width, lora = start.spec.config.hidden_size, lora_setup.as_flags(config)
        choices = defaults.for_finetuning(settings, seq_len, width, lora, size, not folder.stored, kind)
        session.settle_step(folder, choices)
        stop, trained = start.stop_tokens(template), "all weights"
        if config:
            config = config.changed(lora_dropout=choices.lora["lora_dropout"])
            config = with_untrained_tokens(session, folder, config, start, template, tables, choices.seq_len)
            trained = f"LoRA of rank {choices.lora['lora_rank']} on {' '.join(choices.lora['lora_targets'])}"

        def sample(model: Decoder) -> str:
            asked = Conversation([{"role": "user", "content": settings.sample_prompt}]).with_system(notes.system)
            form = encoder.columns.prompt_format
            asked = asked.formatted(form) if form and len(form.columns) == 1 else asked
            ids = generator.prompt_ids(start.tokenizer, template, asked)
            most = min(60, start.spec.max_length - len(ids))
            answer = generator.continuation(model, start.tokenizer, ids, most, stop, sampling.Sampler())
            return f"> {settings.sample_prompt}\n{''.join(answer)}"

        built = objectives.build(choices.objective, functions, all_tables, responses, encoder, stop, settings.seed)
        named = {"reward_names": [reward.name for reward in functions]} if functions else {}
        if kind == "dpo" and session.has_start:  # for evaluate, from any folder
            folder.chosen["reference"] = str(start.folder.resolve()) if Path(start.name).is_dir() else start.name
        task = Task(
            choices=choices,
            objective=objective or built,
            spec=start.spec,
            start=start,
            adapter_config=config,
            tokenizer=start.tokenizer,
            template=template,
            notes=notes,
            prompt_keys=trained_prompts.keys_of(tables),
            generation=start.generation | {"eos_token_id": stop if len(stop) > 1 else stop[0]},
            loader=loader,
            shares_starts=settings.share_starts,
            keeps_best=True,
            sample=sample if settings.sample_prompt else None,
            lengths=np.concatenate([table.row_lengths for table in tables]),
            tally=tally,
            description={
                "Model": f"{start.name} ({start.spec.model_type}), {trained}",
                "Read": console.listing([audit.describe_rows(table) for table in tables]),
                **audit.describe_files(session.sources, session.eval_sources),
                "Loss": f"on responses, in {template.origin}" if template else "on all of the text",
                **objectives.describe(built),
                **audit.describe_prompts(notes),
            },
            counts=row_table.counts(tables, tally) | named,
        )
        contents = {
            "content.examples": row_table.content_of(tables),
            "content.eval_data": row_table.content_of(eval_tables),
        }
        folder.expect(session.identity(choices) | contents | named, settings.extend, settings.allow_new_data)
        if functions:
            folder.expect_rewards([reward.code for reward in functions])
        session.train(folder, task)
