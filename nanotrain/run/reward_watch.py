"""Watches a run that learns from rewards, whose loss says nothing: its reward, its signal and what it writes."""

import contextlib
import json
from pathlib import Path

import numpy as np

from nanotrain.common import console, files
from nanotrain.run.divergence import Problem, is_clearly_above
from nanotrain.run.task import Task
from nanotrain.train import loop, rewards
from nanotrain.train.objectives import Metrics
from nanotrain.train.objectives.grpo import GRPO
from nanotrain.train.state import finite_or_none
from nanotrain.train.step import Trainer

FILE = "completions.jsonl"
_MOST_STEPS_WITHOUT_SIGNAL = 10


def _step_of(line: bytes) -> float:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else np.inf
    return np.inf


def _without_signal(metrics: Metrics) -> str:
    if np.isnan(metrics["reward"]):
        return "no reward applies to the completions. Check why the rewards return None"
    cut = f", and {metrics['cut_off']:.0%} are cut off by --max-new-tokens" if metrics["cut_off"] > 0.5 else ""
    return (
        f"all completions of a prompt get the same reward, now {metrics['reward']:.3g} on average{cut}. Unless the "
        "task is learned, give partial credit, raise --temperature or --group-size, or fine-tune on examples first"
    )


class RewardWatch:
    """It stands where Divergence does for other runs."""

    def __init__(self, task: Task, trainer: Trainer, objective: GRPO) -> None:
        self._loader, self._trainer, self._state, self._objective = task.loader, trainer, trainer.state, objective
        self._file: Path | None = None
        self._steps_without_signal = 0
        self._had_signal = trainer.state.step > 0  # for all that is known of earlier steps

    def begin(self, folder: Path) -> None:
        state = self._state
        if self._trainer.processes.is_main:
            self._file = folder / FILE
            lines = self._file.read_bytes().splitlines(keepends=True) if self._file.is_file() else []
            with files.atomic(self._file) as partial:  # steps after the checkpoint come again
                partial.write_bytes(b"".join(line for line in lines if _step_of(line) <= state.step))
        if not state.step and self._loader.held_out:
            measured = loop.held_out_metrics(self._trainer, self._loader)
            state.initial = finite_or_none(measured)
            console.say(f"step 0  held-out reward {measured['eval_reward']:.3f}")
            if state.initial["eval_reward"] is None:
                console.say("warning: no reward applies to the held-out rows, so the last step will be the result.")

    def _write_best_and_worst(self, file: Path) -> None:
        """Of the step's first prompt."""
        completions, values = self._objective.latest
        totals = rewards.totals(values[: self._objective.groups_per_example])
        ranked = np.argsort(-np.nan_to_num(totals, nan=-np.inf), kind="stable").tolist()
        names = [reward.name for reward in self._objective.functions]
        with file.open("a", encoding="ascii", newline="\n") as lines:
            for index in ranked[:1] + ranked[-1:]:
                prompt, _, text, is_cut, _ = completions[index]
                line = {"step": self._state.step, "prompt": prompt.given, "completion": text, "cut_off": is_cut}
                own = finite_or_none(dict(zip(names, values[index].tolist(), strict=True)))
                print(json.dumps(line | {"rewards": own}, default=str), file=lines)

    def step(self, metrics: Metrics, held_out: Metrics) -> None:
        if self._file:
            self._write_best_and_worst(self._file)
        has_signal = metrics["useless_groups"] < 1
        self._had_signal |= has_signal
        self._steps_without_signal = 0 if has_signal else self._steps_without_signal + 1
        if self._steps_without_signal == _MOST_STEPS_WITHOUT_SIGNAL:
            reason = _without_signal(metrics)
            console.say(f"warning: for {_MOST_STEPS_WITHOUT_SIGNAL} steps, no group has had any signal: {reason}.")

    def verdict(self) -> list[Problem]:
        start, best = self._state.initial.get("eval_reward"), self._state.best.get("eval_reward")
        is_long = self._state.step >= _MOST_STEPS_WITHOUT_SIGNAL
        if not self._had_signal:  # which, in a trial of a few steps, may be chance
            text, is_failure = (
                "no group ever had any signal, so nothing was learned: the task is too hard, or is solved",
                is_long,
            )
        elif start is not None and best is not None and best <= start:
            text = f"the held-out reward never rose above where it started: {start:.3f}, and at best {best:.3f}"
            is_failure = is_clearly_above(start, best)
        else:
            return []
        return [Problem(f"{text}. See what the model writes in {FILE}.", is_failure)]
