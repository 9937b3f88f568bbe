"""What differs between some runs, and how each ended."""

import json
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanotrain.common import UserError, console, files, statistics
from nanotrain.config import run_record
from nanotrain.config.settings import COMMANDS, Compare, Evaluate
from nanotrain.run import plot

if TYPE_CHECKING:
    from nanotrain.jobs.evaluate import Measured

_RESULTS = (
    *("steps", "tokens", "seconds", "result_step", "final_loss"),
    *("initial_eval_loss", "final_eval_loss", "best_eval_loss", "final_eval_accuracy", "best_eval_accuracy"),
    *("final_eval_pair_accuracy", "initial_eval_reward", "final_eval_reward", "best_eval_reward"),
)
_WIDEST_CELL = 40


def _results_so_far(folder: Path) -> dict[str, Any]:
    series = plot.read_series(folder)
    found = {f"final_{name}": points[-1][1] for name, points in series.items()}
    found["steps"] = max((points[-1][0] for points in series.values()), default=0)
    return found | {"best_eval_loss": min((value for _, value in series["eval_loss"]), default=None)}


def _described(name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """What it was given, and what came of it."""
    folder = (
        Path(name).parent if Path(name).name == "final" and not Path(name, run_record.FILE).exists() else Path(name)
    )
    if not (record := run_record.read(folder)) or record.command not in COMMANDS:
        raise UserError(f"{name} holds no run. Name the folders that pretrain or finetune had as --out.")
    settings = {"command": record.command} | record.values_for(COMMANDS[record.command])
    settings |= {key: value[:8] for key, value in record.identity.items() if key in run_record.DATA}
    settings |= {key: value for key, value in record.identity.items() if key.startswith("model.")}
    has_finished = (folder / "final").is_dir() and (folder / "summary.json").is_file()
    found = files.read_json(folder / "summary.json") if has_finished else _results_so_far(folder)
    results = {"run": str(folder), "finished": has_finished} | {key: found.get(key) for key in _RESULTS}
    return settings, results | {"warnings": found.get("warnings") or []}


def _measured(run: Path, data: tuple[str, ...]) -> "Measured":
    from nanotrain.jobs import evaluate  # which takes seconds

    steps = [] if (run / "final").is_dir() else run_record.saved_steps(run)
    model = run_record.checkpoint_path(run, steps[-1]) if steps else run
    try:
        return evaluate.measure(Evaluate(model=str(model), data=data), answers_if_exact=True)
    except UserError as error:
        raise UserError(f"{run} cannot be scored: {error}") from None


def _scored(runs: Sequence[str], data: tuple[str, ...]) -> list[dict[str, Any]]:
    """What evaluate finds for each, and whether the best is ahead of it by more than noise."""
    found = [_measured(Path(run), data) for run in runs]
    best = max(range(len(runs)), key=lambda index: sum(found[index].by_row))
    scores = []
    for index, (result, by_row) in enumerate(found):
        if not (is_paired := len(by_row) == len(found[best].by_row)):
            console.note(f"{runs[index]} divides the text otherwise than {runs[best]}, so they cannot be tested")
        is_behind = is_paired and statistics.is_beyond_noise(map(operator.sub, found[best].by_row, by_row))
        scores.append(result | {"is_best": index == best, "beyond_noise": is_behind if is_paired else None})
    return scores


def _on_data(runs: list[dict[str, Any]]) -> list[str]:
    lines, width = [], max(len(run["run"]) for run in runs)
    for run in runs:
        found = run["data"]
        shown = [f"{name} {found[name]:.4f}" for name in ("loss", "bits_per_byte") if name in found]
        shown[:0] = [
            statistics.described(found[n], found[count]) for n, count in statistics.COUNTS.items() if n in found
        ]
        verdict = {True: "behind the best, beyond noise", False: "within noise of the best", None: "not tested"}
        shown.append("the best" if found["is_best"] else verdict[found["beyond_noise"]])
        lines.append(f"{run['run']:<{width}}  {', '.join(shown)}")
    return ["", "On --data:", *lines]


def _cell(value: Any) -> str:
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value)) or None
    if isinstance(value, bool) or value is None:
        return {True: "yes", False: "no", None: "-"}[value]
    text = " ".join((f"{value:.5g}" if isinstance(value, float) else str(value)).split())
    return text if len(text) <= _WIDEST_CELL else f"{text[:12]}...{text[15 - _WIDEST_CELL :]}"


def _table(runs: list[dict[str, Any]]) -> str:
    rows = [["", *(run["run"] for run in runs)]]
    rows += [[name, *(_cell(run["settings"][name]) for run in runs)] for name in runs[0]["settings"]]
    rows += [[""] * len(rows[0])]
    shown = [name for name in ("finished", *_RESULTS) if any(run[name] is not None for run in runs)]
    rows += [[name, *(_cell(run[name]) for run in runs)] for name in shown]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += _on_data(runs) if "data" in runs[0] else []
    return "\n".join(lines + [f"{run['run']}: {warning}" for run in runs for warning in run["warnings"]])


def run(settings: Compare) -> None:
    if not settings.runs:
        raise UserError("there are no runs. Name their folders: nanotrain compare runs/a runs/b")
    out = Path(settings.out)
    if out.suffix.lower() != ".png" or (os.path.lexists(out) and not plot.is_comparison(out)):
        raise UserError(f"{out} is no place for the plot. Give --out a new name that ends in .png.")
    given, runs = zip(*map(_described, settings.runs), strict=True)
    names = dict.fromkeys(name for own in given for name in own)
    differing = [name for name in names if any(own.get(name) != given[0].get(name) for own in given)]
    described = [
        found | {"settings": {n: own.get(n) for n in differing}} for own, found in zip(given, runs, strict=True)
    ]
    if settings.data:
        scores = _scored([found["run"] for found in runs], settings.data)
        described = [found | {"data": own} for found, own in zip(described, scores, strict=True)]
    elif {*differing} & {*run_record.DATA, "seed", "eval_fraction"} and not all(own.get("eval_data") for own in given):
        console.note("these runs may hold out different rows, so give --data one file to score them on")
    with files.writing_alone(out):
        plot.draw_comparison([Path(found["run"]) for found in runs], out)
    print(json.dumps({"runs": described, "plot": str(out)}) if settings.json else console.printable(_table(described)))
    console.say(f"Wrote {out}")
