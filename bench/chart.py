"""Draws the README's chart: python bench/chart.py docs/speed.svg REPORT.json..., from step_time.py --peers --json."""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure


def draw(reports: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 1.9 * ((len(reports) + 1) // 2) + 0.4), layout="constrained")
    for index, report in enumerate(reports):
        axes = figure.add_subplot((len(reports) + 1) // 2, 2, index + 1)
        rates = {name: row["tokens_per_s"] for name, row in {"nanotrain": report, **report["peers"]}.items()}
        bars = axes.barh(list(rates), list(rates.values()), color=["#1f6feb"] + ["#9aa4af"] * len(report["peers"]))
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=report["shape"], xticks=[], xlim=(0, 1.25 * max(rates.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    first, machine = reports[0], reports[0]["hardware"]
    figure.suptitle(f"Tokens a second: {machine['name']}, {machine['threads']} threads, {first['backend']}")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    draw([json.loads(Path(name).read_text()) for name in sys.argv[2:]], Path(sys.argv[1]))
