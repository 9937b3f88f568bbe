"""Which step of a fine-tune is its result, and how that scores beside what needs no training."""

import math
from collections import Counter
from typing import Any

from nanotrain.common import UserError, console, statistics
from nanotrain.data import Group, Loader
from nanotrain.run.checkpoints import Checkpoints
from nanotrain.run.job import Job
from nanotrain.train.state import Numbers, State

_PARTS = 32  # of the held-out rows, on each of which two steps are compared
_MOST_COUNTED = 20_000  # training rows, to find the commonest answer


def _scores(job: Job, checkpoints: Checkpoints) -> list[float]:
    examples, objective = job.data.loader.held_out_examples(), job.objective
    parts = filter(None, (examples[first::_PARTS] for first in range(_PARTS)))
    return [objective.evaluate(checkpoints.trainer, part)[objective.score] for part in parts]


def choose_step(job: Job, checkpoints: Checkpoints) -> int:
    """It leaves that step's weights in the trainer. The last has learned from the most rows, so the one with the best
    held-out score takes its place only if the rows can tell them apart, or if the last is worse than the start."""
    state, name = checkpoints.trainer.state, job.objective.score
    best, last, first = (numbers.get(f"eval_{name}") for numbers in (state.best, state.latest, state.initial))
    if not state.best_step or state.best_step == state.step or best is None:
        return state.step
    accuracy = state.latest.get("eval_accuracy")
    if accuracy and accuracy > (state.best.get("eval_accuracy") or 0):  # surer mistakes can raise the loss meanwhile
        return state.step
    sign = -1 if job.objective.is_higher_better else 1
    has_failed = last is None or sign * last > (math.inf if first is None else sign * first)
    of_last = [] if has_failed else _scores(job, checkpoints)
    try:
        checkpoints.load_weights(state.best_step)
    except UserError as error:
        console.say(f"warning: {error} The result is the last step instead of the best.")
        state.best, state.best_step = state.latest, state.step
        return state.step
    # Scored anew, it may be behind: the base may have been int8 then.
    leads = [] if has_failed else [sign * (a - b) for a, b in zip(of_last, _scores(job, checkpoints), strict=True)]
    if has_failed or (sum(leads) > 0 and statistics.is_beyond_noise(leads)):
        console.say(f"The result is step {state.best_step:,}, which had the best held-out {name}")
        return state.best_step
    checkpoints.load_weights(state.step)
    return state.step


def _answer(example: Group) -> bytes:
    return example.rows[0].tokens[example.rows[0].scored].tobytes()


def _commonest_accuracy(loader: Loader) -> float:
    ((commonest, _),) = Counter(map(_answer, loader.distinct(min(loader.epoch, _MOST_COUNTED)))).most_common(1)
    held_out = list(map(_answer, loader.held_out_examples()))
    return held_out.count(commonest) / len(held_out)


def scores(job: Job, state: State, step: int, began_on_int8: bool) -> tuple[dict[str, Any], dict[str, str]]:
    """Of the held-out rows: for summary.json, and to show."""
    loader, name = job.data.loader, job.objective.score
    result, rows = state.metrics_at(step), sum(part.count for part in loader.held_out)
    found = {f"result_{key}": value for key, value in result.items() if key.startswith("eval_")}

    def line(numbers: Numbers) -> str:
        shares = [value for key, value in numbers.items() if key.startswith("eval_") and key.endswith("accuracy")]
        shown = [statistics.described(share, rows) for share in shares if share is not None]
        return ", ".join(
            shown + [f"{name} {value:.3f}" for value in [numbers.get(f"eval_{name}")] if value is not None]
        )

    lines, more = {job.objective.untuned + ", in int8" * began_on_int8: line(state.initial)}, dict[str, Any]()
    if (accuracy := result.get("eval_accuracy")) is not None:
        more["result_accuracy_interval"] = statistics.interval(round(accuracy * rows), rows)
        more["commonest_accuracy"] = _commonest_accuracy(loader)
        lines["Commonest answer"] = statistics.described(more["commonest_accuracy"], rows)
    return found | more, {title: text for title, text in (lines | {"Trained": line(result)}).items() if text}
