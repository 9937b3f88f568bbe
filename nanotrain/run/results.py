"""What a run leaves when it has finished: summary.json, loss.png and final/."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Iterable, Mapping
from typing import Any

from nanotrain.common import UserError, __version__, console, files, validation
from nanotrain.formats.hf import card
from nanotrain.formats.hf.tensor_files import RowSource
from nanotrain.ops import hardware
from nanotrain.run import audit, benchmarks, plot, verdict
from nanotrain.run.alarm import Alarm
from nanotrain.run.blueprint import Blueprint
from nanotrain.run.checkpoints import Checkpoints
from nanotrain.run.folder import RunFolder
from nanotrain.run.job import Job
from nanotrain.train import streaming
from nanotrain.train.plan import Plan
from nanotrain.train.state import State, finite_or_none
from nanotrain.train.trainer import Trainer

_ALWAYS_IN_SUMMARY = ("final_loss", "initial_eval_loss", "final_eval_loss", "best_eval_loss")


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


def _metrics(state: State) -> dict[str, float | None]:
    found: dict[str, float | None] = dict.fromkeys(_ALWAYS_IN_SUMMARY)
    found |= {f"initial_{name}": value for name, value in state.initial.items()}
    found |= {f"final_{name}": value for name, value in state.latest.items() if name not in ("lr", "grad_norm")}
    return found | {f"best_{name}": value for name, value in state.best.items() if name.startswith("eval_")}


def summary_of(blueprint: Blueprint, trainer: Trainer, settings: dict[str, Any]) -> dict[str, Any]:
    """The part of summary.json that a user's own loop has too."""
    state, device = trainer.state, trainer.machine.device
    trained, frozen = blueprint.meta_model.count_parameters()
    libraries = {name: importlib.metadata.version(name) for name in ("torch", "tokenizers", "safetensors")}
    return {
        "version": 1,
        "settings": settings,
        "versions": {"nanotrain": __version__, "python": platform.python_version(), **libraries},
        "hardware": hardware.describe(device) | {"processes": trainer.processes.size},
        "backend": hardware.kernels_name(device),
        "parameters": trained + frozen,
        "trained_parameters": trained,
        "steps": state.step,
        "skipped_steps": state.step - state.updates,
        "tokens": state.tokens,
        "computed_tokens": state.computed_tokens,
    }


def finish(
    folder: RunFolder,
    job: Job,
    plan: Plan,
    checkpoints: Checkpoints,
    settings: dict[str, Any],
    alarm: Alarm,
    keeps_best: bool,
) -> None:
    trainer, state, loader, start = checkpoints.trainer, checkpoints.trainer.state, job.data.loader, job.blueprint.start
    result_step = verdict.choose_step(job, checkpoints) if keeps_best else state.step
    was_int8 = bool(folder.chosen.get("int8_base"))
    if result_step != state.step and was_int8:  # on which that step was scored
        state.best = state.best | finite_or_none(alarm.measure())
    problems = alarm.verdict(result_step)
    scores, compared = verdict.scores(job, state, result_step, was_int8) if keeps_best else ({}, {})
    warnings = [problem.text for problem in problems]
    failure = next((problem.text for problem in reversed(problems) if problem.is_failure), None)
    result = state.metrics_at(result_step)
    marks = {
        name.removeprefix(benchmarks.PREFIX): x for name, x in result.items() if name.startswith(benchmarks.PREFIX)
    }
    summary = summary_of(job.blueprint, trainer, settings) | {
        **job.data.counts,
        **job.objective.identity,
        "train_rows": sum(part.count for part in loader.parts),
        "eval_rows": sum(part.count for part in loader.held_out),
        "mix": audit.shares(loader, plan),
        "notes": {description: count for description, count in job.data.tally.items() if count},
        "seconds": round(state.seconds, 2),
        **_metrics(state),
        **scores,
        **({"benchmarks": marks} if marks else {}),
        "best_step": state.best_step,
        "result_step": result_step,
        "warnings": warnings,
        "failure": failure,
    }
    about = {"meaning": job.objective.meaning, "score": job.objective.score, "own_flags": list(job.objective.flags)}

    lines = {"Result": str(folder.final), "Records": f"metrics.jsonl, summary.json and loss.png in {folder.path}"}

    def write(weights: Mapping[str, RowSource]) -> None:
        files.write_json(folder.path / "summary.json", summary)
        plot.draw(folder.path)
        with files.atomic(folder.final) as partial:  # last, because it marks the run as finished
            partial.mkdir()
            job.blueprint.save_result(partial, checkpoints.writer, trainer.model, weights)
            lines.update({} if failure else job.conclude(trainer.model, state.position, partial))
            card.write(partial, summary | about, start.base_name if start else None)

    streaming.on_main(trainer.processes, trainer.parameters, write)
    if job.sample:
        console.say(f"\n{'After training' if keeps_best else 'Sample'}:\n{job.sample(trainer.model)}\n")
    if compared:
        console.say(f"\nOn the {summary['eval_rows']:,} held-out {job.objective.unit}:")
        console.table(compared)
        console.say("")
    console.table({f"Accuracy on {name}": f"{share:.1%}" for name, share in marks.items()} | lines)
    _tell_problems(folder, warnings, failure)  # last, where the eye falls
