"""How likely a label is to be right: its probability at a fitted temperature, lowered where the prompt is unlike the
training rows of that label. A model alone is often sure of what it has never seen."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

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


def rarity(ids: np.ndarray) -> np.ndarray:
    """A vocabulary begins with what is common in any text, which says little of a topic."""
    return np.log1p(ids / _COMMON_TOKENS)


def _vector(prompt: Iterable[int], counts: Mapping[int, int], rows: int) -> dict[int, float]:
    """TF-IDF over tokens, of length 1 before the unknown ones are left out. A template's tokens weigh nothing."""
    ids = sorted(set(prompt))
    weights = np.log([rows / counts.get(token, 1) for token in ids]) * rarity(np.array(ids))
    weights /= np.linalg.norm(weights) or 1
    return {token: weight for token, weight in zip(ids, weights.tolist(), strict=True) if token in counts}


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
    def of_rows(cls, rows: Sequence[tuple[list[int], str]], temperature: float) -> "Confidence":
        """From prompts and their labels. A token of a single row is left out: it could give that row away."""
        counts = Counter(token for prompt, _ in rows for token in set(prompt))
        shared = {token: count for token, count in sorted(counts.items()) if count > 1}
        vectors, sums = [_vector(prompt, shared, len(rows)) for prompt, _ in rows], defaultdict[str, Any](Counter)
        for vector, (_, label) in zip(vectors, rows, strict=True):
            sums[label].update(vector)
        lengths, cosines = {label: math.hypot(*own.values()) or 1 for label, own in sums.items()}, []
        for vector, (_, label) in zip(vectors, rows, strict=True):  # with the label's other rows
            product, square = (
                sum(x * sums[label][token] for token, x in vector.items()),
                math.hypot(*vector.values()) ** 2,
            )
            cosines.append((product - square) / max(1e-4, lengths[label] ** 2 - 2 * product + square) ** 0.5)
        profiles = {
            label: {token: round(x / lengths[label], DIGITS) for token, x in sorted(own.items()) if x}
            for label, own in sorted(sums.items())
        }
        return cls(temperature, round(_UNUSUAL * float(np.median(cosines)), DIGITS), len(rows), shared, profiles)

    def _familiarity(self, prompt: list[int], label: str) -> float:
        if not (profile := self.profiles.get(label)):  # a label that only an earlier run had
            return 1
        vector = _vector(prompt, self.counts, self.rows)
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
