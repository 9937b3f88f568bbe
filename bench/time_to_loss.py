"""Held-out bits a byte against seconds of training: a plain transformers AdamW loop, and our tuned Muon.

Both take the same shape, tokenizer and windows, in the same order. Each run has a process of its own, and they take
turns step by step, so that a machine whose speed drifts treats them alike.
"""

import argparse
import json
import math
import os
import sys
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.timing import Contestant
from nanotrain import cli
from nanotrain.config import recipes

Run = tuple[int, float | None]  # steps, and for transformers the learning rate


def _by_turns(arguments: argparse.Namespace, runs: dict[str, Run]) -> dict[str, list[dict[str, Any]]]:
    shape = arguments.shape if recipes.built_in_path(arguments.shape) else os.path.abspath(arguments.shape)
    paths = {"data": os.path.abspath(arguments.out / "data"), "held_out": os.path.abspath(arguments.held_out)}
    contestants = {}
    for name, (steps, lr) in runs.items():
        task = paths | {"shape": shape, "batch_size": arguments.batch_size, "steps": steps, "baseline_lr": lr}
        task["seed"] = arguments.seed
        contestants[name] = Contestant(name, task, {}, "-m", "bench.time_to_loss_worker")
    curves: dict[str, list[dict[str, Any]]] = {name: [] for name in runs}
    turns = [((step - 0.5) / steps, name, step) for name, (steps, _) in runs.items() for step in range(1, steps + 1)]
    for _, name, step in sorted(turns):
        contestant, steps = contestants[name], runs[name][0]
        contestant.step(after_another=len(runs) > 1)
        if step in {math.ceil(steps * part / arguments.points) for part in range(1, arguments.points + 1)}:
            seconds, bits = sum(contestant.seconds), contestant.ask("score")
            tokens = step * contestant.facts["step_tokens"]
            curves[name].append({"tokens": tokens, "seconds": seconds, "bits_per_byte": bits})
            print(f"{name}: {seconds:.0f} s, {bits:.3f} bits a byte", file=sys.stderr)
    for contestant in contestants.values():
        contestant.finish()
    return curves


def _draw(curves: dict[str, list[dict[str, Any]]], goal: float, path: Path) -> None:
    axes = Figure(figsize=(7, 3.6), layout="constrained").add_subplot()
    for name, points in curves.items():
        color = "#1f6feb" if name.startswith("nanotrain") else "#9aa4af"
        axes.plot([p["seconds"] for p in points], [p["bits_per_byte"] for p in points], "o-", color=color, label=name)
    axes.axhline(goal, color="#9aa4af", linestyle=":")
    axes.set(xlabel="seconds of training", ylabel="held-out bits a byte", xlim=(0, None))
    with rc_context({"svg.fonttype": "none"}):
        axes.legend().figure.savefig(path, metadata={"Date": None})  # type: ignore[union-attr]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", nargs="+", required=True)
    add("--held-out", type=Path, required=True, help="a text file")
    add("--out", type=Path, default=Path("runs/time-to-loss"), help="a folder for this data and shape")
    add("--shape", default="qwen2-19m", help="a recipe, or a --size of pretrain")
    add("--batch-size", type=int, default=4)
    add("--steps", type=int, default=200, help="of the transformers loop")
    add("--lr", type=float, nargs="*", default=[6e-4, 1.5e-3, 3e-3], help="for it to try; the best counts")
    add("--our-steps", type=int, nargs="*", default=[60], help="each is a whole run, with its own schedule")
    add("--seed", type=int, default=0, help="of the first weights and the order of the windows")
    add("--points", type=int, default=4, help="times that each run is scored")
    arguments = parser.parse_args()
    if recipes.built_in_path(recipes.of_size(arguments.shape)):
        arguments.shape = recipes.of_size(arguments.shape)
    flags = ["--data", *arguments.data, "--model", arguments.shape, "--out", f"{arguments.out}/data"]
    if status := cli.run("prepare", flags):
        sys.exit(status)

    runs: dict[str, Run] = {f"nanotrain, {steps} steps": (steps, None) for steps in arguments.our_steps}
    runs |= {f"transformers, {arguments.steps} steps at {lr:g}": (arguments.steps, lr) for lr in arguments.lr}
    curves = _by_turns(arguments, runs)
    (arguments.out / "time-to-loss.json").write_text(json.dumps(curves))
    ends = {name: points[-1] for name, points in curves.items()}
    goal = min([end for name, end in ends.items() if runs[name][1]] or ends.values(), key=lambda e: e["bits_per_byte"])
    print(f"{'':40}{'bits/byte':>10}{'tokens':>18}{'seconds':>15}")
    for name, end in ends.items():
        shares = (f"{end[key]:,.0f} ({end[key] / goal[key]:.0%})" for key in ("tokens", "seconds"))
        print("{:40}{:10.3f}{:>18}{:>15}".format(name, end["bits_per_byte"], *shares))
    _draw(curves, goal["bits_per_byte"], arguments.out / "time-to-loss.svg")


if __name__ == "__main__":
    main()
