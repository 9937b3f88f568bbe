"""A model's loss on every row of some data and, if asked for, how good its answers are."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from nanotrain.common import UserError, console, statistics
from nanotrain.config import run_record
from nanotrain.config.settings import Evaluate, flag
from nanotrain.data import Group, Tally, Template, benchmarks
from nanotrain.data.chat import cutting
from nanotrain.data.datasets.dataset import Dataset, cuts_of, examples_of
from nanotrain.data.datasets.pair_rows import encode_pairs
from nanotrain.data.datasets.responses import Responses
from nanotrain.data.sources import Source, find_sources
from nanotrain.formats.hf import calibration
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.inference.generator import Generator
from nanotrain.jobs import classifying, prompting
from nanotrain.jobs.answering import AnswerCheck
from nanotrain.model import Decoder
from nanotrain.ops import hardware
from nanotrain.run import audit
from nanotrain.train.machine import Machine, why_no_sharing
from nanotrain.train.objectives import dpo
from nanotrain.train.objectives.sft import SFT
from nanotrain.train.state import Metrics
from nanotrain.train.trainer import Trainer

_PASS_TOKENS, _ROWS_AT_ONCE = 2048, 1024


class Measured(NamedTuple):
    result: dict[str, Any]
    by_row: Sequence[float]  # the higher the better: whether it is right or, without answers, its log-probability


class ReadRows(NamedTuple):
    datasets: Sequence[Dataset]
    are_pairs: bool
    template: Template | None
    length: int


def sources_of(settings: Evaluate, start: Pretrained) -> list[Source]:
    return find_sources(settings.data, settings.encoding, prompting.columns_of(settings, start.info), "test")


def read_rows(settings: Evaluate, start: Pretrained, sources: Sequence[Source]) -> ReadRows:
    length, tally = start.length(settings.seq_len or start.info.seq_len), Tally()
    if any(source.weight for source in sources):
        console.note("weights are not used: every row is scored once")
    encoder = prompting.row_encoder(settings, start, length, None)
    are_pairs = not settings.checks_answers and dpo.DPO.is_asked_for(settings, sources, encoder.columns)
    datasets = [encode_pairs(encoder, s, tally) if are_pairs else encoder.encode(s, tally) for s in sources]
    prompting.check_flags_apply(settings, datasets)
    audit.show_tally(tally)
    cutting.check_few_are_cut(cuts_of(datasets), encoder.limit, start.spec.max_length, is_chosen=True, is_allowed=True)
    template = encoder.template if any(dataset.templated for dataset in datasets) else None
    return ReadRows(datasets, are_pairs, template, length)


def _scorer(model: Decoder, machine: Machine, examples: Sequence[Group], loss: SFT) -> Trainer:
    longest = max(len(row.tokens) for example in examples for row in example.rows)
    pass_tokens = max(_PASS_TOKENS, longest + _PASS_TOKENS // 2)  # a long prefix leaves room for the rows that share it
    return Trainer(model, loss, machine, pass_tokens, shares_prefixes=not why_no_sharing(model, machine, longest))


def score(model: Decoder, machine: Machine, examples: Sequence[Group], title: str) -> Metrics:
    loss = SFT()
    loss.measures_accuracy = True
    with console.progress(title, len(examples)) as bar:
        return _scorer(model, machine, examples, loss).evaluate(examples, bar.update)


def _of_rows(generator: Generator, machine: Machine, examples: Sequence[Group]) -> Measured:
    scorer = _scorer(generator.load(example.rows[0].tokens for example in examples), machine, examples, SFT())
    by_row, tokens = list[float](), sum(group.weight for group in examples)
    with console.progress("Scoring", len(examples)) as bar:
        for first in range(0, len(examples), _ROWS_AT_ONCE):
            rows = [example.rows[0] for example in examples[first : first + _ROWS_AT_ONCE]]
            by_row += [log_probs.double().sum().item() for log_probs in scorer.log_probs(rows, progress=bar.update)]
    loss = -sum(by_row) / tokens
    return Measured({"loss": loss, "perplexity": math.exp(min(700, loss)), "tokens": tokens}, by_row)


def _of_benchmark(settings: Evaluate, generator: Generator, machine: Machine, sources: Sequence[Source]) -> Measured:
    start, columns = generator.start, prompting.columns_of(settings)
    if classifying.is_classifier(start):
        raise UserError(f"{start.name} is a classifier, which gives no probability to a text. Give it labelled rows.")
    unused = [name for name in ("choices", "schema", "out", "system", "prompt_format") if getattr(settings, name)]
    if unused or settings.template not in ("auto", "none"):
        raise UserError(
            f"a benchmark is scored without answers or a template, so omit {flag([*unused, 'template'][0])}."
        )
    items = [item for source in sources for item in benchmarks.items_of(source, columns)]
    examples = benchmarks.examples_of(items, start.tokenizer, start.length(settings.seq_len or start.spec.max_length))
    scorer = _scorer(generator.load(row.tokens for row in examples), machine, list(map(Group.of, examples)), SFT())
    with console.progress("Scoring", len(examples)) as bar:
        log_probs = scorer.log_probs(examples, progress=bar.update)
    if not all(values.isfinite().all() for values in log_probs):
        raise UserError(f"the output of {settings.model} is not finite. Check its weights, or try --precision fp32.")
    (right, normalised), rows = benchmarks.are_right(items, log_probs), len(items)
    result = {"accuracy": sum(right) / rows, "accuracy_interval": list(statistics.interval(sum(right), rows))}
    result |= {"accuracy_norm": sum(normalised) / rows} if any(item.query for item in items) else {}
    counts = {"right_rows": sum(right), "compared_rows": rows, "rows": rows, "precision": machine.precision}
    return Measured(result | counts, right)


def _reference_of(start: Pretrained) -> tuple[Pretrained | None, float]:
    """And beta. It is what the model's run compared it with or, for any other adapter, its base."""
    run = run_record.holding(start.folder)
    record = run_record.read(run) if run else None
    if not record or "reference" not in record.chosen:
        reads_the_same_tokens = start.spec.config.vocab_size == start.base_spec.config.vocab_size
        base = Pretrained(start.base_name, start.base_commit) if start.adapter and reads_the_same_tokens else None
        return base, dpo.BETA
    problem = f"pairs are judged against {record.chosen['reference']}, which the run in {run} started from"
    revision = record.chosen.get("commit") or record.settings.get("revision")
    try:
        reference = Pretrained(record.chosen["reference"], revision)
    except UserError as error:
        raise UserError(f"{problem}: {error}") from None
    if reference.content() != record.identity["content.model"]:
        raise UserError(f"{problem}, and that model has changed since. Restore it.")
    return reference, record.identity.get("dpo_beta") or dpo.BETA


def _is_above(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A tie counts half."""
    return (first > second) + (first == second) / 2


def _of_pairs(generator: Generator, machine: Machine, pairs: Sequence[Group]) -> Measured:
    """The reference is loaded, used and freed before the model. Without one, log-probabilities are rewards."""
    start, rows = generator.start, (row.tokens for pair in pairs for row in pair.rows)
    storage = calibration.fitted(generator.storage, start, machine.device, rows)
    reference, beta = _reference_of(start)
    if not reference:
        console.note(f"{start.name} has no reference, so a pair counts as right where its chosen answer is likelier")

    def log_probs(model: Pretrained, title: str) -> np.ndarray:
        known = dpo.score_answers(_scorer(model.load(machine.device, storage), machine, pairs, SFT()), pairs, {}, title)
        return np.array([[known[row.key] for row in pair.rows] for pair in pairs])

    of_reference = log_probs(reference, "Reference") if reference else 0
    own, lengths = log_probs(start, "Scoring"), np.array([[row.targets for row in pair.rows] for pair in pairs])
    sums = dpo.pair_sums(torch.from_numpy(own - of_reference), beta)
    result = {name: value.item() / len(pairs) for name, value in sums.items()} | {
        "chosen_is_likelier": float(_is_above(*own.T).mean()),
        "chosen_is_longer": float(_is_above(*lengths.T).mean()),
        "pairs": len(pairs),
        "beta": beta,
        "reference": reference.name if reference else "none",
    }
    return Measured(result, _is_above(*(own - of_reference).T).tolist())


def measure(settings: Evaluate, answers_if_exact: bool = False) -> Measured:
    if not settings.data:
        raise UserError("there is no data. Name files, folders or Hub data sets with --data.")
    start = Pretrained(settings.model, settings.revision)
    device = hardware.choose_device(settings.device, settings.threads)
    precision = hardware.choose_precision(settings.precision, device, start.spec.family.overflows_fp16)
    storage = Storage(hardware.DTYPES[precision], True, settings.base_precision)
    machine, sources = Machine(device=device, precision=precision), sources_of(settings, start)
    others = [source for source in sources if not benchmarks.is_benchmark(source, prompting.columns_of(settings))]
    if 0 < len(others) < len(sources):
        raise UserError(f"{others[0].name} has no choices or pairs of sentences, as others do. Evaluate it by itself.")
    if not others:
        return _of_benchmark(settings, Generator(start, device, storage, None, False), machine, sources)
    datasets, of_pairs, template, length = read_rows(settings, start, sources)
    generator = Generator(start, device, storage, template, prompting.parses_special(settings, start))
    longest = max(dataset.longest_response for dataset in datasets)
    responses = Responses.joined(dataset.responses for dataset in datasets)
    answers = settings.checks_answers or (answers_if_exact and (responses.are_exact or responses.are_short))
    check = AnswerCheck(settings, generator, sources, longest) if answers and not of_pairs else None
    examples = list(examples_of(datasets))
    result, by_row = (_of_pairs if of_pairs else _of_rows)(generator, machine, examples)
    if not math.isfinite(result["loss"]):
        raise UserError(f"the loss of {settings.model} is not finite in {precision}. Check its weights, or try fp32.")
    result |= {"rows": sum(dataset.read for dataset in datasets), "seq_len": length, "precision": precision}
    if template:
        result["template"] = template.origin
    else:
        bits = result["loss"] * result["tokens"] / math.log(2)
        result["bits_per_byte"] = bits / max(1, sum(dataset.text_bytes for dataset in datasets))
    return Measured(result | check.results(), check.are_right) if check else Measured(result, by_row)


def _lines(result: dict[str, Any]) -> list[str]:
    plain = {name: value for name, value in result.items() if not isinstance(value, list | dict)}
    plain = {name: "unknown" if value is None else value for name, value in plain.items()}
    for name, count in statistics.COUNTS.items():
        if name in result:
            plain[name] = statistics.described(result[name], result[count])
    plain.pop("right_rows", None)
    width = max(14, *map(len, plain))
    lines = [f"{name:<{width}} {value:{'.4f' if isinstance(value, float) else ''}}" for name, value in plain.items()]
    if worst := result.get("worst_classes"):
        lines += ["", "Worst classes, by F1:"]
        lines += ["  {f1:.3f}  {label!r:.80}: {right} of {rows} right".format(**entry) for entry in worst]
    if confusions := result.get("confusions"):
        lines += ["", "Commonest confusions:"]
        lines += ["  {rows:>5}  {label!r:.80} answered as {answer!r:.80}".format(**entry) for entry in confusions]
    if fields := result.get("worst_fields"):
        lines += ["", "Worst fields:"]
        lines += [
            "  {:6.1%}  {path!r:.80}: {right} of {rows} right".format(f["right"] / f["rows"], **f) for f in fields
        ]
    if coverage := [entry for entry in result.get("coverage", ()) if entry["answered"]]:
        lines += ["", "  Confidence  Answered  Accuracy"]
        lines += ["  {threshold:>10.2f}  {answered:>8.1%}  {accuracy:>8.1%}".format(**entry) for entry in coverage]
    return lines


def run(settings: Evaluate) -> None:
    result = measure(settings).result
    print(json.dumps(result) if settings.json else console.printable("\n".join(_lines(result))))
