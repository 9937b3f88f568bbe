"""How good a model's answers are, beside the references."""

import re
from array import array
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from nanotrain.common import statistics
from nanotrain.data.chat.thoughts import without_reasoning
from nanotrain.data.datasets.responses import parsed_json

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")  # these scripts have no spaces
_LISTED, _BINS = 10, 15
_THRESHOLDS = (0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


def _same_json(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same_json(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same_json, first, second))
    return first == second and isinstance(first, bool) == isinstance(second, bool)  # in Python, True is 1


def is_right(answer: str, reference: str) -> bool:
    """Equal after stripping, or as parsed values where the reference is JSON."""
    answer, reference = without_reasoning(answer), without_reasoning(reference)
    wanted = parsed_json(reference)
    return answer == reference if wanted is None else _same_json(parsed_json(answer), wanted)


def token_f1(answer: str, reference: str) -> float:
    """Of their words in lower case, in any order."""
    given, wanted = (Counter(_WORD.findall(text.lower())) for text in (answer, reference))
    return 2 * (given & wanted).total() / max(1, given.total() + wanted.total())


def _fields(value: Any, path: str = "") -> dict[str, list[Any]]:
    """The values of some JSON by their paths, such as items.price. In an array of objects, a path has several."""
    if isinstance(value, dict):
        parts = [_fields(item, f"{path}.{key}" if path else key) for key, item in value.items()]
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        parts = [_fields(item, path) for item in value]
    else:
        return {path: [value]} if path else {}
    found = defaultdict[str, list[Any]](list)
    for name, values in (pair for part in parts for pair in part.items()):
        found[name] += values
    return found


class Scores:
    """`are_labels` says that the references are classes."""

    def __init__(self, are_labels: bool) -> None:
        self._are_labels = are_labels
        self._rows = self._right = self._json_rows = self._valid_json = 0
        self._token_f1 = 0.0
        self._pairs: Counter[tuple[str, str]] = Counter()  # of a label and its answer
        self._confidences, self._are_right = array("d"), array("b")
        self._field_rows, self._field_right, self._paths = Counter[str](), Counter[str](), set[str]()

    def add(self, answer: str | None, reference: str, confidence: float) -> bool:
        """Whether it is right. A row without an answer is wrong."""
        answer, reference = without_reasoning(answer or ""), without_reasoning(reference)
        right = is_right(answer, reference)
        if (expected := parsed_json(reference)) is not None:
            found = parsed_json(answer)
            self._json_rows += 1
            self._valid_json += found is not None
            given, wanted = _fields(found), _fields(expected)
            self._paths.update(wanted)
            self._field_rows.update(given.keys() | wanted.keys())
            self._field_right.update(path for path in wanted if _same_json(given.get(path), wanted[path]))
        self._confidences.append(confidence)
        self._are_right.append(right)
        self._rows += 1
        self._right += right
        self._token_f1 += 1 if right else token_f1(answer, reference)
        if self._are_labels:
            self._pairs[reference, reference if right else answer] += 1
        return right

    def _by_class(self) -> dict[str, Any]:
        """As in scikit-learn, an answer that is no label is a class too, with an F1 of 0."""
        wanted, given = Counter[str](), Counter[str]()
        for (label, answer), count in self._pairs.items():
            wanted[label] += count
            given[answer] += count
        f1 = {name: 2 * self._pairs[name, name] / (wanted[name] + given[name]) for name in wanted | given}
        worst = sorted((name for name in wanted if f1[name] < 1), key=lambda name: (f1[name], name))[:_LISTED]
        wrong = [(pair, count) for pair, count in self._pairs.most_common() if pair[0] != pair[1]][:_LISTED]
        return {
            "macro_f1": sum(f1.values()) / len(f1),
            "worst_classes": [
                {"label": name, "f1": f1[name], "right": self._pairs[name, name], "rows": wanted[name]}
                for name in worst
            ],
            "confusions": [{"label": label, "answer": answer, "rows": count} for (label, answer), count in wrong],
        }

    def _by_field(self) -> dict[str, Any]:
        """A field counts in the rows whose response or answer has it. The worst are those that are surely bad."""
        counts = {path: (self._field_right[path], self._field_rows[path]) for path in sorted(self._paths)}
        flawed = [path for path, (right, rows) in counts.items() if right < rows]
        worst = sorted(flawed, key=lambda path: statistics.interval(*counts[path])[1])[:_LISTED]
        return {
            "field_accuracy": {path: right / rows for path, (right, rows) in counts.items()},
            "worst_fields": [{"path": path, "right": counts[path][0], "rows": counts[path][1]} for path in worst],
        }

    def _by_confidence(self) -> dict[str, Any]:
        confidences, right = np.asarray(self._confidences), np.asarray(self._are_right)
        gaps = np.bincount((confidences * _BINS).astype(int).clip(max=_BINS - 1), confidences - right)
        kept = {threshold: right[confidences >= threshold] for threshold in _THRESHOLDS}
        return {
            "calibration_error": float(abs(gaps).sum()) / self._rows,
            "coverage": [
                {
                    "threshold": t,
                    "answered": len(rows) / self._rows,
                    "accuracy": float(rows.mean()) if len(rows) else None,
                }
                for t, rows in kept.items()
            ],
        }

    def results(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "accuracy": self._right / self._rows,
            "accuracy_interval": list(statistics.interval(self._right, self._rows)),
            "right_rows": self._right,
            "token_f1": self._token_f1 / self._rows,
        }
        if 2 * self._json_rows > self._rows:
            found |= {"valid_json": self._valid_json / self._json_rows} | self._by_field()
        return found | self._by_confidence() | (self._by_class() if self._are_labels else {})
