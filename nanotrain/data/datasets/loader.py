"""The order of training. Any position is computed directly, so a resume needs one number and no replay."""

import hashlib
from collections.abc import Iterator, Sequence
from fractions import Fraction

from nanotrain.data.datasets.example import Examples, Group


def shuffled(index: int, count: int, key: str) -> int:
    """A permutation of range(count) that needs no table: a Feistel network, walked until it lands inside."""
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(4):
            noise = hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << half | right
        if index < count:
            return index


class Loader:
    """Draws from each part so that it has its weight's share of the tokens. A part gives every example once, in a
    seeded order, and then starts again in another."""

    def __init__(self, parts: Sequence[Examples], weights: Sequence[float], held_out: Sequence[Examples], seed: int):
        self.parts, self.held_out, self.seed = parts, held_out, seed
        self._rates = [Fraction(weight) * part.count / part.tokens for part, weight in zip(parts, weights, strict=True)]
        self.mean_length = sum(map(Fraction, weights)) / sum(self._rates)
        self.epoch = max(1, round(sum(part.tokens for part in parts) / self.mean_length))  # examples
        self._shares = [rate / sum(self._rates[index:]) for index, rate in enumerate(self._rates)]

    def drawn(self, position: int) -> list[int]:
        """How many of the first `position` examples come from each part."""
        counts = []
        for share in self._shares:  # each takes its share of what those before it left
            counts.append((2 * position * share.numerator + share.denominator) // (2 * share.denominator))
            position -= counts[-1]
        return counts

    def at(self, position: int) -> Group:
        before, after = self.drawn(position), self.drawn(position + 1)
        number = next(number for number in range(len(before)) if after[number] > before[number])
        return self._draw(number, before[number])

    def _draw(self, number: int, drawn: int) -> Group:
        part = self.parts[number]
        epoch, index = divmod(drawn, part.count)
        return self._example(part, shuffled(index, part.count, f"{self.seed}/{number}/{epoch}"), epoch)

    def _example(self, part: Examples, index: int, epoch: int) -> Group:
        return part.at(index)

    def distinct(self, examples: int) -> Iterator[Group]:
        """Those of a run of this length, each once."""
        for number, (part, drawn) in enumerate(zip(self.parts, self.drawn(examples), strict=True)):
            yield from (self._draw(number, index) for index in range(min(drawn, part.count)))

    def held_out_examples(self) -> list[Group]:
        return [group for part in self.held_out for group in part]
