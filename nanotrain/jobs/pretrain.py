"""From text to a model folder."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nanotrain import console
from nanotrain.data import readers
from nanotrain.data.corpus import Corpus, Tokenized, budgets
from nanotrain.data.readers.row import Tally
from nanotrain.data.sources import Source
from nanotrain.data.windows import window_loader
from nanotrain.errors import UserError
from nanotrain.files import fingerprint
from nanotrain.jobs import audit
from nanotrain.jobs.pretrained import write_notes
from nanotrain.jobs.shape import Shape, find_shape, is_shape
from nanotrain.jobs.speaker import continuation
from nanotrain.jobs.training import Job
from nanotrain.jobs.work import Work
from nanotrain.model import folder
from nanotrain.model.decoder import Decoder
from nanotrain.model.sampling import Sampler
from nanotrain.settings import Pretrain
from nanotrain.train import tuned
from nanotrain.train.checkpoints import Saver
from nanotrain.train.report import Listener

_DRY_RUN_HUB_TOKENS = 2_000_000


def _settle_defaults(settings: Pretrain, shape: Shape) -> None:
    config = shape.spec.config
    settings.seq_len = settings.seq_len or min(1024, shape.spec.max_length)
    if not shape.start and settings.seq_len > config.max_positions:
        shape.spec = shape.spec.changed(max_position_embeddings=settings.seq_len)
    shape.spec.check_length(settings.seq_len)
    shape.spec.check_trainable()
    if settings.optimizer == "muon" and not shape.start:
        tuned.settle(settings, config)
    settings.lr = settings.lr or (1e-4 if shape.start else round(min(3e-3, 0.4 / config.hidden_size), 5))


def _budgets(settings: Pretrain, sources: Sequence[Source], step_size: int) -> list[int | None]:
    """Files are read whole unless --data-tokens says otherwise. A Hub stream stops at what the run can use."""
    assert settings.seq_len
    if settings.data_tokens:
        limits = budgets(sources, settings.data_tokens)
    elif settings.minutes and not all(source.files for source in sources):
        raise UserError("with --minutes, nothing says how much of a Hub data set to read. Add --data-tokens.")
    else:
        step = step_size * settings.seq_len
        needed = (settings.steps or 0) * step or settings.tokens
        with_held_out = needed and math.ceil((needed + step) / (1 - (settings.eval_fraction or 0.01)))
        spare = 3 * settings.seq_len
        shares = zip(sources, budgets(sources, with_held_out), strict=True)
        limits = [budget + spare if budget and not source.files else None for source, budget in shares]
    if settings.dry_run and not all(source.files for source in sources):
        console.note(f"a dry run reads {_DRY_RUN_HUB_TOKENS:,} tokens of a Hub data set, so a real run repeats less")
        shares = zip(sources, limits, strict=True)
        limits = [n if source.files else min(n or _DRY_RUN_HUB_TOKENS, _DRY_RUN_HUB_TOKENS) for source, n in shares]
    return limits


def _described(part: Tokenized) -> str:
    formats = sorted({readers.format_of(path) for path in part.source.files[:100]})
    documents = "" if part.documents is None else f"{part.documents:,} document(s), "
    return f"{part.source.name}: {' and '.join(formats) or 'Hub'}, {documents}{part.count:,} tokens"


def _contents(sources: Sequence[Source]) -> str:
    return fingerprint([(source.fingerprint, source.weight, source.token_limit) for source in sources])


def _work(job: Job, settings: Pretrain, shape: Shape, prepared: Path, limits: list[int | None]) -> Work:
    assert settings.seq_len
    corpus = Corpus(prepared, settings.text_column, settings.parse_special_tokens, follows=not job.world.leads)
    tally, tokenizer = Tally(), shape.tokenizer(corpus, job.sources)
    parts = [corpus.tokenized(source, tokenizer, n, tally) for source, n in zip(job.sources, limits, strict=True)]
    eval_parts = [corpus.tokenized(source, tokenizer, None, tally) for source in job.eval_sources]
    lengths = audit.look_at_documents(parts, eval_parts, tokenizer, tally)
    loader = window_loader(parts, eval_parts, settings.seq_len, tokenizer.size, settings.eval_fraction, settings.seed)
    spec, generation = shape.spec, shape.start.generation if shape.start else {}
    if not shape.start:
        ids = {"bos_token_id": next(iter(tokenizer.begin), tokenizer.end), "eos_token_id": tokenizer.end}
        spec, generation = spec.changed(**ids, pad_token_id=None), ids | {"pad_token_id": tokenizer.end}

    def build(device: torch.device) -> tuple[Decoder, Saver]:
        dtype = job.machine.state_dtype
        if shape.start:
            model = shape.start.load(device, dtype, frozen=False)
        else:
            model = Decoder(spec.config)
            model.initialize(settings.seed)
            if settings.optimizer == "muon":
                tuned.rescale(model)
            model.to(device, dtype)
        writer = folder.ModelWriter(model, spec, generation, dtype)

        def save(path: Path, weights: Mapping[str, Tensor]) -> None:
            writer.save(path, weights)
            tokenizer.save(path, spec.max_length)
            write_notes(path, shape.start.notes.get("template") if shape.start else None, settings.seq_len)

        return model, Saver(save, writer.weights_file, writer.layout)

    def sample(model: Decoder) -> str:
        prompt = settings.sample_prompt or ""
        ids = tokenizer.begin + tokenizer.encode([prompt], [True])[0] if prompt else loader.at(0).tokens[:8].tolist()
        room = max(0, min(120, spec.max_length - len(ids)))
        new = continuation(model, tokenizer, ids, room, [tokenizer.end], Sampler(0.7, 40, seed=settings.seed))
        return console.printable(tokenizer.decode(ids[len(tokenizer.begin) :]) + "".join(new))

    config = spec.config
    description = {
        "Model": f"{spec.model_type} {f'from {shape.start.name}' if shape.start else 'from scratch'}: {config.layers} "
        f"layers, width {config.hidden_size}, vocabulary {config.vocab_size:,}, windows of {settings.seq_len:,}",
        "Read": "\n".join(map(_described, parts[:20])) + f"\nand {len(parts) - 20:,} more" * (len(parts) > 20),
    }
    counts = {
        "sources": [{"name": part.source.name, "documents": part.documents, "tokens": part.count} for part in parts],
        "train_rows": sum(part.count for part in loader.parts),
        "eval_rows": sum(part.count for part in loader.held_out),
    }
    base = shape.start.name if shape.start else None
    return Work(
        folder.on_meta(spec), build, loader, tokenizer, tally, description, counts, sample, base, False, [lengths]
    )


def run(settings: Pretrain, listeners: Sequence[Listener] = ()) -> None:
    job = Job(settings, listeners)
    own_weights = job.own_weights(settings.model) if not is_shape(settings) else None
    shape = find_shape(dataclasses.replace(settings, model=own_weights) if own_weights else settings, job.sources)
    _settle_defaults(settings, shape)
    with job.folder() as run:
        contents = {
            "content.data": _contents(job.sources),
            "content.eval_data": _contents(job.eval_sources),
            "content.has_start": bool(shape.start),
            "content.tokenizer": shape.given_tokenizer and shape.given_tokenizer.fingerprint,
        }
        keys = ("model_type", *shape.spec.family.keys, "rope_scaling")
        run.expect(job.identity() | contents | {f"model.{key}": shape.spec.json[key] for key in keys}, settings.extend)
        if not run.has_progress:
            job.check_could_fit(folder.on_meta(shape.spec))
        wanted = _budgets(settings, job.sources, job.step_size)
        if (limits := run.choose("budgets", wanted)) != wanted:
            console.say("warning: a Hub data set is read only as far as the run's first length needed, so it repeats.")
        work = job.world.leader_first(lambda: _work(job, settings, shape, run.path / "data", limits))
        sizes = [part.tokens for part in work.loader.parts]
        run.expect({"content.tokens": fingerprint([work.tokenizer.fingerprint, sizes])})
        job.run(run, work, shape.start.content if shape.start and not own_weights else None)
