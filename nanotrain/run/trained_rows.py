"""Which rows of the embedding and head a LoRA run trains."""

from collections.abc import Sequence

from nanotrain.common import console
from nanotrain.data import Template, Tokenizer
from nanotrain.data.datasets.row_table import Rows
from nanotrain.formats.hf import model_folder, untrained_tokens
from nanotrain.formats.hf.adapter_config import AdapterConfig
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.run import free_memory, setup
from nanotrain.run.checkpoints import saved_adapter
from nanotrain.run.folder import RunFolder
from nanotrain.run.session import Session
from nanotrain.train import memory

_MOST_NAMED = 12


def _named(tokenizer: Tokenizer, ids: set[int]) -> str:
    names = [tokenizer.decode([id_]) for id_ in sorted(ids)[:_MOST_NAMED]]
    more = f" and {len(ids) - _MOST_NAMED:,} more" if len(ids) > _MOST_NAMED else ""
    return console.printable(" ".join(name if name.strip() else repr(name) for name in names)) + more


def _check_could_fit(session: Session, config: AdapterConfig, start: Pretrained, length: int) -> None:
    """A hopeless model is refused before its weights are downloaded."""
    model, free = model_folder.on_meta(start.spec), free_memory.available(session.machine.device)
    config.apply(model.requires_grad_(False), start.spec.family, seed=0)
    estimate = setup.estimate_for(session.settings, session.machine, model, length, free)
    memory.check_fits(estimate, length, length, free, could_freeze=False)


def with_untrained_tokens(
    session: Session,
    folder: RunFolder,
    config: AdapterConfig,
    start: Pretrained,
    template: Template | None,
    tables: Sequence[Rows],
    length: int,
) -> AdapterConfig:
    """A run that has saved keeps its rows, whichever release chose them. A dry run asks the tokenizer alone."""
    family, saved = start.spec.family, saved_adapter(folder.path, folder.final)
    if saved:
        listed = AdapterConfig.read(saved, str(saved)).json.get("trainable_token_indices")
        config = config.changed(trainable_token_indices=listed) if listed else config
    open_tables = config.tables_for_rows(family, start.base_spec.config.tied)
    if not open_tables:
        return config
    rows, used = config.listed_rows(family), untrained_tokens.used_in(tables, start.spec.config.vocab_size)
    frozen = used - set.intersection(*(set(rows.get(table, ())) for table in open_tables))

    untrained: set[int] = set()
    if not saved and not session.settings.dry_run:
        _check_could_fit(session, config, start, length)
        # The embedding where possible: in a head, a token that is only ever read looks untrained.
        table = start.stored_table(open_tables[0])
        untrained = untrained_tokens.by_rows(table, start.tokenizer, frozen, start.spec.config.init_std)
    untrained |= untrained_tokens.by_tokenizer(start, template, frozen, untrained)
    untrained = set(folder.processes.on_main(lambda: sorted(untrained)))
    if not untrained:
        return config
    finding = f"{start.name} has probably never learned {_named(start.tokenizer, untrained)}"
    if saved:
        console.say(f"warning: {finding}, and this run keeps their rows frozen, as it began. A new --out trains them.")
        return config
    console.note(f"{finding}, so their embeddings are trained too")
    return config.with_rows(model_folder.on_meta(start.base_spec), family, sorted(untrained))
