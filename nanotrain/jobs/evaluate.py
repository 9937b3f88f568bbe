"""A model's loss on every row of some data."""

import json
import math

from nanotrain import console
from nanotrain.data.fields import Columns
from nanotrain.data.readers.row import Tally
from nanotrain.data.rows import RowEncoder
from nanotrain.data.sources import check_has_columns, find_sources
from nanotrain.data.splits import every_row
from nanotrain.errors import UserError
from nanotrain.jobs import audit
from nanotrain.jobs.pretrained import Pretrained
from nanotrain.settings import Evaluate
from nanotrain.train import hardware
from nanotrain.train.engine import Arrangement, Engine
from nanotrain.train.step import summed_loss

_PASS_TOKENS = 2048


def run(settings: Evaluate) -> None:
    if not settings.data:
        raise UserError("there is no data. Name files, folders or Hub data sets with --data.")
    sources, start, tally = find_sources(settings.data), Pretrained(settings.model, settings.revision), Tally()
    device = hardware.choose_device(settings)
    precision = hardware.choose_precision(settings, device)
    trained_length = start.notes.get("seq_len")
    length = start.length(settings.seq_len or (trained_length if type(trained_length) is int else None))
    columns = Columns(settings.text_column, settings.prompt_column, settings.response_column)
    check_has_columns(sources, columns.text, columns.prompt, columns.response)
    if any(source.weight for source in sources):
        console.note("weights are not used: every row is scored once")
    special = settings.parse_special_tokens
    encoder = RowEncoder(
        start.tokenizer,
        lambda: start.template(settings.template, None, special),
        columns,
        length,
        special,
        whole_text=True,
    )
    tables = [encoder.encode(source, tally) for source in sources]
    audit.show_tally(tally)

    model, examples = start.load(device, hardware.DTYPES[precision], True, settings.base_precision), every_row(tables)
    hardware.keep_freed_memory()
    with console.progress("Scoring", examples.count, iterable=examples) as counted:
        nats, tokens = summed_loss(Engine(model, Arrangement(device, _PASS_TOKENS)), counted)
    if not math.isfinite(nats):
        raise UserError(f"the loss of {settings.model} is not finite in {precision}. Check its weights, or try fp32.")
    result: dict[str, float | str] = {"loss": nats / tokens, "perplexity": math.exp(min(700, nats / tokens))}
    result |= {"tokens": tokens, "rows": sum(table.read for table in tables), "seq_len": length, "precision": precision}
    if any(table.templated for table in tables):
        result["template"] = encoder.template.origin
    else:
        result["bits_per_byte"] = nats / math.log(2) / max(1, sum(table.text_bytes for table in tables))
    lines = (f"{name:<14} {value:{'.4f' if isinstance(value, float) else ''}}" for name, value in result.items())
    print(json.dumps(result) if settings.json else "\n".join(lines))
