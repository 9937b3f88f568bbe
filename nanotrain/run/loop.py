"""The one loop: it draws a step's examples, has the trainer take the step, and then reports, saves and stops."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nanotrain.data import Group, Loader
from nanotrain.run.alarm import Alarm
from nanotrain.run.benchmarks import Benchmarks
from nanotrain.run.monitor import Monitor
from nanotrain.run.report import Report
from nanotrain.train.objectives import Objective
from nanotrain.train.objectives.custom import UserCodeError
from nanotrain.train.plan import Plan, Throughput
from nanotrain.train.state import State
from nanotrain.train.trainer import Trainer

_LONGEST_TRIAL = 10  # seconds
_FINISHING = 3  # seconds, to draw and write the results


class _Drawn(Sequence[Group]):
    """A step's examples. They are read when asked for, since a rank needs only its share."""

    def __init__(self, loader: Loader, plan: Plan, position: int) -> None:
        self._loader, self._positions = loader, range(position, min(position + plan.per_step, plan.examples))

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        return self._loader.at(self._positions[index])


def steps(trainer: Trainer, objective: Objective, loader: Loader, plan: Plan) -> Iterator[None]:
    """Takes a step for each item. While a GPU works on it, the next one's batch is made."""
    reads_ahead = trainer.machine.device.type != "cpu" and not objective.is_on_policy
    state, ahead = trainer.state, None
    while state.step < plan.steps:
        examples = _Drawn(loader, plan, state.position)
        trainer.forward_backward(ahead or objective.prepare(trainer, examples))
        trainer.step(plan.lr(state.step + 1))
        state.position += len(examples)
        if reads_ahead and state.step < plan.steps:
            ahead = objective.prepare(trainer, _Drawn(loader, plan, state.position))
        yield


def train(
    trainer: Trainer,
    objective: Objective,
    loader: Loader,
    plan: Plan,
    monitor: Monitor,
    report: Report,
    alarm: Alarm,
    benchmarks: Benchmarks,
    at_end: Callable[[], None],
) -> None:
    """To the plan's last step. The host waits for a GPU only where it needs a step's numbers. `at_end` comes
    between the last step and its score."""
    state, started, reported = trainer.state, time.monotonic(), trainer.state.step
    always_waits = trainer.machine.device.type == "cpu" or objective.is_on_policy
    try:
        for _ in steps(trainer, objective, loader, plan):
            is_last = state.step == plan.steps
            is_due = is_last or state.step % plan.eval_every == 0
            evaluates = is_due and bool(loader.held_out or benchmarks)
            logs = is_last or evaluates or state.step % plan.log_every == 0
            if not (monitor.poll() or logs or always_waits or state.step == 1):  # the first tells where the run began
                continue
            metrics = trainer.read() | {"lr": plan.lr(state.step)}
            seconds = time.monotonic() - started
            if is_last:
                at_end()
            held_out = alarm.measure() if evaluates and loader.held_out else {}
            metrics |= benchmarks.measure(trainer, is_last) if evaluates else {}
            state.record(metrics | held_out, f"eval_{objective.score}", objective.is_higher_better)
            state.seconds += time.monotonic() - started
            report.step(metrics, held_out, seconds, logs)
            reported = state.step
            alarm.step(metrics, held_out)
            monitor.check_converging(is_last, held_out.get("eval_loss", 0))
            monitor.save_if_due(is_last)
            started = time.monotonic()
    except UserCodeError as error:
        advice = monitor.after_user_error(is_step_whole=state.step == reported)  # not on held-out rows
        raise UserCodeError(f"{error} {advice}") from error.__cause__
    trainer.release_graphs()


def measure_throughput(
    trainer: Trainer, objective: Objective, loader: Loader, plan: Plan, budget: float, command_started: float
) -> Throughput:
    """Takes real steps at a learning rate of 0, for 3% of `budget` seconds, and leaves the trainer as it was."""
    objective.begin(trainer, None)
    trial = steps(trainer, objective, loader, dataclasses.replace(plan, steps=1 << 60, examples=1 << 60, peak_lr=0.0))
    for _ in range(3 if trainer.machine.compiles else 1):  # these compile, record graphs and take memory
        next(trial)
    trainer.read()
    started, before = time.monotonic(), dataclasses.replace(trainer.state)
    for _ in trial:
        trainer.read()
        seconds = time.monotonic() - started
        if any(trainer.processes.gather(seconds > min(_LONGEST_TRIAL, 0.03 * budget))):
            break
    tokens = float(trainer.state.tokens - before.tokens)
    if objective.new_tokens:  # a plan counts the loader's tokens, which are those of the prompts
        tokens = float((trainer.state.position - before.position) * loader.mean_length)
    trainer.state = State()
    trainer.optimizer.reset()
    # The held-out loss at the end, and before a fine-tune: a forward pass costs up to half of a training one.
    scoring = sum(part.tokens for part in loader.held_out) * seconds / tokens / objective.groups_per_example
    return Throughput(
        seconds / tokens, time.monotonic() - command_started + scoring + _FINISHING, objective.least_share
    )
