"""What a fine-tune on labels or JSON adds to its result: the fit of its confidence, suspects.csv, and the schema."""

import dataclasses
import itertools
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import from_numpy

from nanotrain.common import UserError, console, files
from nanotrain.config.settings import Finetune
from nanotrain.data import Group, Loader, prompts, schemas
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.chat.thoughts import without_reasoning
from nanotrain.data.read.row import plain_name
from nanotrain.formats import answer_files
from nanotrain.formats.hf.pretrained import TrainingInfo
from nanotrain.inference.answers import blocks
from nanotrain.inference.confidence import DIGITS, Confidence, Profiles
from nanotrain.inference.engine import Engine
from nanotrain.inference.generator import Generator
from nanotrain.inference.guides import LabelGuide
from nanotrain.inference.sampling import Completion, Sampler
from nanotrain.jobs import classifying, prompting
from nanotrain.run.overwrite import SUSPECTS
from nanotrain.run.session import Session

TIME_SHARE = 0.08  # of a run on labels, for all of this
_TRAINED_FOR_EACH_ASKED = 16  # rows, which keeps the suspects within that time
_MOST_ROWS, _MOST_HELD_OUT, _MOST_FOR_SCALE = 20_000, 1000, 2000
_TEMPERATURES = {
    True: 0.6,
    False: 1.5,
}  # without held-out rows, by whether it is a classifier, whose labels are smoothed
_SCALES = np.geomspace(1, 300, 30)  # from a cosine to a logit


def _exchanges(generator: Generator, examples: Iterable[Group]) -> Iterator[tuple[list[int], str]]:
    """Each response, with the tokens before it."""
    stop = generator.start.stop_tokens(generator.template)
    for tokens, scored in (example.rows[0] for example in examples):
        for first, end in np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2):
            response = list(itertools.takewhile(lambda id_: id_ not in stop, tokens[first:end].tolist()))
            yield tokens[:first].tolist(), without_reasoning(generator.start.tokenizer.decode(response))


def _answered(generator: Generator, asked: Sequence[list[int]], title: str) -> Iterator[tuple[Completion, str]]:
    start, labels = generator.start, generator.labels
    stop = start.stop_tokens(generator.template)
    with console.progress(title, len(asked), unit=" rows", delay=1) as bar:
        for block in blocks(asked):
            guides = [LabelGuide(labels) for _ in block]
            pairs = zip(block, guides, strict=True)
            requests = [Completion(ids, labels.longest, stop, Sampler(), guide=guide) for ids, guide in pairs]
            for finished in Engine(generator.load(), start.tokenizer.size).passes(requests):
                bar.update(finished)
            yield from zip(requests, (guide.text or "" for guide in guides), strict=True)


def _label_log_probs(generator: Generator, request: Completion) -> np.ndarray:
    """Each label's, as far as the answer went along with it."""
    forks = [
        dict(zip(each.top_tokens.tolist(), each.top_log_probs.tolist(), strict=True)) for each in request.decisions
    ]
    found = {}
    for tokens, label in generator.labels.texts.items():
        shared = sum(1 for _ in itertools.takewhile(bool, map(int.__eq__, tokens, request.tokens)))
        found[label] = sum(fork[token] for fork, token in zip(forks[: shared + 1], tokens, strict=False))
    return np.array([found.get(label, -math.inf) for label in generator.start.info.labels])


def _write_suspects(session: Session, generator: Generator, epochs: float, asked: int, stride: int) -> None:
    """The model has learned wrong labels too, so each row is first judged by the tokens of all others. The model is
    asked about the most doubtful, and counts the less the more often it has seen them."""
    settings, info = session.settings, generator.start.info
    assert isinstance(settings, Finetune)
    number = {label: index for index, label in enumerate(info.labels)}
    rows, ids, classes, room = [], [], [], info.seq_len or 0
    columns = dataclasses.replace(prompting.columns_of(settings, info), asks=False)
    questions = prompts.questions_of(session.inputs.sources, columns, info.system)
    for row, prompt, response, _ in itertools.islice(questions, 0, None, stride):
        if (label := without_reasoning(response or "")) in number and isinstance(prompt, Conversation):
            rows.append(row.as_given())
            ids.append(array("I", generator.ids(prompt)[-room:]))
            classes.append(number[label])
    if not rows:
        raise UserError("the sources no longer have the run's labels.")
    profiles = Profiles(ids, classes, len(number), by_topic=False)
    sample = range(0, len(rows), math.ceil(len(rows) / _MOST_FOR_SCALE))
    cosines, own = from_numpy(np.array(list(map(profiles.left_out, sample)))), [classes[row] for row in sample]
    scale = max(_SCALES, key=lambda scale: float((cosines * scale).log_softmax(1)[range(len(own)), own].sum()))

    def judged(row: int, by_model: np.ndarray | float = 0.0) -> tuple[float, int, str, float]:
        log_probs = from_numpy(scale * profiles.left_out(row) + by_model).log_softmax(0).numpy()
        best = int(log_probs.argmax())
        return log_probs[classes[row]], row, info.labels[best], round(math.exp(log_probs[best]), DIGITS)

    ranked = sorted(map(judged, range(len(rows))))
    doubted = [row for _, row, _, _ in ranked[:asked]]
    answers = _answered(generator, [ids[row].tolist() for row in doubted], "Checking labels")
    votes = (_label_log_probs(generator, request) / max(1, epochs) for request, _ in answers)
    ranked[:asked] = sorted(map(judged, doubted, votes))

    added, path = ("prediction", "confidence"), session.folder.path / SUSPECTS
    names = list(dict.fromkeys(name for row in rows for name in row))
    header = [f"given_{name}" if plain_name(name) in added else name for name in names] + list(added)
    table: list[list[object]] = [[*header], *([*map(rows[row].get, names), *answer] for _, row, *answer in ranked)]
    content = answer_files.as_csv(table, ",").encode(errors="backslashreplace")
    if path.exists() and path.read_bytes() != content:  # it may have been edited
        console.note(f"the earlier {SUSPECTS} is now {files.set_aside(path, 'earlier')}")
    with files.atomic(path) as partial:
        partial.write_bytes(content)


def conclude(session: Session, generator: Generator, loader: Loader, trained: int, result: Path) -> dict[str, str]:
    """After `trained` rows. Returns what there is to say. A sharded model cannot be asked."""
    info, can_ask, lines = generator.start.info, not session.machine.shards, dict[str, str]()
    exchanges = list(_exchanges(generator, loader.distinct(min(loader.epoch, max(trained, _MOST_ROWS)))))
    if any(text.startswith(("{", "[")) for _, text in exchanges):
        decode = generator.start.tokenizer.decode
        schema = schemas.derived([(decode(prompt), text) for prompt, text in exchanges])
        dataclasses.replace(TrainingInfo.read(result), schema=schema).save(result)

    number = {label: index for index, label in enumerate(info.labels)}
    labelled = [(prompt, number[text]) for prompt, text in exchanges if text in number]
    # Responses also repeat where whole rows do, or where chats end in "Goodbye".
    distinct = len({hash(tuple(prompt)) for prompt, _ in labelled})
    are_labels = classifying.is_classifier(generator.start) or 2 <= len(number) <= distinct / 2
    if info.reasons or not are_labels or len(labelled) < 0.99 * len(exchanges):
        return lines
    profiles = Profiles(
        [x for x, _ in labelled[:_MOST_ROWS]], [y for _, y in labelled[:_MOST_ROWS]], len(number), by_topic=True
    )
    fit = Confidence.of_rows(profiles, info.labels, _TEMPERATURES[classifying.is_classifier(generator.start)])
    held_out = list(_exchanges(generator, loader.held_out_examples() if can_ask else ()))
    held_out = held_out[:: math.ceil(len(held_out) / _MOST_HELD_OUT) or 1]
    answers = zip(_answered(generator, [prompt for prompt, _ in held_out], "Calibrating"), held_out, strict=True)
    fit.calibrated((r.prompt, label, r.decisions, label == right) for (r, label), (_, right) in answers).save(result)
    lines["Confidence"] = (
        f"calibrated on {len(held_out):,} held-out rows" if held_out else "a guess: no rows were held out"
    )
    if session.settings.teacher:  # it has learned the teacher's labels, and not the rows'
        return lines
    try:
        asked, stride = (
            can_ask * trained // _TRAINED_FOR_EACH_ASKED,
            math.ceil(loader.epoch / max(2 * trained, _MOST_ROWS)),
        )
        _write_suspects(session, generator, trained / loader.epoch, asked, stride)
    except (UserError, OSError) as error:  # the run has its own tokens, and its sources may be gone
        console.note(f"there is no {SUSPECTS}: {error}")
        return lines
    return lines | {"Suspects": f"{session.folder.path / SUSPECTS} begins with the rows whose label may be wrong"}
