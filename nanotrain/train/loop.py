"""The one loop. It knows steps and named numbers; whoever iterates it reports them, saves and stops."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nanotrain.data import Loader
from nanotrain.train.objectives import Metrics, OnPolicy
from nanotrain.train.plan import Plan
from nanotrain.train.step import StepBatch, Trainer, evaluate

SAMPLE_EXAMPLES = 16


def launched_steps(trainer: Trainer, loader: Loader, plan: Plan) -> Iterator[None]:
    """Launches a step for each item. While a GPU works on it, the next one's batches are read."""

    def prepared() -> StepBatch:
        first = trainer.state.position
        own = trainer.processes.share(range(first, min(first + plan.per_step, plan.examples)))
        return trainer.prepare([loader.at(position) for position in own], own.start - first)

    reads_ahead = trainer.engine.machine.device.type != "cpu" and not isinstance(trainer.engine.objective, OnPolicy)
    ahead = None
    while trainer.state.step < plan.steps:
        trainer.launch(ahead or prepared(), plan.lr(trainer.state.step + 1))
        ahead = prepared() if reads_ahead and trainer.state.step < plan.steps else None
        yield


def _measured(trainer: Trainer, examples: Iterable[Any]) -> Metrics:
    engine = trainer.engine
    if isinstance(engine.objective, OnPolicy):
        return engine.objective.score(engine, examples)
    return evaluate(engine, examples)[0]


def held_out_metrics(trainer: Trainer, loader: Loader) -> Metrics:
    processes = trainer.processes
    means = _measured(trainer, loader.held_out_examples(processes.rank, processes.size))
    return {f"eval_{name}": value for name, value in means.items()}


def sample_metrics(trainer: Trainer, loader: Loader) -> Metrics:
    """On the first examples of the run, which are a random sample of the training data."""
    own = trainer.processes.share(range(min(SAMPLE_EXAMPLES, loader.epoch)))
    means = _measured(trainer, map(loader.at, own))
    return {f"sample_{name}": value for name, value in means.items()}


def train(
    trainer: Trainer, loader: Loader, plan: Plan, must_wait: Callable[[], bool]
) -> Iterator[tuple[Metrics, Metrics, float]]:
    """Runs to the plan's last step. For each step that the host waits for, it yields the metrics, those on held-out
    data if they were due, and the seconds of the steps since the last. `must_wait` is asked after every launch."""
    state, started = trainer.state, time.monotonic()
    always_waits = trainer.engine.machine.device.type == "cpu" or isinstance(trainer.engine.objective, OnPolicy)
    for _ in launched_steps(trainer, loader, plan):
        is_last = state.step == plan.steps
        evaluates = bool(loader.held_out) and (is_last or state.step % plan.eval_every == 0)
        is_first = state.step == 1  # its loss tells where the run began
        if not (must_wait() or is_first or is_last or evaluates or always_waits):
            continue
        metrics = trainer.read() | {"lr": plan.lr(state.step)}
        seconds = time.monotonic() - started
        held_out = held_out_metrics(trainer, loader) if evaluates else {}
        state.record(metrics | held_out)
        state.seconds += time.monotonic() - started
        yield metrics, held_out, seconds
        started = time.monotonic()
    trainer.engine.release_graphs()
