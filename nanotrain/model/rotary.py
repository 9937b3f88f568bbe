"""The angles of rotary position embedding, and the ways in which models stretch them for longer sequences."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LinearScaling:
    """Slows every rotation."""

    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows those that make few turns in `original_length`, and blends by the number of turns."""

    factor: float
    original_length: int
    least_turns: float
    most_turns: float

    def kept(self, frequencies: Tensor, theta: float) -> Tensor:
        turns = self.original_length * frequencies / (2 * math.pi)
        return ((turns - self.least_turns) / (self.most_turns - self.least_turns)).clamp(0, 1)


@dataclass(frozen=True)
class YarnScaling:
    """The same, but it blends by the number of the pair of channels."""

    factor: float
    original_length: int
    least_turns: float
    most_turns: float
    whole_pairs: bool = True  # whether the blend begins and ends at a whole number

    def kept(self, frequencies: Tensor, theta: float) -> Tensor:
        pairs = len(frequencies)

        def pair_that_makes(turns: float) -> float:
            return pairs * math.log(self.original_length / (2 * math.pi * turns)) / math.log(theta)

        first, last = pair_that_makes(self.most_turns), pair_that_makes(self.least_turns)
        first, last = (math.floor(first), math.ceil(last)) if self.whole_pairs else (first, last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return 1 - ((torch.arange(pairs, device=frequencies.device) - first) / (last - first or 0.001)).clamp(0, 1)


@dataclass(frozen=True)
class LongScaling:
    """LongRoPE: a divisor for each frequency. A sequence past `original_length` takes the long ones from its start."""

    original_length: int
    short: tuple[float, ...]
    long: tuple[float, ...]


@dataclass(frozen=True)
class QueryGrowth:
    """Queries are multiplied by 1 + rate * ln(1 + position // length)."""

    rate: float
    length: int

    def factors(self, positions: Tensor) -> Tensor:
        return 1 + self.rate * (positions // self.length).float().log1p()


@dataclass(frozen=True)
class Rotary:
    size: int  # the channels of a head that are paired; 0 in a layer without positions
    theta: float
    scaling: LinearScaling | Llama3Scaling | YarnScaling | LongScaling | None = None
    amplitude: float = 1.0  # of cos and sin
    turned_pairs: int | None = None  # the others stand still

    def frequencies(self, device: torch.device) -> Tensor:
        """Before the divisors of a LongScaling."""
        channels = torch.arange(0, self.size, 2, dtype=torch.float32, device=device)
        frequencies, scaling = 1.0 / self.theta ** (channels / self.size), self.scaling
        if self.turned_pairs is not None:
            frequencies = torch.where(channels < 2 * self.turned_pairs, frequencies, 0)
        if not scaling or isinstance(scaling, LongScaling):
            return frequencies
        kept = 0.0 if isinstance(scaling, LinearScaling) else scaling.kept(frequencies, self.theta)
        return kept * frequencies + (1 - kept) * frequencies / scaling.factor

    @functools.cached_property
    def _cpu_frequencies(self) -> Tensor:
        return self.frequencies(torch.device("cpu"))

    def cos_and_sin(self, positions: Tensor, divisors: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each (tokens, size / 2), in fp32."""
        frequencies = self._cpu_frequencies if positions.is_cpu else self.frequencies(positions.device)
        angles = positions[:, None] * (frequencies if divisors is None else frequencies / divisors)
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self.amplitude == 1 else (cos * self.amplitude, sin * self.amplitude)


NO_ROTARY = Rotary(size=0, theta=1.0)
