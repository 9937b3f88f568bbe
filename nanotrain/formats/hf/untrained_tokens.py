"""Finds the tokens of the data whose rows a model never learned. LoRA alone cannot give such a row a meaning.

No file says which tokens were trained, so there are two witnesses: the tokenizer, and the rows themselves. Where in
doubt a token counts as untrained, because training a good row does no harm.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nanotrain.common import console
from nanotrain.data import Template, Tokenizer
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.adapter_config import AdapterConfig
from nanotrain.formats.hf.pretrained import Pretrained

_TOKENS_AT_ONCE, _ROWS_AT_ONCE = 1 << 20, 2048
# Of the median distance from the mean row. SmolLM2's unseen chat tokens lie 0.03 from another row, and 0.17 once tuned.
_TWIN_DISTANCE = 0.04
_MOST_NAMED = 12


def used_in(datasets: Sequence[Dataset], vocab_size: int) -> set[int]:
    is_used = np.zeros(vocab_size, bool)
    for dataset in datasets:
        tokens = np.frombuffer(dataset.tokens, np.uint32)
        for first in range(0, len(tokens), _TOKENS_AT_ONCE):  # indexing widens its ids to eight bytes
            is_used[tokens[first : first + _TOKENS_AT_ONCE]] = True
    return set(np.flatnonzero(is_used).tolist())


def _added(tokenizer: Tokenizer) -> dict[int, str]:
    return {token["id"]: token["content"] for token in tokenizer.definition["added_tokens"]}


def by_tokenizer(start: Pretrained, template: Template | None, used: set[int], known_untrained: set[int]) -> set[int]:
    """Added tokens, except those that the model must have met: its begin and end tokens, runs of white space, and
    the tokens of its own chat template. A model that cannot end that template's turns never learned the template."""
    tokenizer, own_template = start.tokenizer, start.tokenizer.chat_template or ""
    end = template.end if template else tokenizer.end
    if end not in start.end_tokens or end in known_untrained:
        own_template = ""
    met = {*start.end_tokens, *tokenizer.begin}
    if own_template:  # which may name these by a variable
        met |= {tokenizer.special.get(text, end) for key, text in tokenizer.named.items() if key != "pad_token"}
    added = _added(tokenizer)
    return {id_ for id_ in used & added.keys() - met if added[id_].strip() and added[id_] not in own_template}


def _nearest_other(table: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """For each of these rows, the least distance to another row, and the greatest cosine with one."""
    rows = table[ids].float()
    least, greatest = torch.full((len(ids),), math.inf), torch.zeros(len(ids))
    for first in range(0, len(table), _ROWS_AT_ONCE):
        others = table[first : first + _ROWS_AT_ONCE].float()
        is_itself = ids[:, None] == torch.arange(first, first + len(others))
        distances = torch.cdist(rows, others).masked_fill(is_itself, math.inf)
        cosines = (F.normalize(rows) @ F.normalize(others).T).masked_fill(is_itself, 0)
        least, greatest = least.minimum(distances.amin(1)), greatest.maximum(cosines.amax(1))
    return least, greatest


def by_rows(table: Tensor, tokenizer: Tokenizer, used: set[int], init_std: float) -> set[int]:
    """Rows that are still as resize_token_embeddings made them, or as training leaves those that it never reaches."""
    chunks, (size, width) = table.split(_ROWS_AT_ONCE), table.shape
    mean = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / size
    from_mean = torch.cat([(chunk.float() - mean).norm(dim=1) for chunk in chunks])
    spread = from_mean.median()
    is_mean = from_mean < 0.01 * mean.norm() + 0.001 * spread  # but for rounding
    found = used & set(is_mean.nonzero().flatten().tolist())

    # Ordinary vocabularies have rare tokens with rows like the following too, and those stay as they are.
    ids = torch.tensor(sorted(id_ for id_ in used & _added(tokenizer).keys() if id_ < size), dtype=torch.int64)
    distances, cosines = _nearest_other(table, ids)
    norms = table[ids].float().norm(dim=1)
    is_blank = distances.minimum(norms) < _TWIN_DISTANCE * spread  # unseen rows drift together, or decay to nothing
    # A row that was drawn at random has the initial norm, and no neighbour but by chance.
    has_initial_norm = (norms / init_std - math.sqrt(width)).abs() < 3  # four standard deviations
    is_alone = cosines * math.sqrt(width) < math.sqrt(2 * math.log(size)) + 1.5
    is_appended = ids >= len(tokenizer.definition["model"]["vocab"])
    return found | set(ids[is_blank | (is_appended & has_initial_norm & is_alone)].tolist())


def find(
    start: Pretrained,
    config: AdapterConfig,
    template: Template | None,
    datasets: Sequence[Dataset],
    reads_weights: bool,
) -> list[int]:
    """Those of the data whose rows this adapter leaves frozen, and could train."""
    family = start.spec.family
    if not (open_tables := config.tables_for_rows(family, start.base_spec.config.tied)):
        return []
    rows, used = config.listed_rows(family), used_in(datasets, start.spec.config.vocab_size)
    frozen, found = used - set.intersection(*(set(rows.get(table, ())) for table in open_tables)), set[int]()
    if reads_weights:  # the embedding where possible: in a head, a token that is only ever read looks untrained
        found = by_rows(start.stored_table(open_tables[0]), start.tokenizer, frozen, start.spec.config.init_std)
    return sorted(found | by_tokenizer(start, template, frozen, found))


def described(start: Pretrained, ids: Sequence[int]) -> str:
    names = [start.tokenizer.decode([id_]) for id_ in ids[:_MOST_NAMED]]
    more = f" and {len(ids) - _MOST_NAMED:,} more" if len(ids) > _MOST_NAMED else ""
    return f"{start.name} has probably never learned {' '.join(n if n.strip() else repr(n) for n in names)}{more}"


def trained_too(start: Pretrained, config: AdapterConfig, ids: Sequence[int]) -> AdapterConfig:
    console.note(f"{described(start, ids)}, so their embeddings are trained too")
    return config.with_rows(model_folder.on_meta(start.base_spec), start.spec.family, ids)
