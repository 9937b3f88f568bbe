"""Writes a tokenizer and token files, and trains nothing."""

from collections.abc import Sequence

import filelock

from nanotrain import console, recipes
from nanotrain.data.corpus import Corpus, budgets
from nanotrain.data.readers.row import Tally
from nanotrain.data.sources import Source, find_sources
from nanotrain.data.windows import USUAL_MOST_TOKENS
from nanotrain.errors import UserError
from nanotrain.files import make_folder
from nanotrain.jobs import audit
from nanotrain.jobs.shape import find_shape
from nanotrain.jobs.training import out_folder
from nanotrain.settings import Prepare, Pretrain


def _budgets(settings: Prepare, sources: Sequence[Source]) -> list[int | None]:
    """Without --data-tokens, files are read whole, and a Hub stream as far as the recipe's length in tokens."""
    if settings.data_tokens or all(source.files for source in sources):
        return budgets(sources, settings.data_tokens)
    tokens = recipes.values_for(settings.recipe, Pretrain).get("tokens") if settings.recipe else None
    if not tokens:
        console.note("a Hub data set is read to its end; --data-tokens would stop it sooner")
    shares = zip(sources, budgets(sources, tokens and tokens + USUAL_MOST_TOKENS), strict=True)
    return [None if source.files else budget for source, budget in shares]


def run(settings: Prepare) -> None:
    sources, tally = find_sources(settings.data), Tally()
    if ready := next((source for source in sources if source.holds_tokens), None):
        raise UserError(f"{ready.name} holds token ids already. Give it to pretrain as --data.")
    shape, out = find_shape(settings, sources), out_folder(settings, sources)
    make_folder(out)
    try:
        with filelock.FileLock(out / ".nanotrain.lock").acquire(blocking=False):
            corpus = Corpus(out, settings.text_column, settings.parse_special_tokens)
            tokenizer = shape.tokenizer(corpus, sources)
            limits = zip(sources, _budgets(settings, sources), strict=True)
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
            "Next": f"nanotrain pretrain --data {out}",
        }
    )
