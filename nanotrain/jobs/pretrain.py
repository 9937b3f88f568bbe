"""From text to a model folder."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from nanotrain.common import UserError, console, files
from nanotrain.config import defaults, recipes, run_record
from nanotrain.config.settings import Pretrain
from nanotrain.data import Tally
from nanotrain.data.corpus import corpus, token_file
from nanotrain.data.corpus.corpus import Corpus
from nanotrain.data.corpus.windows import USUAL_FRACTION, window_loader
from nanotrain.data.sources import Source, content_of
from nanotrain.data.tokenizer.tokenizer import tokenizer_in
from nanotrain.formats.hf.shape import Shape
from nanotrain.formats.hf.spec import Spec, parse_spec
from nanotrain.inference import generator, sampling
from nanotrain.jobs.prepare import find_shape, text_columns
from nanotrain.model import Decoder
from nanotrain.run import audit, moved_data, report
from nanotrain.run.checkpoints import newest_verified
from nanotrain.run.folder import RunFolder
from nanotrain.run.session import Session
from nanotrain.run.task import Task
from nanotrain.train.objectives.sft import SFT


def _stored_shape(out: Path, name: str) -> Spec | None:
    """A built-in shape may have changed since the run in `out` began with it."""
    record = run_record.read(out) if recipes.built_in_path(name) and run_record.has_saved(out) else None
    return parse_spec(record.shape, f"the run in {out}") if record and record.chosen.get("shape") == name else None


def _with_length(shape: Shape, given: int | None) -> tuple[Shape, int]:
    seq_len = given or min(defaults.SEQ_LEN, shape.spec.max_length)
    if not shape.start and seq_len > shape.spec.config.max_positions:
        shape = dataclasses.replace(shape, spec=shape.spec.changed(max_position_embeddings=seq_len))
    shape.spec.check_length(seq_len)
    return shape, seq_len


def _budgets(settings: Pretrain, sources: Sequence[Source], step_size: int, seq_len: int) -> list[int | None]:
    """Files are read whole unless --data-tokens says otherwise. A Hub stream stops at what the run can use."""
    if settings.data_tokens:
        limits = corpus.budgets(sources, settings.data_tokens)
    elif settings.minutes and not all(source.files for source in sources):
        raise UserError("with --minutes, nothing says how much of a Hub data set to read. Add --data-tokens.")
    else:
        step = step_size * seq_len
        trained = settings.steps * step if settings.steps else settings.tokens
        total = trained and math.ceil((trained + step) / (1 - (settings.eval_fraction or USUAL_FRACTION)))
        limits = corpus.stream_budgets(sources, total, spare=3 * seq_len)
    return corpus.dry_run_budgets(sources, limits) if settings.dry_run else limits


def _task(session: Session, settings: Pretrain, shape: Shape, choices: defaults.Choices, folder: RunFolder) -> Task:
    follows, tally = not session.processes.is_main, Tally()
    corpus = Corpus(folder.path / "data", settings.text_column, settings.parse_special_tokens, follows)
    tokenizer = shape.tokenizer(corpus, session.sources)
    limits = zip(session.sources, folder.chosen["budgets"], strict=True)
    parts = [corpus.tokenized(source, tokenizer, limit, tally) for source, limit in limits]
    eval_parts = [corpus.tokenized(source, tokenizer, None, tally) for source in session.eval_sources]
    lengths = audit.look_at_documents(parts, eval_parts, tokenizer, tally)
    loader = window_loader(parts, eval_parts, choices.seq_len, tokenizer.size, settings.eval_fraction, settings.seed)
    start, spec = shape.start, shape.spec
    if start:
        generation = start.generation
    else:
        ids = {"bos_token_id": next(iter(tokenizer.begin), tokenizer.end), "eos_token_id": tokenizer.end}
        spec, generation = spec.changed(**ids, pad_token_id=None), ids | {"pad_token_id": tokenizer.end}

    def sample(model: Decoder) -> str:
        prompt = settings.sample_prompt
        ids = tokenizer.begin + tokenizer.encode([prompt], [True])[0] if prompt else loader.at(0).tokens[:8].tolist()
        most, sampler = min(120, spec.max_length - len(ids)), sampling.Sampler(0.7, 40, seed=settings.seed)
        new = generator.continuation(model, tokenizer, ids, most, [tokenizer.end], sampler)
        return tokenizer.decode(ids[len(tokenizer.begin) :]) + "".join(new)

    config = spec.config
    outline = f"{len(config.layers)} layers, width {config.hidden_size}, vocabulary {config.vocab_size:,}"
    return Task(
        choices=choices,
        objective=SFT(),
        spec=spec,
        start=start,
        generation=generation,
        loader=loader,
        uniform=True,
        tokenizer=tokenizer,
        lengths=lengths,
        tally=tally,
        description={
            "Model": f"{spec.model_type} from {start.name if start else 'scratch'}: {outline}, "
            f"windows of {choices.seq_len:,}",
            "Read": console.listing([audit.describe_tokens(part) for part in parts]),
            **audit.describe_files(session.sources, session.eval_sources),
        },
        counts={"sources": [{"name": p.source.name, "documents": p.documents, "tokens": p.count} for p in parts]},
        sample=sample,
    )


def run(settings: Pretrain, listeners: Sequence[report.Listener] = ()) -> None:
    settings = settings if settings.overwrite else moved_data.followed(settings)
    session, name = Session(settings, text_columns(settings), listeners), settings.model or recipes.DEFAULT_SHAPE
    if not recipes.is_shape(name, settings.recipe):
        name = session.starting_weights(name)
    stored = None if settings.dry_run or settings.overwrite else _stored_shape(session.out, name)
    shape = find_shape(settings, name, session.sources, session.revision, stored)
    shape, seq_len = _with_length(shape, settings.seq_len)
    shape.spec.check_trainable()
    session.fit_precision(shape.spec)
    session.check_overwrite_spares(shape.start)
    choices = defaults.for_pretraining(settings, seq_len, shape.spec.config.hidden_size, from_scratch=not shape.start)

    with session.open_folder("model") as folder:
        session.settle_step(folder, choices)
        contents = {
            "content.data": content_of(session.sources),
            "content.eval_data": content_of(session.eval_sources),
            "content.has_start": bool(shape.start),
            "content.tokenizer": shape.given_tokenizer and shape.given_tokenizer.fingerprint,
        }
        keys = ("model_type", *shape.spec.family.keys, "rope_scaling", "rope_parameters")
        stated = {key: shape.spec.json.get(key) for key in keys} | shape.spec.layer_settings(seq_len)
        model = {f"model.{key}": value for key, value in stated.items()}
        folder.expect(session.identity(choices) | contents | model, settings.extend, settings.allow_new_data)
        folder.chosen["shape"] = name
        if not folder.stored and not settings.dry_run:
            session.check_could_fit(shape.spec, seq_len)
        if folder.stored and not shape.given_tokenizer and (checkpoint := newest_verified(folder.path)):
            # Trained again, on data that is read otherwise, it would be another than the weights know.
            shape = dataclasses.replace(shape, given_tokenizer=tokenizer_in(checkpoint, str(checkpoint)))
        wanted = _budgets(settings, session.sources, session.step_size, seq_len)
        if folder.choose("budgets", wanted) != wanted:
            console.say("warning: a Hub data set is read only as far as the run's first length needed, so it repeats.")
        task = session.processes.main_first(lambda: _task(session, settings, shape, choices, folder))
        sizes = [part.tokens for part in task.loader.parts]
        guesses = [guess for source in session.sources + session.eval_sources for guess in source.guesses]
        tokens = {"content.tokens": files.fingerprint([task.tokenizer.fingerprint, sizes, *guesses])}
        folder.expect(tokens, allow_new_data=settings.allow_new_data)
        given = [path for source in session.sources + session.eval_sources for path in source.files]
        with token_file.reading([*given, *folder.path.glob("data/*.tokens")]):
            session.train(folder, task)
