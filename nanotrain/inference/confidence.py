"""How likely a label is to be right: its probability at a fitted temperature, lowered where the prompt is unlike the
training rows of that label. A model alone is often sure of what it has never seen."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from nanotrain.common import files, validation
from nanotrain.formats.hf.hub import CONFIDENCE_FILE
from nanotrain.inference.sampling import Decision

VERSION, DIGITS = 1, 4
_UNUSUAL, _LEAST_FAMILIARITY = 0.2, 0.2  # of the training rows' median similarity; and what is left with none
_COMMON_TOKENS = 500
_TEMPERATURES = np.exp(np.linspace(-1.5, 1.5, 61))  # times the usual one
_PRIOR = 2  # nats for a squared log of that factor


def _vector(prompt: Iterable[int], counts: Mapping[int, int], rows: int, by_topic: bool) -> dict[int, float]:
    """TF-IDF over tokens, of length 1 before the unknown ones are left out. A template's tokens weigh nothing. Those
    with a low id are common in any text: they tell labels apart, but say little of the topic."""
    weights = {token: math.log(rows / counts.get(token, 1)) for token in sorted(set(prompt))}
    weights = {token: x * math.log1p(token / _COMMON_TOKENS) for token, x in weights.items()} if by_topic else weights
    length = math.hypot(*weights.values()) or 1
    return {token: weight / length for token, weight in weights.items() if token in counts}


class Profiles:
    """For each class, the sum of its prompts' vectors. Tokens of a single row are left out: they could give it away."""

    def __init__(self, prompts: Sequence[Sequence[int]], classes: Sequence[int], count: int, by_topic: bool) -> None:
        counts = Counter(token for prompt in prompts for token in set(prompt))
        self.counts = {token: rows for token, rows in sorted(counts.items()) if rows > 1}
        self.prompts, self.classes, self._by_topic = prompts, classes, by_topic
        self._places = {token: place for place, token in enumerate(self.counts)}
        self.sums = np.zeros((len(self.counts), count), np.float32)
        for row, class_ in enumerate(classes):
            places, weights = self._row(row)
            self.sums[places, class_] += weights
        self._squares = np.square(self.sums).sum(0, dtype=float)

    def _row(self, row: int) -> tuple[list[int], np.ndarray]:
        vector = _vector(self.prompts[row], self.counts, len(self.prompts), self._by_topic)
        return [self._places[token] for token in vector], np.array(list(vector.values()))

    def left_out(self, row: int) -> np.ndarray:
        """A row's cosine with each class, as if it were not among the rows."""
        (places, weights), own, squares = self._row(row), self.classes[row], self._squares.copy()
        products = weights @ self.sums[places]
        squares[own] += weights @ weights - 2 * products[own]
        products[own] -= weights @ weights
        return products / np.sqrt(squares.clip(min=1e-4))


def _probabilities(decisions: Iterable[Decision], temperatures: np.ndarray) -> np.ndarray:
    """Of the whole label, at each temperature."""
    found = np.ones(len(temperatures))
    for taken, _, allowed in decisions:
        found /= np.exp(((allowed - taken) / temperatures[:, None]).clip(max=50)).sum(1)
    return found


@dataclasses.dataclass(frozen=True)
class Confidence:
    """confidence.json"""

    temperature: validation.PositiveFloat
    least_similarity: float  # below it, a prompt is unusual
    rows: validation.PositiveInt
    counts: dict[int, Annotated[int, msgspec.Meta(ge=1)]]  # of those rows, by token
    profiles: dict[str, dict[int, float]]  # by label, of length 1

    @classmethod
    def of_rows(cls, profiles: Profiles, labels: Sequence[str], temperature: float) -> "Confidence":
        own = [profiles.left_out(row)[class_] for row, class_ in enumerate(profiles.classes)]
        tokens, by_label = np.array(list(profiles.counts)), {}
        for label, sums in zip(labels, profiles.sums.T.astype(float), strict=True):
            weights = (sums / (np.linalg.norm(sums) or 1)).round(DIGITS)
            by_label[label] = dict(zip(tokens[weights > 0].tolist(), weights[weights > 0].tolist(), strict=True))
        least = round(_UNUSUAL * float(np.median(own)), DIGITS)
        return cls(temperature, least, len(own), profiles.counts, by_label)

    def _familiarity(self, prompt: list[int], label: str) -> float:
        if not (profile := self.profiles.get(label)):  # a label that only an earlier run had
            return 1
        vector = _vector(prompt, self.counts, self.rows, by_topic=True)
        similarity = sum(weight * profile.get(token, 0) for token, weight in vector.items())
        return max(_LEAST_FAMILIARITY, similarity / self.least_similarity) if similarity < self.least_similarity else 1

    def of(self, prompt: list[int], label: str, decisions: Iterable[Decision]) -> float:
        return self._familiarity(prompt, label) * float(_probabilities(decisions, np.array([self.temperature]))[0])

    def calibrated(self, answers: Iterable[tuple[list[int], str, Iterable[Decision], bool]]) -> "Confidence":
        """With the temperature that best foretells which answers are right. Few rows move it little."""
        temperatures, losses = self.temperature * _TEMPERATURES, _PRIOR * np.log(_TEMPERATURES) ** 2
        for prompt, label, decisions, is_right in answers:
            found = self._familiarity(prompt, label) * _probabilities(decisions, temperatures)
            losses -= np.log((found if is_right else 1 - found).clip(min=1e-3))  # a held-out label may be wrong
        return dataclasses.replace(self, temperature=round(float(temperatures[losses.argmin()]), DIGITS))

    @classmethod
    def read(cls, folder: Path) -> "Confidence | None":
        if not (path := folder / CONFIDENCE_FILE).is_file():
            return None
        record = files.read_json(path)
        files.check_version(path, record.get("version"), VERSION)
        return validation.parsed(record, cls, path, "Copy it again, or remove it.")

    def save(self, folder: Path) -> None:
        (folder / CONFIDENCE_FILE).write_bytes(msgspec.json.encode({"version": VERSION, **vars(self)}))
