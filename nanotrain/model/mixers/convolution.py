"""A short causal convolution of each channel, and the mixer that is one between two gates."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.model.layers import Linear
from nanotrain.model.mixers import Cache, Context, Mixer, project_out
from nanotrain.ops import Segments


class History(NamedTuple):
    """Which token comes before which. With a cache, each sequence's kept tokens count too, before the pass's own."""

    previous: Tensor
    latest: Tensor | None = None  # (sequences, taps - 1): those to keep


class Convolution(nn.Module):
    def __init__(self, width: int, taps: int, bias: bool, gated: bool, name: str) -> None:
        super().__init__()
        self.gated, self.name = gated, f"{name}.convolution"
        self.state_shape = taps - 1, 3 * width if gated else width
        self.weight = nn.Parameter(torch.empty(width, 1, taps))  # the last tap is the token's own
        self.bias = nn.Parameter(torch.empty(width)) if bias else None

    def draw(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        bound = 0 if name == "bias" else tensor.shape[2] ** -0.5
        tensor.uniform_(-bound, bound, generator=generator)

    def history(self, segments: Segments, cache: Cache | None) -> History:
        if not cache:
            return History(segments.previous())
        edges, depth = cache.lines.boundaries.long(), self.state_shape[0]
        kept, device = depth * (len(edges) - 1), edges.device
        previous = torch.arange(kept + len(segments.positions), device=device) - 1
        previous[kept + edges[:-1]] = torch.arange(depth - 1, kept, depth, device=device)
        latest = [kept + edges[1:] - 1]
        while len(latest) < depth:
            latest.insert(0, previous[latest[0]])
        return History(previous, torch.stack(latest, dim=1))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        previous, latest = context.shared
        tokens, cache = len(x), context.cache
        if cache:
            states = cache.states(self.name, self.state_shape)
            x = torch.cat([states[cache.lines.reads].flatten(0, 1).to(x.dtype), x])
            states[cache.lines.writes] = x[latest].float()
        taps = self.weight[:, 0].T.flip(0).float().contiguous()
        out = ops.convolve(x, taps, None if self.bias is None else self.bias.float(), previous, self.gated)
        return out[-tokens:] if cache else out


@dataclass(frozen=True, kw_only=True)
class GatedConvolutionConfig:
    taps: int
    bias: bool = False

    def build(self, hidden_size: int, name: str) -> "GatedConvolution":
        return GatedConvolution(self, hidden_size, name)


class GatedConvolution(Mixer):
    def __init__(self, config: GatedConvolutionConfig, hidden_size: int, name: str) -> None:
        super().__init__()
        self.gates_and_values = Linear(hidden_size, [hidden_size] * 3, config.bias)
        self.convolution = Convolution(hidden_size, config.taps, config.bias, gated=True, name=name)
        self.down = Linear(hidden_size, [hidden_size], config.bias)
        self.state_floats = math.prod(self.convolution.state_shape)

    def shared_inputs(self, segments: Segments, cache: Cache | None) -> History:
        return self.convolution.history(segments, cache)

    def forward(self, x: Tensor, context: Context, wanted: Tensor | None) -> tuple[Tensor, None]:
        mixed = self.convolution(self.gates_and_values(x, context.seed, x.dtype), context)
        return project_out(self.down, mixed, context, wanted), None

    def saved_bytes(self, itemsize: int) -> int:
        return 4 * self.down.widths[0] * itemsize
