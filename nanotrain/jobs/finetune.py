"""From a model and examples to an adapter folder or a model folder."""

import datetime
from collections.abc import Sequence

import numpy as np

from nanotrain.common import console
from nanotrain.config import defaults
from nanotrain.config.settings import Finetune
from nanotrain.data import Tally, cutting, row_table, splits
from nanotrain.data.documents import QUOTED_SPECIAL
from nanotrain.formats import lora_setup, pretrained
from nanotrain.inference import generator, sampling
from nanotrain.jobs.evaluate import columns_of, row_encoder
from nanotrain.model import Decoder
from nanotrain.run import audit, report
from nanotrain.run.session import Session
from nanotrain.run.task import Task
from nanotrain.run.trained_rows import with_untrained_tokens
from nanotrain.train.objectives import Objective, sft


def run(settings: Finetune, listeners: Sequence[report.Listener] = (), objective: Objective | None = None) -> None:
    session, tally = Session(settings, columns_of(settings), listeners), Tally()
    name = settings.model if settings.lora else session.starting_weights(settings.model)
    start = pretrained.Pretrained(name, settings.revision)
    start.spec.check_trainable()
    lora_flags = {name: getattr(settings, name) for name in lora_setup.PEFT_KEYS}
    config = lora_setup.adapter_config(start, settings.lora, lora_flags)
    choices = defaults.for_finetuning(settings, start.length(settings.seq_len), lora_setup.as_flags(config))

    with session.open_folder("adapter" if config else "model") as folder:
        today = datetime.date.fromisoformat(folder.choose("date", datetime.date.today().isoformat()))
        encoder = row_encoder(settings, start, choices.seq_len, today, asks=not folder.stored)
        with folder.reading_again():
            tables = [encoder.encode(source, tally) for source in session.sources]
            eval_tables = [encoder.encode(source, tally) for source in session.eval_sources]
        is_allowed = settings.allow_cuts or bool(folder.stored)
        limits = choices.seq_len, start.spec.max_length
        cutting.check_few_are_cut(row_table.cuts_of(tables), *limits, bool(settings.seq_len), is_allowed)
        if 2 * tally[QUOTED_SPECIAL] > sum(table.read for table in [*tables, *eval_tables]):
            console.say(
                "warning: most rows hold special-token strings, and the model will learn to spell them out. If they "
                "are meant as tokens, such as those that you added, start again with --parse-special-tokens."
            )
        template = encoder.template if any(table.templated for table in tables) else None
        if not template and settings.template != "auto" and encoder.template.kind != "none":
            console.note("the rows are plain text, so the template is not used")
        stop, trained = start.stop_tokens(template), "all weights"
        if config:
            config = with_untrained_tokens(session, folder, config, start, template, tables, choices.seq_len)
            trained = f"LoRA of rank {choices.lora['lora_rank']} on {' '.join(choices.lora['lora_targets'])}"

        def sample(model: Decoder) -> str:
            ids = generator.prompt_ids(start.tokenizer, template, [{"role": "user", "content": settings.sample_prompt}])
            most = min(60, start.spec.max_length - len(ids))
            answer = generator.continuation(model, start.tokenizer, ids, most, stop, sampling.Sampler())
            return f"> {settings.sample_prompt}\n{''.join(answer)}"

        task = Task(
            choices=choices,
            objective=objective or sft.SFT(),
            spec=start.spec,
            start=start,
            adapter_config=config,
            tokenizer=start.tokenizer,
            template=template,
            generation=start.generation | {"eos_token_id": stop if len(stop) > 1 else stop[0]},
            loader=splits.row_loader(tables, eval_tables, settings.eval_fraction, settings.seed, tally),
            shares_starts=settings.share_starts,
            keeps_best=True,
            sample=sample if settings.sample_prompt else None,
            lengths=np.concatenate([table.lengths for table in tables]),
            tally=tally,
            description={
                "Model": f"{start.name} ({start.spec.model_type}), {trained}",
                "Read": console.listing([audit.describe_rows(table) for table in tables]),
                **audit.describe_files(session.sources, session.eval_sources),
                "Loss": f"on responses, in {template.origin}" if template else "on all of the text",
            },
            counts=row_table.counts(tables, tally),
        )
        contents = {
            "content.examples": row_table.content_of(tables),
            "content.eval_data": row_table.content_of(eval_tables),
        }
        folder.expect(session.identity(choices) | contents, settings.extend, settings.allow_new_data)
        session.train(folder, task)
