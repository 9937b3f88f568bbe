"""How many tokens of each source to prepare. None stands for all."""

import math
from collections.abc import Sequence

from nanotrain.common import console
from nanotrain.data.read.sources import Source

_DRY_RUN_HUB_TOKENS = 2_000_000


def shared(sources: Sequence[Source], total: int | None) -> list[int | None]:
    """Each source's part of a token budget: by weight, else by size, else equal."""
    sizes = [source.size for source in sources]
    shares = [source.weight or (size if all(sizes) else 1) for source, size in zip(sources, sizes, strict=True)]
    return [total and math.ceil(total * share / sum(shares)) for share in shares]


def for_streams(sources: Sequence[Source], total: int | None, spare: int = 0) -> list[int | None]:
    """Files are read whole, and a Hub data set stops at its part of `total`."""
    parts = zip(sources, shared(sources, total), strict=True)
    return [budget + spare if budget and not source.files else None for source, budget in parts]


def for_dry_run(sources: Sequence[Source], budgets: Sequence[int | None]) -> list[int | None]:
    most = _DRY_RUN_HUB_TOKENS
    if not all(source.files for source in sources):
        console.note(f"a dry run reads {most:,} tokens of a Hub data set, so a real run repeats less")
    parts = zip(sources, budgets, strict=True)
    return [budget if source.files else min(budget or most, most) for source, budget in parts]
