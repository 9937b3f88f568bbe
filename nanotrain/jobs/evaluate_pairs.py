"""How often a model prefers the chosen answer of a pair, beside what its reference does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nanotrain.common import UserError, console
from nanotrain.config import defaults, run_record
from nanotrain.data import Pair
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.train.engine import Engine
from nanotrain.train.objectives import dpo


def reference_of(start: Pretrained) -> tuple[Pretrained | None, float]:
    """And beta. It is what the model's DPO run started from or, for any other adapter, its base."""
    run = run_record.holding(start.folder)
    record = run_record.read(run) if run else None
    if not record or record.identity.get("objective") != "dpo":
        reads_the_same_tokens = start.spec.config.vocab_size == start.base_spec.config.vocab_size
        base = Pretrained(start.base_name, start.base_commit) if start.adapter and reads_the_same_tokens else None
        return base, defaults.DPO_BETA
    problem = f"pairs are judged against {record.chosen['reference']}, which the run in {run} started from"
    revision = record.chosen.get("commit") or record.settings.get("revision")
    try:
        reference = Pretrained(record.chosen["reference"], revision)
    except UserError as error:
        raise UserError(f"{problem}: {error}") from None
    if reference.content() != record.identity["content.model"]:
        raise UserError(f"{problem}, and that model has changed since. Restore it.")
    return reference, record.identity["dpo_beta"]


def log_probs(engine: Engine, pairs: Sequence[Pair], title: str) -> np.ndarray:
    """(pairs, 2)."""
    rows, known = dpo.distinct_answers(pairs), dict[int, float]()
    with console.progress(title, len(rows)) as bar:
        for found in dpo.answer_log_probs(engine, rows):
            known |= found
            bar.update(len(found))
    return np.array([[known[dpo.key_of(row)] for row in pair] for pair in pairs])


def _share_above(first: np.ndarray, second: np.ndarray) -> float:
    """A tie counts half."""
    return float(np.mean((first > second) + (first == second) / 2))


def results(pairs: Sequence[Pair], own: np.ndarray, reference: np.ndarray | None, beta: float) -> dict[str, Any]:
    """Without a reference, an answer's reward is its log-probability alone."""
    chosen, rejected = (beta * (own - (0 if reference is None else reference))).T
    lengths = np.array([[row.targets for row in pair] for pair in pairs])
    return {
        "loss": float(np.logaddexp(0, rejected - chosen).mean()),
        "pair_accuracy": float(np.mean(chosen > rejected)),
        "margin": float(np.mean(chosen - rejected)),
        "chosen_reward": float(chosen.mean()),
        "rejected_reward": float(rejected.mean()),
        "chosen_is_likelier": _share_above(*own.T),
        "chosen_is_longer": _share_above(*lengths.T),
        "pairs": len(pairs),
        "beta": beta,
    }
