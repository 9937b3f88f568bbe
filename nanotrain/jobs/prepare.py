"""Writes a tokenizer and token files, and trains nothing."""

from collections.abc import Sequence
from pathlib import Path

from nanotrain.common import UserError, console, files
from nanotrain.config import recipes
from nanotrain.config.settings import Prepare, Pretrain
from nanotrain.data import Tally
from nanotrain.data.chat.fields import Columns
from nanotrain.data.corpus import corpus, windows
from nanotrain.data.corpus.corpus import Corpus
from nanotrain.data.sources import Source, find_sources
from nanotrain.formats.hf import shape
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.formats.hf.spec import Spec
from nanotrain.run import audit


def text_columns(settings: Prepare) -> Columns:
    return Columns(settings.text_column, text_only=True)


def find_shape(
    settings: Prepare, name: str, sources: Sequence[Source], revision: str | None = None, spec: Spec | None = None
) -> shape.Shape:
    """`name` stands for --model. A `spec` replaces the shape of that name."""
    if not recipes.is_shape(name, settings.recipe):
        return shape.from_weights(Pretrained(name, revision), bool(settings.tokenizer or settings.vocab_size))
    spec = spec or (shape.recipe_shape(name) if recipes.is_recipe(name, settings.recipe) else shape.config_shape(name))
    return shape.from_scratch(spec, sources, settings.tokenizer, settings.vocab_size, settings.vocab_may_grow)


def _budgets(settings: Prepare, sources: Sequence[Source]) -> list[int | None]:
    """Without --data-tokens, files are read whole, and a Hub stream as far as the recipe's length in tokens."""
    if settings.data_tokens or all(source.files for source in sources):
        return corpus.budgets(sources, settings.data_tokens)
    tokens = recipes.values_for(settings.recipe, Pretrain).get("tokens") if settings.recipe else None
    if not tokens:
        console.note("a Hub data set is read to its end; --data-tokens would stop it sooner")
    return corpus.stream_budgets(sources, tokens and tokens + windows.USUAL_MOST_TOKENS)


def run(settings: Prepare) -> None:
    sources, tally = find_sources(settings.data, settings.encoding, text_columns(settings)), Tally()
    if ready := next((source for source in sources if source.holds_tokens), None):
        raise UserError(f"{ready.name} holds token ids already. Give it to pretrain as --data.")
    found = find_shape(settings, settings.model or recipes.DEFAULT_SHAPE, sources)
    out = Path(settings.out or "")
    files.make_folder(out)
    with files.lock(out / ".nanotrain.lock"):
        corpus = Corpus(out, settings.text_column, settings.parse_special_tokens)
        tokenizer = found.tokenizer(corpus, sources)
        limits = zip(sources, _budgets(settings, sources), strict=True)
        parts = [corpus.tokenized(source, tokenizer, budget, tally) for source, budget in limits]
        corpus.list_sources(parts)
    audit.show_tally(tally)
    data = [f"{p.source.name}: {p.count:,} tokens, {p.documents:,} documents, in {p.files[0].path.name}" for p in parts]
    next_command = f"nanotrain pretrain --data {out}"
    rows = {"Tokenizer": f"{tokenizer.size:,} tokens", **audit.describe_files(sources), "Data": "\n".join(data)}
    console.table(rows | {"Next": next_command})
