"""Writes a tokenizer and token files, and trains nothing."""

import filelock

from nanotrain import console
from nanotrain.data.corpus import Corpus, budgets
from nanotrain.data.readers.row import Tally
from nanotrain.data.sources import find_sources
from nanotrain.errors import UserError
from nanotrain.jobs import audit
from nanotrain.jobs.shape import find_shape
from nanotrain.jobs.training import out_folder
from nanotrain.settings import Prepare


def run(settings: Prepare) -> None:
    sources, tally = find_sources(settings.data), Tally()
    if ready := next((source for source in sources if source.holds_tokens), None):
        raise UserError(f"{ready.name} holds token ids already. Give it to pretrain as --data.")
    shape, out = find_shape(settings, sources), out_folder(settings, sources)
    out.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(out / ".nanotrain.lock").acquire(blocking=False):
            corpus = Corpus(out, settings.text_column, settings.parse_special_tokens)
            tokenizer = shape.tokenizer(corpus, sources)
            limits = zip(sources, budgets(sources, settings.data_tokens), strict=True)
            parts = [corpus.tokenized(source, tokenizer, budget, tally) for source, budget in limits]
            corpus.list_sources(parts)
    except filelock.Timeout:
        raise UserError(f"another process is preparing {out}. Let it finish, or choose another --out.") from None
    audit.show_tally(tally)
    lines = [
        f"{p.source.name}: {p.count:,} tokens, {p.documents:,} documents, in {p.files[0].path.name}" for p in parts
    ]
    console.table(
        {
            "Tokenizer": f"{tokenizer.size:,} tokens",
            "Data": "\n".join(lines),
            "Next": f"python -m nanotrain.pretrain --data {out}",
        }
    )
