"""From a model and examples to an adapter folder or a model folder."""

import datetime
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanotrain import console
from nanotrain.data import rows as rows_module
from nanotrain.data.fields import Columns
from nanotrain.data.readers.row import Tally
from nanotrain.data.rows import RowEncoder, Rows
from nanotrain.data.sources import check_has_columns
from nanotrain.data.splits import row_loader
from nanotrain.data.templates import Template
from nanotrain.errors import UserError
from nanotrain.files import fingerprint
from nanotrain.jobs.pretrained import Pretrained, write_notes
from nanotrain.jobs.speaker import continuation, prompt_ids
from nanotrain.jobs.training import Job
from nanotrain.jobs.work import Work
from nanotrain.model import folder, lora
from nanotrain.model.adapter import AdapterConfig, AdapterWriter, target_names
from nanotrain.model.decoder import Decoder
from nanotrain.model.sampling import Sampler
from nanotrain.settings import Finetune, flag
from nanotrain.train.checkpoints import Saver
from nanotrain.train.report import Listener

_PEFT_KEYS = {"lora_rank": "r", "lora_alpha": "lora_alpha", "lora_dropout": "lora_dropout", "rslora": "use_rslora"}


def _adapter_config(settings: Finetune, start: Pretrained) -> AdapterConfig | None:
    """Also fills in the LoRA settings that were left open."""
    given = {name: getattr(settings, name) for name in (*_PEFT_KEYS, "lora_targets")}
    given = {name: value for name, value in given.items() if value not in (None, ()) and value is not False}
    if not settings.lora:
        if given or start.adapter:
            what = f"{flag(next(iter(given)))} is for LoRA" if given else f"{start.name} is an adapter"
            raise UserError(f"{what}, and without --lora all weights are trained. Add --lora.")
        return None
    if start.adapter:
        json: dict[str, Any] = {"r": 8, "lora_alpha": 8, "lora_dropout": 0.0, "use_rslora": False} | start.adapter.json
        json["lora_dropout"] = given.pop("lora_dropout", json["lora_dropout"])
        for name, value in given.items():
            own = json[_PEFT_KEYS.get(name, "target_modules")]
            if (set(value) != set(own)) if name == "lora_targets" else value != own:
                raise UserError(f"{start.name} has {flag(name)} {own}, which cannot change. Leave the flag out.")
    else:
        rank = settings.lora_rank or 16
        alpha = settings.lora_alpha or 2 * rank
        wanted = [name for names in settings.lora_targets for name in names.split(",") if name]
        json = AdapterConfig.new(
            start.reference,
            start.revision,
            target_names(folder.on_meta(start.spec), start.spec.family, wanted),
            r=rank,
            lora_alpha=int(alpha) if alpha % 1 == 0 else alpha,
            lora_dropout=given.get("lora_dropout", 0.05),
            use_rslora=settings.rslora,
        ).json
    for name, key in _PEFT_KEYS.items():
        setattr(settings, name, json[key])
    targets = json.get("target_modules") or ()
    settings.lora_targets = (targets,) if isinstance(targets, str) else tuple(sorted(targets))
    return AdapterConfig(json, start.name)


def _unseen_tokens(start: Pretrained, template: Template | None, tables: Sequence[Rows]) -> list[int]:
    """A model that does not know the template's end token as its own was not trained on that template, nor one
    without a template on any. The rows of those special tokens carry no meaning, and LoRA cannot give them one."""
    formatted_by_user = not template or template.kind == "none"
    if start.tokenizer.chat_template if formatted_by_user else template and template.end in start.end_tokens:
        return []
    special = sorted(set(start.tokenizer.special.values()) - {*start.end_tokens, *start.tokenizer.begin})
    used = sum(np.isin(special, np.frombuffer(table.tokens, np.uint32)) for table in tables)
    return [special[index] for index in np.flatnonzero(used)]


def _contents(tables: Sequence[Rows]) -> str:
    return fingerprint([(hashlib.sha256(table.hashes).hexdigest(), table.source.weight) for table in tables])


def _counts(tables: Sequence[Rows], tally: Tally) -> dict[str, Any]:
    cuts = (rows_module.LOST_EXCHANGES, rows_module.LOST_PROMPT, rows_module.LOST_TAIL)
    return {
        "sources": [
            {"name": t.source.name, "rows": t.read, "fields": t.forms, "tokens": len(t.tokens)} for t in tables
        ],
        "rows_read": sum(table.read for table in tables),
        "rows_dropped": sum(table.dropped for table in tables),
        "rows_truncated": dict(zip(("exchanges", "prompt", "tail"), map(tally.__getitem__, cuts), strict=True)),
    }


def _described(table: Rows) -> str:
    unused = f"; not used: {', '.join(sorted(table.unused)):.200}" if table.unused else ""
    return console.printable(f"{table.source.name}: {table.read:,} rows of {', '.join(table.forms)}{unused}")


def _work(
    job: Job, settings: Finetune, start: Pretrained, config: AdapterConfig | None, today: datetime.date
) -> tuple[Work, dict[str, Any]]:
    assert settings.seq_len
    tokenizer, family, tally = start.tokenizer, start.spec.family, Tally()
    columns = Columns(settings.text_column, settings.prompt_column, settings.response_column)
    check_has_columns(job.sources, columns.text, columns.prompt, columns.response)
    special = settings.parse_special_tokens
    encoder = RowEncoder(
        tokenizer, lambda: start.template(settings.template, today, special), columns, settings.seq_len, special
    )
    tables = [encoder.encode(source, tally) for source in job.sources]
    eval_tables = [encoder.encode(source, tally) for source in job.eval_sources]
    loader = row_loader(tables, eval_tables, settings.eval_fraction, settings.seed, tally)
    template = encoder.template if any(table.templated for table in tables) else None
    if not template and settings.template != "auto" and encoder.template.kind != "none":
        console.note("the rows are plain text, so the template is not used")
    ends = list(dict.fromkeys([*start.end_tokens, *([template.end] if template else [])]))
    generation = {**start.generation, "eos_token_id": ends if len(ends) > 1 else ends[0]}
    shape = folder.on_meta(start.spec)
    if config:
        if unseen := _unseen_tokens(start, template, tables):
            config = config.with_rows(shape, family, unseen)
            console.note(f"{start.name} never learned {tokenizer.decode(unseen)}, so their embeddings are trained too")
        config.apply(shape.requires_grad_(False), family, settings.seed)

    def build(device: torch.device) -> tuple[Decoder, Saver]:
        dtype = job.machine.dtype if settings.lora else job.machine.state_dtype
        model = start.load(device, dtype, settings.lora, settings.base_precision)
        if config and start.adapter:
            lora.train_rows(model, config.rows(model, family))
            lora.set_dropout(model, config.json["lora_dropout"])
        elif config:
            config.apply(model, family, settings.seed)
        writer = (
            AdapterWriter(model, family, config, generation)
            if config
            else folder.ModelWriter(model, start.spec, generation, dtype)
        )

        def save(path: Path, weights: Mapping[str, Tensor]) -> None:
            writer.save(path, weights)
            tokenizer.save(path, start.spec.max_length, template.for_transformers if template else None)
            kind = template.kind if template else start.notes.get("template")
            write_notes(path, kind, settings.seq_len, start.base_weights if config else None)

        return model, Saver(save, writer.weights_file, writer.layout)

    def sample(model: Decoder) -> str:
        ids = prompt_ids(tokenizer, template, [{"role": "user", "content": settings.sample_prompt or ""}])
        answer = continuation(model, tokenizer, ids, max(0, min(60, start.spec.max_length - len(ids))), ends, Sampler())
        return console.printable(f"> {settings.sample_prompt}\n{''.join(answer)}")

    trained = f"LoRA of rank {settings.lora_rank} on {' '.join(settings.lora_targets)}" if config else "all weights"
    read = list(map(_described, tables))
    description = {
        "Model": f"{start.name} ({start.spec.model_type}), {trained}",
        "Read": "\n".join(read[:20]) + f"\nand {len(read) - 20:,} more" * (len(read) > 20),
        "Loss": f"on responses, in {template.origin}" if template else "on all of the text",
    }
    sizes = {"train_rows": sum(p.count for p in loader.parts), "eval_rows": sum(p.count for p in loader.held_out)}
    lengths = [table.lengths for table in tables]
    shown = sample if settings.sample_prompt else None
    work = Work(
        shape,
        build,
        loader,
        tokenizer,
        tally,
        description,
        _counts(tables, tally) | sizes,
        shown,
        start.base_name,
        True,
        lengths,
    )
    contents = {
        "content.examples": _contents(tables),
        "content.eval_data": _contents(eval_tables),
    }
    return work, contents


def run(settings: Finetune, listeners: Sequence[Listener] = ()) -> None:
    job = Job(settings, listeners)
    own_weights = None if settings.lora else job.own_weights(settings.model)
    start = Pretrained(own_weights or settings.model, settings.revision)
    start.spec.check_trainable()
    settings.seq_len = start.length(settings.seq_len)
    settings.lr = settings.lr or (2e-4 if settings.lora else 2e-5)
    config = _adapter_config(settings, start)
    with job.folder() as run:
        today = datetime.date.fromisoformat(run.choose("date", datetime.date.today().isoformat()))
        work, contents = _work(job, settings, start, config, today)
        run.expect(job.identity() | contents, settings.extend)
        job.run(run, work, None if own_weights else start.content)
