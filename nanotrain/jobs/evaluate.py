"""A model's loss on every row of some data and, if asked for, how good its answers are."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nanotrain.common import UserError, console
from nanotrain.config.settings import Evaluate
from nanotrain.data import Tally, Template
from nanotrain.data.chat import cutting
from nanotrain.data.datasets import row_table, splits
from nanotrain.data.datasets.pair_rows import PairEncoder
from nanotrain.data.datasets.row_table import Rows
from nanotrain.data.sources import Source, find_sources
from nanotrain.formats.hf import calibration
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.inference.generator import Generator
from nanotrain.jobs import evaluate_pairs, objective, prompting
from nanotrain.jobs.check_answers import AnswerCheck
from nanotrain.model import Decoder
from nanotrain.ops import hardware
from nanotrain.run import audit
from nanotrain.train import sharing
from nanotrain.train.engine import Engine, Machine
from nanotrain.train.objectives.sft import SFT
from nanotrain.train.step import evaluate

_PASS_TOKENS = 2048


class ReadRows(NamedTuple):
    sources: Sequence[Source]
    tables: Sequence[Rows]
    are_pairs: bool
    template: Template | None
    length: int


def _checks_answers(settings: Evaluate) -> bool:
    return bool(settings.answers or settings.choices or settings.out)


def read_rows(settings: Evaluate, start: Pretrained) -> ReadRows:
    sources = find_sources(settings.data, settings.encoding, prompting.columns_of(settings, start.notes), "test")
    length, tally = start.length(settings.seq_len or start.notes.seq_len), Tally()
    if any(source.weight for source in sources):
        console.note("weights are not used: every row is scored once")
    encoder = prompting.row_encoder(settings, start, length, None)
    are_pairs = not _checks_answers(settings) and objective.are_pairs(sources, encoder.columns)
    encode = PairEncoder.like(encoder).encode if are_pairs else encoder.encode
    tables = [encode(source, tally) for source in sources]
    prompting.check_flags_apply(settings, tables)
    audit.show_tally(tally)
    limits = encoder.limit, start.spec.max_length
    cutting.check_few_are_cut(row_table.cuts_of(tables), *limits, is_chosen=True, is_allowed=True)
    template = encoder.template if any(table.templated for table in tables) else None
    return ReadRows(sources, tables, are_pairs, template, length)


def engine_for(model: Decoder, machine: Machine, longest: int, measures_accuracy: bool = False) -> Engine:
    pass_tokens = max(_PASS_TOKENS, longest + _PASS_TOKENS // 2)  # a long start leaves room for the rows that share it
    shares_starts = not sharing.obstacle(model, machine, longest)
    return Engine(model, SFT(measures_accuracy), machine, pass_tokens, shares_starts=shares_starts)


def _engine(model: Decoder, machine: Machine, tables: Sequence[Rows]) -> Engine:
    return engine_for(model, machine, max(int(table.row_lengths.max()) for table in tables))


def _of_rows(generator: Generator, machine: Machine, tables: Sequence[Rows]) -> dict[str, Any]:
    examples = splits.every_row(tables)
    engine = _engine(generator.load(example.tokens for example in examples), machine, tables)
    with console.progress("Scoring", examples.count) as bar:
        metrics, tokens = evaluate(engine, examples, bar.update)
    return {"loss": metrics["loss"], "perplexity": math.exp(min(700, metrics["loss"])), "tokens": tokens}


def _of_pairs(generator: Generator, machine: Machine, tables: Sequence[Rows]) -> dict[str, Any]:
    """The reference is loaded, used and freed before the model."""
    start, pairs = generator.start, list(splits.every_row(tables))
    rows = (row.tokens for pair in pairs for row in pair)
    storage = calibration.fitted(generator.storage, start, machine.device, rows)
    reference, beta = evaluate_pairs.reference_of(start)
    if not reference:
        console.note(f"{start.name} has no reference, so a pair counts as right where its chosen answer is likelier")

    def log_probs(model: Pretrained, title: str) -> np.ndarray:
        return evaluate_pairs.log_probs(_engine(model.load(machine.device, storage), machine, tables), pairs, title)

    of_reference = log_probs(reference, "Reference") if reference else None
    found = evaluate_pairs.results(pairs, log_probs(start, "Scoring"), of_reference, beta)
    return found | {"reference": reference.name if reference else "none"}


def measure(settings: Evaluate) -> dict[str, Any]:
    if not settings.data:
        raise UserError("there is no data. Name files, folders or Hub data sets with --data.")
    start = Pretrained(settings.model, settings.revision)
    device = hardware.choose_device(settings.device, settings.threads)
    precision = hardware.choose_precision(settings.precision, device, start.spec.family.overflows_fp16)
    sources, tables, of_pairs, template, length = read_rows(settings, start)
    storage = Storage(hardware.DTYPES[precision], True, settings.base_precision)
    generator = Generator(start, device, storage, template, prompting.parses_special(settings, start))
    longest = max(table.longest_response for table in tables)
    check = AnswerCheck(settings, generator, sources, longest) if _checks_answers(settings) else None
    result = (_of_pairs if of_pairs else _of_rows)(generator, Machine(device=device, precision=precision), tables)
    if not math.isfinite(result["loss"]):
        raise UserError(f"the loss of {settings.model} is not finite in {precision}. Check its weights, or try fp32.")
    result |= {"rows": sum(table.read for table in tables), "seq_len": length, "precision": precision}
    if template:
        result["template"] = template.origin
    else:
        bits = result["loss"] * result["tokens"] / math.log(2)
        result["bits_per_byte"] = bits / max(1, sum(table.text_bytes for table in tables))
    return result | check.results() if check else result


def _lines(result: dict[str, Any]) -> list[str]:
    plain = {
        name: "unknown" if value is None else value for name, value in result.items() if not isinstance(value, list)
    }
    width = max(14, *map(len, plain))
    lines = [f"{name:<{width}} {value:{'.4f' if isinstance(value, float) else ''}}" for name, value in plain.items()]
    if worst := result.get("worst_classes"):
        lines += ["", "Worst classes, by F1:"]
        lines += ["  {f1:.3f}  {label!r:.80}: {right} of {rows} right".format(**entry) for entry in worst]
    if confusions := result.get("confusions"):
        lines += ["", "Commonest confusions:"]
        lines += ["  {rows:>5}  {label!r:.80} answered as {answer!r:.80}".format(**entry) for entry in confusions]
    return lines


def run(settings: Evaluate) -> None:
    result = measure(settings)
    print(json.dumps(result) if settings.json else console.printable("\n".join(_lines(result))))
