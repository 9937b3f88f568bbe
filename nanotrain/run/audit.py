"""Shows what will be trained: a few lines before every run, and more for --dry-run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nanotrain.common import console
from nanotrain.data import Example, Group, Loader, Source, Tally, Tokenizer
from nanotrain.data.corpus.corpus import Tokenized
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.formats.hf.pretrained import TrainingInfo
from nanotrain.model import Decoder
from nanotrain.ops import hardware
from nanotrain.run import setup
from nanotrain.train.memory import MemoryEstimate, gigabytes
from nanotrain.train.objectives import Objective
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
    entries = []
    for times, part in zip(epochs, loader.parts, strict=True):
        sizes = {"name": part.name, "examples": part.count, "tokens": part.tokens}
        entries.append(sizes | {"share": times * part.tokens / total, "epochs": times})
    return entries


def describe_rows(dataset: Dataset) -> str:
    unused = f"; not used: {', '.join(sorted(dataset.unused)):.200}" if dataset.unused else ""
    return f"{dataset.name}: {dataset.read:,} rows of {', '.join(dataset.forms)}{unused}"


def describe_tokens(part: Tokenized) -> str:
    formats = sorted(set(part.source.formats))
    documents = "" if part.documents is None else f"{part.documents:,} document(s), "
    return f"{part.source.name}: {' and '.join(formats) or 'Hub'}, {documents}{part.count:,} tokens"


def describe_files(sources: Sequence[Source], eval_sources: Sequence[Source] = ()) -> dict[str, str]:
    """Those that were found in a folder or by a glob."""
    rows = {}
    for title, group in (("Files", sources), ("Held-out files", eval_sources)):
        if paths := [str(path) for source in group if source.is_folder for path in source.files]:
            rows[title] = console.listing(paths)
    return rows


def describe_prompts(info: TrainingInfo) -> dict[str, str]:
    rows = {"System": info.system, "Prompt": info.prompt_format}
    found = {title: f"{text!r:.200}" for title, text in rows.items() if text}
    if info.labels:
        found["Labels"] = f"{len(info.labels):,}, such as {', '.join(map(repr, info.labels[:3]))}"
    return found


def describe_sizes(model: Decoder, loader: Loader, unit: str) -> dict[str, str]:
    trained, frozen = model.count_parameters()
    count, tokens = sum(part.count for part in loader.held_out), sum(part.tokens for part in loader.held_out)
    return {
        "Parameters": f"{trained + frozen:,}" + (f", of which {trained:,} are trained" if frozen else ""),
        "Held out": f"{count:,} {unit}, {tokens:,} tokens" if count else "nothing",
    }


def describe_plan(loader: Loader, plan: Plan | None, unit: str, optimizer: str) -> dict[str, str]:
    if not plan:
        return {"Steps": "as many as fit into --minutes"}
    line = "{name}: {examples:,} {unit}, {tokens:,} tokens, {share:.0%} of the run, {epochs:,.4g} epoch(s)"
    tokens, schedule = round(plan.examples * loader.mean_length), f"{plan.schedule} schedule"
    return {
        "Data": "\n".join(line.format(**share, unit=unit) for share in shares(loader, plan)),
        "Steps": f"{plan.steps:,}, with {plan.per_step:,} {unit} in each and {tokens:,} tokens in all",
        "Optimizer": f"{optimizer}, learning rate {plan.peak_lr:.3g}, {schedule}, {plan.warmup:,} warm-up step(s)",
    }


def describe_sharing(steps: list[list[Group]], pass_tokens: int, share_in_one_pass: float) -> dict[str, str]:
    saving, in_one_pass = 1 / setup.computed_share(steps, pass_tokens), 1 / share_in_one_pass
    found = f"rows share prefixes, which divides the tokens to compute by {saving:.1f}"
    if in_one_pass > 1.25 * saving:
        found += f"; a larger --pass-tokens, which repeats fewer prefixes, would make that up to {in_one_pass:.1f}"
    elif sum(len(group.rows) for group in steps[0]) == 1:
        found = "nothing, because a step has one row"
    elif in_one_pass < 1.05:
        found = "few rows share a prefix, so nearly every token is computed"
    return {"Shared": found}


def describe_machine(estimate: MemoryEstimate, pass_tokens: int, free: int) -> dict[str, str]:
    machine, found = estimate.machine, hardware.describe(estimate.machine.device)
    parts = {
        f"{machine.device} ({found['name']}, {found['threads']} threads)": True,
        machine.precision: True,
        f"{hardware.kernels_name(machine.device)} kernels": True,
        f"{machine.processes.size} processes ({'FSDP2' if machine.shards else 'DDP'})": machine.processes.size > 1,
        "Transformer Engine": machine.te,
        "bf16 state": estimate.state_bytes == 2,
        f"{estimate.base_precision} base": estimate.base_precision not in ("auto", "float"),
        "compiled": machine.compiles,
        "activation checkpointing": estimate.recompute,
    }
    return {
        "Device": ", ".join(text for text, holds in parts.items() if holds),
        "Memory": f"about {gigabytes(estimate.peak(pass_tokens))}" + (f" of {gigabytes(free)} free" if free else ""),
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
        text = tokenizer.decode(tokens.tolist())
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} (...) {text[-_SHOWN_CHARACTERS // 2 :]}"
        parts.append(console.green(f"[[{text}]]") if scored[0] else text)
    return "".join(parts)


def show_details(loader: Loader, lengths: np.ndarray, objective: Objective, tokenizer: Tokenizer) -> None:
    console.say("\n" + histogram(lengths))
    for position in range(min(2, loader.epoch)):
        for title, row in objective.shown(loader.at(position)).items():
            console.say(f"\nExample {position + 1}, {title}:\n{marked(row, tokenizer)}")
