"""loss.png, drawn from metrics.jsonl: a panel for each number, with its held-out twin."""

import contextlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from nanotrain.common.files import atomic

_TITLES = {"lr": "learning rate", "grad_norm": "gradient norm", "tokens_per_s": "tokens/s"}  # these start at 0
_MOST_POINTS = 4000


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


def draw(folder: Path) -> None:
    from matplotlib.figure import Figure

    series = read_series(folder)
    others = [name for name in {**_TITLES, **series} if name != "loss" and not name.startswith("eval_")]
    figure = Figure(figsize=(10, 7), layout="constrained")
    panels: Any = [["loss"] * len(others), others]
    for name, axes in figure.subplot_mosaic(panels, height_ratios=[2, 1]).items():
        points = series[name][:: len(series[name]) // _MOST_POINTS + 1]
        axes.plot(*zip(*points, strict=True), "." if len(points) == 1 else "-", linewidth=1, label="training")
        if held_out := series[f"eval_{name}"]:
            axes.plot(*zip(*held_out, strict=True), "o-", markersize=4, label="held-out")
            axes.legend()
        axes.set(title=_TITLES.get(name, name), xlabel="step", ylim=(0, None) if name in _TITLES else None)
        axes.grid(alpha=0.3)
    with atomic(folder / "loss.png") as partial:
        figure.savefig(partial, format="png", dpi=100)
