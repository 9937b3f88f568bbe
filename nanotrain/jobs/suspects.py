"""suspects.csv: a run's rows, those whose label is most doubtful first.

A model learns wrong labels by heart. So each row is first judged by what the model knew before: how near the embeddings
of its tokens lie to those of each label's other rows. The trained model then votes on the most doubtful.
"""

import dataclasses
import itertools
import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.common import UserError, files
from nanotrain.config.settings import Finetune
from nanotrain.data import prompts
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.chat.thoughts import without_reasoning
from nanotrain.data.read.row import plain_name
from nanotrain.formats import answer_files
from nanotrain.inference.answers import labelled
from nanotrain.inference.confidence import DIGITS, rarity
from nanotrain.inference.generator import Generator
from nanotrain.inference.sampling import Completion
from nanotrain.jobs import prompting
from nanotrain.run.overwrite import SUSPECTS
from nanotrain.run.session import Session

_TRAINED_FOR_EACH_VOTE = 16  # rows, which keeps the votes within a tenth of the run's time
_LEAST_ROWS, _MOST_ROWS = 20_000, 100_000  # that are listed, if there are as many
_SCALES, _SAMPLED = np.geomspace(1, 300, 20), 4096  # the former from a cosine to a logit


def _features(table: Tensor, rows: Sequence[Sequence[int]]) -> Tensor:
    """For each row, the sum of its tokens' whitened embeddings, of which the rare ones count most."""
    distinct = [np.unique(row) for row in rows]
    ids, places, counts = np.unique(np.concatenate(distinct), return_inverse=True, return_counts=True)
    weights = torch.from_numpy(np.log(len(rows) / counts) * np.sqrt(rarity(ids)) * (ids < len(table))).float()
    sample = table[:: math.ceil(len(table) / _SAMPLED)].float()
    variances, axes = torch.linalg.eigh(torch.cov(sample.T))
    whitening = axes * (variances.clamp(min=0) + 1e-3 * variances.mean()).rsqrt()
    vectors = F.normalize((table[ids.clip(max=len(table) - 1).astype(int)].float() - sample.mean(0)) @ whitening)
    starts = torch.tensor([0, *itertools.accumulate(map(len, distinct[:-1]))])
    sums = F.normalize(F.embedding_bag(torch.from_numpy(places), vectors * weights[:, None], starts, mode="sum"))
    return F.normalize(sums - sums.mean(0))


def left_out_logits(features: Tensor, classes: Tensor, count: int) -> Tensor:
    """(rows, count): the cosine with the sum of each class's other rows, at the scale that best foretells the class."""
    sums = features.new_zeros(count, features.shape[1]).index_add_(0, classes, features)
    cosines = features @ F.normalize(sums).T
    cosines.scatter_(1, classes[:, None], F.cosine_similarity(features, sums[classes] - features, eps=1e-3)[:, None])
    some = slice(0, None, math.ceil(len(features) / _SAMPLED))
    return cosines.mul_(min(_SCALES, key=lambda scale: F.cross_entropy(cosines[some] * scale, classes[some]).item()))


def _vote(generator: Generator, request: Completion) -> Tensor:
    """Each label's log-probability, as far as the answer went along with it."""
    forks = [dict(zip(x.top_tokens.tolist(), x.top_log_probs.tolist(), strict=True)) for x in request.decisions]
    found = {}
    for tokens, label in generator.labels.texts.items():
        shared = sum(1 for _ in itertools.takewhile(bool, map(int.__eq__, tokens, request.tokens)))
        found[label] = sum(fork[token] for fork, token in zip(forks[: shared + 1], tokens, strict=False))
    return torch.tensor([found.get(label, -math.inf) for label in generator.start.info.labels])


def write(session: Session, generator: Generator, epoch: int, trained: int) -> None:
    """After `trained` rows, of which an `epoch` has so many."""
    settings, start, info = session.settings, generator.start, generator.start.info
    assert isinstance(settings, Finetune)
    number, rows, ids, classes = {label: index for index, label in enumerate(info.labels)}, [], [], []
    columns = dataclasses.replace(prompting.columns_of(settings, info), asks=False)
    questions = prompts.questions_of(session.inputs.sources, columns, info.system)
    stride = math.ceil(epoch / min(max(2 * trained, _LEAST_ROWS), _MOST_ROWS))
    for row, prompt, response, _ in itertools.islice(questions, 0, None, stride):
        if (label := without_reasoning(response or "")) in number and isinstance(prompt, Conversation):
            rows.append(row.as_given())
            ids.append(array("I", generator.ids(prompt)[-(info.seq_len or 0) :]))
            classes.append(number[label])
    if not rows:
        raise UserError("the sources no longer have the run's labels.")
    own, table = torch.tensor(classes), getattr(start, "original", start).stored_table("embedding")
    logits = left_out_logits(_features(table, ids), own, len(number))

    def ranked(among: Tensor) -> Tensor:
        return among[F.cross_entropy(logits[among], own[among], reduction="none").argsort(descending=True, stable=True)]

    order, votes = ranked(torch.arange(len(rows))), 0 if session.machine.shards else trained // _TRAINED_FOR_EACH_VOTE
    doubted = order[:votes].tolist()
    for place, (request, _) in zip(
        doubted, labelled(generator, [ids[x].tolist() for x in doubted], "Checking labels"), strict=True
    ):
        logits[place] += _vote(generator, request) / max(1, trained / epoch)
    order[:votes] = ranked(order[:votes])
    confidences, best = (x.tolist() for x in logits.softmax(1).max(1))

    added, path = ("prediction", "confidence"), session.folder.path / SUSPECTS
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines: list[list[object]] = [[*(f"given_{name}" if plain_name(name) in added else name for name in names), *added]]
    lines += ([*map(rows[x].get, names), info.labels[best[x]], round(confidences[x], DIGITS)] for x in order.tolist())
    files.write_keeping_earlier(path, answer_files.as_csv(lines, ",").encode(errors="backslashreplace"))
