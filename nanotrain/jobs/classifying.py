"""What finetune --classify adds: it finds the labels, and derives the model to train."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from nanotrain.common import UserError
from nanotrain.config import defaults
from nanotrain.config.settings import Finetune
from nanotrain.data import Example, prompts
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.data.datasets.responses import LONGEST_LABEL, MOST_LABELS, Responses
from nanotrain.data.tokenizer.labels import ASK
from nanotrain.formats.hf.classifier import Classifier
from nanotrain.formats.hf.pretrained import CLASSIFIER_BASE, Pretrained
from nanotrain.inference import generator
from nanotrain.jobs import prompting
from nanotrain.run.session import Session

_MOST_TRAINED_TOKENS = 8192


def is_classifier(model: Pretrained) -> bool:
    return ASK in model.tokenizer.special


def _survey(session: Session, start: Pretrained) -> tuple[list[str], int]:
    """The labels, and the bytes of the prompts."""
    settings, inputs, responses, size = session.settings, session.inputs, Responses(), 0
    assert isinstance(settings, Finetune)
    columns = prompting.columns_of(settings, start.info)
    for row, prompt, label, _ in prompts.questions_of(inputs.sources, columns, None, "--classify"):
        assert isinstance(prompt, Conversation)
        if [message["role"] for message in prompt.messages if message["role"] != "system"][1:]:
            raise UserError(f"{row.where} has several turns, and --classify takes one text. Join them, or use --lora.")
        if label and len(label.strip()) > LONGEST_LABEL:
            raise UserError(f"{row.where} has a long response, and --classify takes labels. Use --lora instead.")
        responses.add(label or "")
        size += sum(len(text.encode(errors="replace")) for text in prompt.texts)
    labels = {*start.info.labels, *responses.distinct} if is_classifier(start) else set(responses.labels)
    if not 2 <= len(labels) <= MOST_LABELS or not responses.distinct:
        found = f"{len(responses.distinct) or f'over {MOST_LABELS:,}'} different ones" if responses.count else "none"
        raise UserError(
            f"--classify needs 2 to {MOST_LABELS:,} labels that stand in two rows each on average, and "
            f"{responses.count:,} row(s) have {found}. Check --response-column, or use --lora instead."
        )
    spellings = dict[str, str]()
    for label in sorted(labels):
        if (other := spellings.setdefault(" ".join(label.casefold().split()), label)) != label:
            raise UserError(f"the labels {other!r} and {label!r} differ only in case or spacing. Unite or rename them.")
    return sorted(labels), size


def classifier_for(session: Session, start: Pretrained) -> Classifier:
    settings, folder = session.settings, session.folder
    assert isinstance(settings, Finetune)
    labels, layers = folder.chosen.get("labels"), settings.classify_layers
    if not labels:
        labels, size = _survey(session, start)
        usual = defaults.classifier_layers(size, settings.minutes)
        layers = layers or (len(start.spec.config.layers) - 1 if is_classifier(start) else usual)
    derived = Classifier(start, folder.choose("labels", labels), layers or 0, folder.path / CLASSIFIER_BASE)
    session.settings = dataclasses.replace(settings, classify_layers=derived.layers)
    return derived


def name_rows(start: Classifier, system: str | None) -> list[Example]:
    """With few rows, the names hold much of what is known of the labels. card_arrival is asked as "card arrival"."""
    template, rows = start.template("auto"), []
    for label, id_ in zip(start.labels, start.label_ids, strict=True):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_./-]+", " ", label).lower()
        asked = Conversation([{"role": "user", "content": words}]).with_system(system)
        tokens = np.array([*generator.prompt_ids(start.tokenizer, template, asked), id_], np.uint32)
        rows.append(Example(tokens, np.arange(len(tokens)) == len(tokens) - 1))
    return rows


def commonest_tokens(datasets: Sequence[Dataset]) -> list[int]:
    """Of the prompts. Their embeddings are trained."""
    read = [np.frombuffer(d.tokens, np.uint32)[~np.frombuffer(d.scored, bool)] for d in datasets]
    tokens, counts = np.unique(np.concatenate(read), return_counts=True)
    return list(map(int, tokens[np.argsort(-counts, kind="stable")[:_MOST_TRAINED_TOKENS]]))
