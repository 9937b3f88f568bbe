"""A model's loss on every row of some data."""

import datetime
import json
import math

from nanotrain.common import UserError, console
from nanotrain.config.settings import Evaluate, Finetune
from nanotrain.data import Tally, cutting, row_table, splits
from nanotrain.data.fields import Columns
from nanotrain.data.rows import RowEncoder
from nanotrain.data.sources import find_sources
from nanotrain.formats.model_folder import Storage
from nanotrain.formats.pretrained import Pretrained
from nanotrain.ops import hardware
from nanotrain.run import audit
from nanotrain.train.engine import Engine, Machine
from nanotrain.train.objectives.sft import SFT
from nanotrain.train.step import evaluate

_PASS_TOKENS = 2048


def columns_of(settings: Evaluate | Finetune) -> Columns:
    return Columns(settings.text_column, settings.prompt_column, settings.response_column)


def row_encoder(
    settings: Evaluate | Finetune, start: Pretrained, limit: int, today: datetime.date | None, asks: bool = True
) -> RowEncoder:
    return RowEncoder(
        tokenizer=start.tokenizer,
        make_template=lambda: start.template(settings.template, today, settings.parse_special_tokens),
        columns=columns_of(settings),
        limit=limit,
        parse_special=settings.parse_special_tokens,
        whole_text=isinstance(settings, Evaluate),
        asks=asks,
        spare_limit=start.spec.max_length if isinstance(settings, Evaluate) else None,
    )


def run(settings: Evaluate) -> None:
    if not settings.data:
        raise UserError("there is no data. Name files, folders or Hub data sets with --data.")
    start = Pretrained(settings.model, settings.revision)
    sources, tally = find_sources(settings.data, settings.encoding, columns_of(settings)), Tally()
    device = hardware.choose_device(settings.device, settings.threads)
    precision = hardware.choose_precision(settings.precision, device)
    length = start.length(settings.seq_len or start.notes.seq_len)
    if any(source.weight for source in sources):
        console.note("weights are not used: every row is scored once")
    encoder = row_encoder(settings, start, length, None)
    tables = [encoder.encode(source, tally) for source in sources]
    audit.show_tally(tally)
    cutting.check_few_are_cut(row_table.cuts_of(tables), length, start.spec.max_length, is_chosen=True, is_allowed=True)

    model = start.load(device, Storage(hardware.DTYPES[precision], True, settings.base_precision))
    longest = max(int(table.lengths.max()) for table in tables)
    pass_tokens = max(_PASS_TOKENS, longest + _PASS_TOKENS // 2)  # a long start leaves room for the rows that share it
    engine = Engine(model, SFT(), Machine(device=device, precision=precision), pass_tokens, shares_starts=True)
    examples = splits.every_row(tables)
    with console.progress("Scoring", examples.count) as bar:
        metrics, tokens = evaluate(engine, examples, bar.update)
    loss = metrics["loss"]
    if not math.isfinite(loss):
        raise UserError(f"the loss of {settings.model} is not finite in {precision}. Check its weights, or try fp32.")
    result: dict[str, float | str] = {"loss": loss, "perplexity": math.exp(min(700, loss))}
    result |= {"tokens": tokens, "rows": sum(table.read for table in tables), "seq_len": length, "precision": precision}
    if any(table.templated for table in tables):
        result["template"] = encoder.template.origin
    else:
        result["bits_per_byte"] = loss * tokens / math.log(2) / max(1, sum(table.text_bytes for table in tables))
    lines = (f"{name:<14} {value:{'.4f' if isinstance(value, float) else ''}}" for name, value in result.items())
    print(json.dumps(result) if settings.json else console.printable("\n".join(lines)))
