"""Shows what will be trained: a few lines before every run, and more for --dry-run."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from nanotrain import console
from nanotrain.data.corpus import Tokenized
from nanotrain.data.example import Example
from nanotrain.data.loader import Loader
from nanotrain.data.readers.row import Tally
from nanotrain.data.tokenizer import Tokenizer
from nanotrain.jobs.work import Work
from nanotrain.train.plan import Plan

_SHOWN_CHARACTERS = 500  # of each prompt or response
_AUDITED_TOKENS, _AUDITED_DOCUMENTS = 10_000_000, 200_000


def show_tally(tally: Tally) -> None:
    for description, count in tally.items():
        if count:
            console.note(f"{count:,} {description}")


def _documents(parts: Sequence[Tokenized], tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Hashes and lengths, from the start of each part."""
    hashes, lengths = [], []
    for part in parts:
        count = min(part.files[0].count, part.count, _AUDITED_TOKENS // len(parts))
        ids = part.files[0].read(0, count, tokenizer.size)
        for document in np.split(ids, np.flatnonzero(ids[:-1] == tokenizer.end)[:_AUDITED_DOCUMENTS] + 1):
            hashes.append(hash(document.tobytes()))
            lengths.append(len(document))
    return hashes, lengths


def look_at_documents(
    parts: Sequence[Tokenized], eval_parts: Sequence[Tokenized], tokenizer: Tokenizer, tally: Tally
) -> np.ndarray:
    """Counts repeats and overlap, and returns the lengths. Of a large corpus, it reads only the start."""
    hashes, lengths = _documents(parts, tokenizer)
    distinct, held_out = set(hashes), _documents(eval_parts, tokenizer)[0]
    tally["document(s) repeat an earlier one, so held-out text may be trained on too"] += len(hashes) - len(distinct)
    tally["held-out document(s) are also in the training data"] += sum(map(distinct.__contains__, held_out))
    return np.array(lengths)


def shares(loader: Loader, plan: Plan) -> list[dict[str, Any]]:
    """What the run takes from each part of the data."""
    epochs = [drawn / part.count for drawn, part in zip(loader.drawn(plan.examples), loader.parts, strict=True)]
    total = sum(times * part.tokens for times, part in zip(epochs, loader.parts, strict=True))
    return [
        {
            "name": part.name,
            "examples": part.count,
            "tokens": part.tokens,
            "share": times * part.tokens / total,
            "epochs": times,
        }
        for times, part in zip(epochs, loader.parts, strict=True)
    ]


def _unit(work: Work) -> str:
    return "rows" if work.fine_tunes else "windows"


def describe_work(work: Work) -> dict[str, str]:
    total, trained, held_out = work.parameters(), work.parameters(only_trained=True), work.loader.held_out
    count, tokens = sum(part.count for part in held_out), sum(part.tokens for part in held_out)
    return {
        **work.description,
        "Parameters": f"{total:,}" + (f", of which {trained:,} are trained" if trained < total else ""),
        "Held out": f"{count:,} {_unit(work)}, {tokens:,} tokens" if count else "nothing",
    }


def describe_plan(work: Work, plan: Plan) -> dict[str, str]:
    line = "{name}: {examples:,} {unit}, {tokens:,} tokens, {share:.0%} of the run, {epochs:.3g} epoch(s)"
    tokens = round(plan.examples * work.loader.mean_length)
    return {
        "Data": "\n".join(line.format(**share, unit=_unit(work)) for share in shares(work.loader, plan)),
        "Steps": f"{plan.steps:,} of {plan.per_step:,} {_unit(work)}, {tokens:,} tokens; "
        f"{plan.optimizer} at {plan.peak_lr:.3g}, {plan.schedule}, {plan.warmup:,} to warm up",
    }


def histogram(lengths: np.ndarray) -> str:
    counts = np.bincount(np.ceil(np.log2(np.maximum(lengths, 1))).astype(int))
    lines = [
        f"  {f'up to {1 << power:,}':>15}  {count:>9,}  {'#' * int(np.ceil(40 * count / counts.max()))}"
        for power, count in enumerate(counts)
        if counts[: power + 1].any()
    ]
    return "\n".join([f"Lengths in tokens (median {np.median(lengths):,.0f}, longest {lengths.max():,}):", *lines])


def marked(example: Example, tokenizer: Tokenizer) -> str:
    """The example's text, with its scored tokens between [[ and ]]."""
    cuts = np.flatnonzero(np.diff(example.scored.astype(int))) + 1
    parts = []
    for tokens, scored in zip(np.split(example.tokens, cuts), np.split(example.scored, cuts), strict=True):
        text = console.printable(tokenizer.decode(tokens.tolist()))
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} (...) {text[-_SHOWN_CHARACTERS // 2 :]}"
        if scored[0]:
            text = f"\x1b[32m[[{text}]]\x1b[0m" if sys.stderr.isatty() else f"[[{text}]]"
        parts.append(text)
    return "".join(parts)


def show_details(loader: Loader, tokenizer: Tokenizer, lengths: Sequence[np.ndarray]) -> None:
    if lengths:
        console.say("\n" + histogram(np.concatenate(lengths)))
    for position in range(min(2, loader.epoch)):
        console.say(f"\nExample {position + 1}, with scored tokens in [[ ]]:\n{marked(loader.at(position), tokenizer)}")
