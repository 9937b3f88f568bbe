"""loss.png, drawn from metrics.jsonl."""

import contextlib
import json
from pathlib import Path

from nanotrain.files import atomic

_PANELS = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm", "tokens_per_s": "tokens/s"}
_MOST_POINTS = 4000


def draw(folder: Path) -> None:
    from matplotlib.figure import Figure

    series: dict[str, list[tuple[int, float]]] = {name: [] for name in (*_PANELS, "eval_loss")}
    with (folder / "metrics.jsonl").open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, KeyError):  # an edited line must not cost the run its result
                row = json.loads(line)
                for name in series:
                    if row[name] is not None:
                        series[name].append((row["step"], row[name]))
    figure = Figure(figsize=(10, 7), layout="constrained")
    axes = figure.subplot_mosaic([["loss"] * 3, ["lr", "grad_norm", "tokens_per_s"]], height_ratios=[2, 1])
    for name, title in _PANELS.items():
        points = series[name][:: len(series[name]) // _MOST_POINTS + 1]
        axes[name].plot(*zip(*points, strict=True), "." if len(points) == 1 else "-", linewidth=1, label="training")
        axes[name].set(title=title, xlabel="step", ylim=None if name == "loss" else (0, None))
        axes[name].grid(alpha=0.3)
    if series["eval_loss"]:
        axes["loss"].plot(*zip(*series["eval_loss"], strict=True), "o-", markersize=4, label="held-out")
        axes["loss"].legend()
    with atomic(folder / "loss.png") as partial:
        figure.savefig(partial, format="png", dpi=100)
