"""How much a score on so many rows can be trusted. All is at the 95% level."""

import math
from collections.abc import Iterable

_Z = 1.959964
COUNTS = {"accuracy": "compared_rows", "pair_accuracy": "pairs"}  # of evaluate's results: what each share is of


def interval(right: int, rows: int) -> tuple[float, float]:
    """Wilson's, which holds for few rows and near 100% too."""
    centre, spread = right + _Z**2 / 2, _Z * math.sqrt(right * (rows - right) / rows + _Z**2 / 4)
    return max(0.0, (centre - spread) / (rows + _Z**2)), min(1.0, (centre + spread) / (rows + _Z**2))


def described(accuracy: float, rows: int) -> str:
    low, high = interval(right := round(accuracy * rows), rows)
    return f"{accuracy:.1%} ({right:,} of {rows:,}; 95% interval {low:.1%} to {high:.1%})"


def is_beyond_noise(differences: Iterable[float]) -> bool:
    """Between two models, on each of the same rows. Were they alike, each would have either sign. For right and wrong
    answers, this is McNemar's test with its continuity correction."""
    found = [difference for difference in differences if difference]
    return bool(found) and abs(sum(found)) - min(map(abs, found)) > _Z * math.hypot(*found)
