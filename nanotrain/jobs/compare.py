"""What differs between some runs, and how each ended."""

import json
import os
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, console, files
from nanotrain.config import run_record
from nanotrain.config.settings import COMMANDS, Compare
from nanotrain.run import plot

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
    if {*differing} & {*run_record.DATA, "seed", "eval_fraction"} and not all(own.get("eval_data") for own in given):
        console.note("these runs may hold out different rows, so evaluate them on one file to compare their losses")
    with files.writing_alone(out):
        plot.draw_comparison([Path(found["run"]) for found in runs], out)
    print(json.dumps({"runs": described, "plot": str(out)}) if settings.json else console.printable(_table(described)))
    console.say(f"Wrote {out}")
