"""Reads a source as finetune does, with a small tokenizer."""

import csv
import datetime
import io
import json

from commands import sentences

from nanotrain.data.chat.fields import Columns
from nanotrain.data.chat.templates import choose_template
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.data.read.row import Tally
from nanotrain.data.sources import find_sources
from nanotrain.data.tokenizer import bpe

TOKENIZER = bpe.train_bpe(sentences(100), 300)
TEMPLATE = choose_template("instruction", TOKENIZER, datetime.date(2000, 1, 1))


def encoded(source, tally=None, limit=1 << 21, template=TEMPLATE, **columns):
    encoder = RowEncoder(TOKENIZER, lambda: template, Columns(**columns), limit, False)
    return encoder.encode(find_sources([str(source)], None, encoder.columns)[0], Tally() if tally is None else tally)


def tokens(source, tally=None, **options):
    rows = encoded(source, tally, **options)
    return rows.tokens, rows.scored, rows.starts


def learned(source, **options):
    """The scored text of each row."""
    rows = encoded(source, **options)
    examples = (rows.at(index).rows[0] for index in range(len(rows)))
    return [TOKENIZER.decode(row.tokens[row.scored].tolist()).replace("<|endoftext|>", "$") for row in examples]


def lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def table(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()
