"""What a run shows of its model, and what it leaves when it has finished: summary.json, loss.png and final/."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nanotrain.common import UserError, __version__, console, files, validation
from nanotrain.formats.hf import card
from nanotrain.formats.hf.tensor_files import RowSource
from nanotrain.ops import hardware
from nanotrain.run import audit, plot
from nanotrain.run.checkpoints import Checkpoints
from nanotrain.run.divergence import Problem
from nanotrain.run.folder import RunFolder
from nanotrain.run.task import Task
from nanotrain.train import streaming
from nanotrain.train.plan import Plan
from nanotrain.train.state import State
from nanotrain.train.step import Trainer

_ALWAYS_IN_SUMMARY = ("final_loss", "initial_eval_loss", "final_eval_loss", "best_eval_loss")


def show_start(task: Task, trainer: Trainer) -> None:
    if task.sample:
        console.say(f"\nBefore training:\n{task.sample(trainer.model)}\n")


def _tell_problems(folder: RunFolder, warnings: Iterable[str], failure: str | None) -> None:
    for problem in warnings:
        if problem != failure:
            console.say(f"warning: {problem}")
    if failure:
        raise UserError(f"the run failed, and {folder.final} is kept only to be looked at: {failure}")


def repeat_problems(folder: RunFolder) -> None:
    """Of a run that finished earlier."""
    warnings, failure = (), None
    with contextlib.suppress(UserError):
        summary = files.read_json(folder.path / "summary.json")
        warnings = validation.checked(summary.get("warnings"), tuple[str, ...], "")
        failure = validation.checked(summary.get("failure"), str | None, "")
    _tell_problems(folder, warnings, failure)


def _take_best(checkpoints: Checkpoints) -> int:
    state = checkpoints.trainer.state
    measure = "reward" if "eval_reward" in state.best else "loss"
    best = state.best.get(f"eval_{measure}")
    if not state.best_step or state.best_step == state.step or best is None:
        return state.step
    try:
        checkpoints.load_weights(state.best_step)
    except UserError as error:
        console.say(f"warning: {error} The result is the last step instead of the best.")
        state.best, state.best_step = state.latest, state.step
        return state.step
    console.say(f"The result is step {state.best_step:,}, which had the best held-out {measure}: {best:.3f}")
    return state.best_step


def _metrics(state: State) -> dict[str, float | None]:
    found: dict[str, float | None] = dict.fromkeys(_ALWAYS_IN_SUMMARY)
    found |= {f"initial_{name}": value for name, value in state.initial.items()}
    found |= {f"final_{name}": value for name, value in state.latest.items() if name not in ("lr", "grad_norm")}
    return found | {f"best_{name}": value for name, value in state.best.items() if name.startswith("eval_")}


def _summary(task: Task, plan: Plan, trainer: Trainer, settings: dict[str, Any]) -> dict[str, Any]:
    state, device = trainer.state, trainer.engine.machine.device
    trained, frozen = task.meta_model.count_parameters()
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "tokenizers", "safetensors")}
    return {
        "version": 1,
        "settings": settings,
        "versions": {"nanotrain": __version__, "python": platform.python_version(), **libraries},
        "hardware": hardware.describe(device) | {"processes": trainer.processes.size},
        "backend": hardware.kernels_name(device),
        "parameters": trained + frozen,
        "trained_parameters": trained,
        **task.counts,
        "train_rows": sum(part.count for part in task.loader.parts),
        "eval_rows": sum(part.count for part in task.loader.held_out),
        "mix": audit.shares(task.loader, plan),
        "notes": {description: count for description, count in task.tally.items() if count},
        "steps": state.step,
        "skipped_steps": state.step - state.updates,
        "tokens": state.tokens,
        "computed_tokens": state.computed_tokens,
        "seconds": round(state.seconds, 2),
        **_metrics(state),
        "best_step": state.best_step,
    }


def finish(
    folder: RunFolder,
    task: Task,
    plan: Plan,
    checkpoints: Checkpoints,
    settings: dict[str, Any],
    verdict: Callable[[], list[Problem]],
) -> None:
    trainer = checkpoints.trainer
    result_step = _take_best(checkpoints) if task.keeps_best else trainer.state.step
    problems = verdict()
    warnings = [problem.text for problem in problems]
    failure = next((problem.text for problem in reversed(problems) if problem.is_failure), None)
    summary = _summary(task, plan, trainer, settings)
    summary |= {"result_step": result_step, "warnings": warnings, "failure": failure}

    def write(weights: Mapping[str, RowSource]) -> None:
        files.write_json(folder.path / "summary.json", summary)
        plot.draw(folder.path)
        with files.atomic(folder.final) as partial:  # last, because it marks the run as finished
            partial.mkdir()
            checkpoints.writer.save(partial, weights)
            card.write(partial, summary, task.start.base_name if task.start else None)

    streaming.on_main(trainer.processes, trainer.parameters, write)
    if task.sample:
        console.say(f"\n{'After training' if task.keeps_best else 'Sample'}:\n{task.sample(trainer.model)}\n")
    records = f"metrics.jsonl, summary.json and loss.png in {folder.path}"
    console.table({"Result": str(folder.final), "Records": records})
    _tell_problems(folder, warnings, failure)  # last, where the eye falls
