"""Plots of metrics.jsonl: a run's loss.png, with a panel for each number and its held-out twin, or several runs."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nanotrain.common import console
from nanotrain.common.files import InUse, atomic

_TITLES = {"lr": "learning rate", "grad_norm": "gradient norm", "tokens_per_s": "tokens/s"}  # these start at 0
_MOST_POINTS, _MOST_PANELS_IN_A_ROW = 4000, 4
_COMPARED = {"loss": "training loss", "eval_loss": "held-out loss", "eval_accuracy": "held-out accuracy"}
_COMPARED |= {"eval_pair_accuracy": "held-out pair accuracy", "reward": "reward", "eval_reward": "held-out reward"}
_SIGNATURE = "nanotrain compare"


def read_series(folder: Path) -> dict[str, list[tuple[int, float]]]:
    """The steps and values of each number in metrics.jsonl."""
    series: dict[str, list[tuple[int, float]]] = defaultdict(list)
    with contextlib.suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        for line in file:
            # An edited line must not cost a result.
            with contextlib.suppress(ValueError, KeyError, AttributeError, TypeError):
                row = json.loads(line)
                for name, value in row.items():
                    if isinstance(value, float):
                        series[name].append((int(row["step"]), value))
    return series


def _plot(axes: Any, points: list[tuple[int, float]], label: str, color: str = "C0", is_dotted: bool = False) -> None:
    if points := points[:: len(points) // _MOST_POINTS + 1]:
        marker = "o" if is_dotted or len(points) == 1 else None
        axes.plot(*zip(*points, strict=True), color=color, marker=marker, markersize=4, linewidth=1, label=label)


def draw(folder: Path) -> None:
    from matplotlib.figure import Figure

    series = read_series(folder)
    main = "reward" if "reward" in series else "loss"
    others = [name for name in dict.fromkeys(n.removeprefix("eval_") for n in (*_TITLES, *series)) if name != main]
    width = min(len(others), _MOST_PANELS_IN_A_ROW)
    others += ["."] * (-len(others) % width)  # an empty place
    panels: Any = [[main] * width, *(others[first : first + width] for first in range(0, len(others), width))]
    figure = Figure(figsize=(10, 7 / 3 * (len(panels) + 1)), layout="constrained")
    for name, axes in figure.subplot_mosaic(panels, height_ratios=[2] + [1] * (len(panels) - 1)).items():
        _plot(axes, series[name], "training")
        if held_out := series[f"eval_{name}"]:
            _plot(axes, held_out, "held-out", "C1", is_dotted=True)
            axes.legend()
        axes.set(title=_TITLES.get(name, name), xlabel="step", ylim=(0, None) if name in _TITLES else None)
        axes.grid(alpha=0.3)
    try:
        with atomic(folder / "loss.png") as partial:
            figure.savefig(partial, format="png", dpi=100)
    except InUse:
        console.note(f"{folder / 'loss.png'} is open in another program, so it stays as it is")


def draw_comparison(folders: Sequence[Path], out: Path) -> None:
    from matplotlib.figure import Figure

    runs = [(folder, read_series(folder)) for folder in folders]
    names = [name for name in _COMPARED if name == "loss" or any(series[name] for _, series in runs)]
    figure = Figure(figsize=(5 * len(names) + 1, 5), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for number, (folder, series) in enumerate(runs):
            label = " " + console.printable(str(folder)).encode(errors="replace").decode().replace("$", r"\$")
            _plot(axes, series[name], label, color=f"C{number % 10}", is_dotted=name != "loss")
        axes.set(title=_COMPARED[name], xlabel="step")
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    with atomic(out) as partial:
        figure.savefig(partial, format="png", dpi=100, metadata={"Software": _SIGNATURE})


def is_comparison(path: Path) -> bool:
    """Whether `draw_comparison` wrote it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE.encode() in file.read(256)
