"""From text to a model folder."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from nanotrain.common import UserError, console, files
from nanotrain.config import defaults, recipes, run_record
from nanotrain.config.settings import Pretrain
from nanotrain.data import Loader, Tally
from nanotrain.data.corpus import corpus, token_file
from nanotrain.data.corpus.corpus import Corpus
from nanotrain.data.corpus.windows import USUAL_FRACTION, window_loader
from nanotrain.data.sources import Source, content_of
from nanotrain.data.tokenizer.tokenizer import tokenizer_in
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.pretrained import TrainingInfo
from nanotrain.formats.hf.shape import Shape
from nanotrain.formats.hf.spec import Spec, parse_spec
from nanotrain.inference import generator, sampling
from nanotrain.jobs import sizing
from nanotrain.jobs.prepare import find_shape, text_columns
from nanotrain.model import Decoder
from nanotrain.run import audit, report, stored_rows, stored_tokens
from nanotrain.run.blueprint import Blueprint
from nanotrain.run.checkpoints import newest_verified
from nanotrain.run.job import Data, Job
from nanotrain.run.session import Session
from nanotrain.train.objectives.pretraining import Pretraining
from nanotrain.train.plan import Plan


def _stored_shape(record: run_record.RunRecord | None, name: str) -> Spec | None:
    """A built-in shape may have changed since the run began with it."""
    is_same = record and recipes.built_in_path(name) and record.chosen.get("shape") == name
    return parse_spec(record.shape, "the stored run") if record and is_same else None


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


def _job(session: Session, settings: Pretrain, shape: Shape, stored: stored_tokens.Sources | None, seq_len: int) -> Job:
    folder, tally = session.folder, Tally()
    sources, eval_sources = stored or (session.inputs.sources, session.inputs.eval_sources)
    corpus = Corpus(
        folder.path / "data", settings.text_column, settings.parse_special_tokens, not session.processes.is_main
    )
    tokenizer = shape.tokenizer(corpus, sources)
    limits = zip(sources, folder.chosen["budgets"], strict=True)
    parts = [corpus.tokenized(source, tokenizer, limit, tally) for source, limit in limits]
    eval_parts = [corpus.tokenized(source, tokenizer, None, tally) for source in eval_sources]
    lengths = audit.look_at_documents(parts, eval_parts, tokenizer, tally)
    shifts = folder.chosen.setdefault("shifts_windows", True)
    loader = window_loader(parts, eval_parts, seq_len, tokenizer.size, settings.eval_fraction, settings.seed, shifts)
    if not stored:
        folder.chosen["token_files"] = [stored_tokens.listed(folder.path, own) for own in (parts, eval_parts)]
    start, spec = shape.start, shape.spec
    if start:
        generation = start.generation
    else:
        ids = {"bos_token_id": next(iter(tokenizer.begin), tokenizer.end), "eos_token_id": tokenizer.end}
        spec, generation = spec.changed(**ids, pad_token_id=None), ids | {"pad_token_id": tokenizer.end}

    def sample(model: Decoder) -> str:
        prompt, opening = settings.sample_prompt, loader.at(0).rows[0].tokens[:8].tolist()
        ids = tokenizer.begin + tokenizer.encode([prompt], [True])[0] if prompt else opening
        most, sampler = min(120, spec.max_length - len(ids)), sampling.Sampler(0.7, 40, seed=settings.seed)
        new = generator.continuation(model, tokenizer, sampling.Completion(ids, most, [tokenizer.end], sampler))
        return tokenizer.decode(ids[len(tokenizer.begin) :]) + "".join(new)

    def store(run: Path) -> None:
        stored_tokens.link(run, folder.chosen["token_files"])
        stored_rows.add_prompts(run, None, start)

    config = spec.config
    outline = f"{len(config.layers)} layers, width {config.hidden_size}, vocabulary {config.vocab_size:,}"
    data = Data(
        loader=loader,
        lengths=lengths,
        tally=tally,
        description={
            "Model": f"{spec.model_type} from {start.name if start else 'scratch'}: {outline}, windows of {seq_len:,}",
            "Read": console.listing([audit.describe_tokens(part) for part in parts]),
            **({} if stored else audit.describe_files(sources, eval_sources)),
        },
        counts={"sources": [{"name": p.source.name, "documents": p.documents, "tokens": p.count} for p in parts]},
        store=store,
    )
    info = dataclasses.replace(start.info if start else TrainingInfo(), seq_len=seq_len)
    blueprint = Blueprint(spec=spec, start=start, tokenizer=tokenizer, info=info, generation=generation)
    blocks = 0 if start else blueprint.meta_model.count_block_weights()
    weights = 0 if start else sum(blueprint.meta_model.count_parameters())

    def regularization(plan: Plan) -> dict[str, float]:
        epochs, tokens = _repeats(loader, plan.examples)
        return defaults.regularization(settings, plan.steps, epochs, blocks / tokens, weights / tokens)

    def conclude(model: Decoder, windows: int, result: Path) -> dict[str, str]:
        counts = blocks, windows * seq_len, _repeats(loader, windows)[0]
        return {} if start else {"To improve": sizing.advice(*counts, is_auto=settings.size == "auto")}

    objective = Pretraining(settings.sampled_softmax)
    most_tokens = math.inf if start else defaults.MOST_EPOCHS * loader.epoch * seq_len
    return Job(blueprint, objective, data, sample, conclude, most_tokens=most_tokens, regularization=regularization)


def _repeats(loader: Loader, windows: int) -> tuple[float, float]:
    """How often the run's average window is read, and the tokens of a text that would be read so often."""
    drawn = loader.drawn(windows)
    epochs = sum(count * count / part.count for count, part in zip(drawn, loader.parts, strict=True)) / windows
    return epochs, float(windows * loader.mean_length) / epochs


def _auto_sized(session: Session, own: Pretrain, shape: Shape, sources: Sequence[Source]) -> tuple[Shape, int]:
    """With its batch size."""
    vocab_size = shape.spec.config.vocab_size if own.vocab_size or shape.given_tokenizer else None
    keys, windows = session.processes.on_main(
        lambda: sizing.choose(own, session.machine, shape.spec, sources, vocab_size)
    )
    return dataclasses.replace(shape, spec=parse_spec(keys, shape.spec.origin)), windows


def run(settings: Pretrain, listeners: Sequence[report.Listener] = ()) -> None:
    session, name = Session(settings, text_columns(settings), listeners), settings.model or recipes.DEFAULT_SHAPE
    inputs, record, is_shape = session.inputs, session.record, recipes.is_shape(name, settings.recipe)
    stored = stored_tokens.sources_of(session.out, record) if inputs.are_stored and record else None
    sources, eval_sources = stored or (inputs.sources, inputs.eval_sources)
    own = settings
    if stored and record and is_shape:  # it has its tokenizer too
        own = dataclasses.replace(settings, tokenizer=str(session.out / "data"), vocab_size=record.shape["vocab_size"])
    name = name if is_shape else session.starting_weights(name)
    shape = find_shape(own, name, sources, session.revision, _stored_shape(record, name))
    if name == recipes.of_size("auto") and not _stored_shape(record, name):
        shape, windows = _auto_sized(session, own, shape, sources)
        settings = dataclasses.replace(settings, batch_size=windows)
    shape, seq_len = _with_length(shape, settings.seq_len)
    session.accept(shape.spec, shape.start)
    settings = defaults.for_pretraining(settings, seq_len, shape.spec.config.hidden_size, from_scratch=not shape.start)

    with session.open_folder("model") as folder:
        keys = ("model_type", *shape.spec.family.keys, "rope_scaling", "rope_parameters")
        stated = {key: shape.spec.json.get(key) for key in keys} | shape.spec.layer_settings(seq_len)
        identity = {f"model.{key}": value for key, value in stated.items()} | {"content.has_start": bool(shape.start)}
        if not stored or shape.start:
            identity["content.tokenizer"] = shape.given_tokenizer and shape.given_tokenizer.fingerprint
        if not stored:
            identity |= {"content.data": content_of(sources), "content.eval_data": content_of(eval_sources)}
        session.settle(settings, identity)
        folder.chosen["shape"] = name
        if not folder.stored and not settings.dry_run:
            session.check_could_fit(model_folder.on_meta(shape.spec), seq_len)
        if folder.stored and not shape.given_tokenizer and (checkpoint := newest_verified(folder.path)):
            # Trained again, on data that is read otherwise, it would be another than the weights know.
            shape = dataclasses.replace(shape, given_tokenizer=tokenizer_in(checkpoint, str(checkpoint)))
        limits = folder.choose("budgets", _budgets(settings, sources, session.step_size, seq_len))
        if settings.extend and any(limits) and not settings.data_tokens:
            console.say("warning: a Hub data set is read only as far as the run's first length needed, so it repeats.")
        job = session.processes.main_first(lambda: _job(session, settings, shape, stored, seq_len))
        if not stored:
            sizes = [part.tokens for part in job.data.loader.parts]
            guesses = [guess for source in sources + eval_sources for guess in source.guesses]
            tokens = {"content.tokens": files.fingerprint([job.blueprint.tokenizer.fingerprint, sizes, *guesses])}
            folder.expect(tokens, allow_new_data=settings.allow_new_data)
        given = [path for source in sources + eval_sources for path in source.files]
        with token_file.reading([*given, *folder.path.glob("data/*.tokens")]):
            session.train(job)
