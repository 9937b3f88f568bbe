"""How good a model's answers are, beside the references."""

import re
from collections import Counter
from typing import Any

from nanotrain.common import statistics
from nanotrain.data.chat.thoughts import without_reasoning
from nanotrain.data.datasets.responses import parsed_json

_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")  # these scripts have no spaces
_LISTED = 10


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


class Scores:
    """`are_labels` says that the references are classes."""

    def __init__(self, are_labels: bool) -> None:
        self._are_labels = are_labels
        self._rows = self._right = self._json_rows = self._valid_json = 0
        self._token_f1 = 0.0
        self._pairs: Counter[tuple[str, str]] = Counter()  # of a label and its answer

    def add(self, answer: str | None, reference: str) -> bool:
        """Whether it is right. A row without an answer is wrong."""
        answer, reference = without_reasoning(answer or ""), without_reasoning(reference)
        right = is_right(answer, reference)
        if parsed_json(reference) is not None:
            self._json_rows += 1
            self._valid_json += parsed_json(answer) is not None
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

    def results(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "accuracy": self._right / self._rows,
            "accuracy_interval": list(statistics.interval(self._right, self._rows)),
            "right_rows": self._right,
            "token_f1": self._token_f1 / self._rows,
        }
        if 2 * self._json_rows > self._rows:
            found["valid_json"] = self._valid_json / self._json_rows
        return found | (self._by_class() if self._are_labels else {})
