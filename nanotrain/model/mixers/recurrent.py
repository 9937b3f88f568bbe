"""The mixers that keep a state for each sequence: a short causal convolution between two gates, and the delta rule."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.model.layers import Linear, Norm, NormConfig
from nanotrain.model.mixers import Cache, Context, Mixer
from nanotrain.ops import DeltaHeads, Segments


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
        previous, latest = context.prepared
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

    def prepare(self, segments: Segments, cache: Cache | None) -> History:
        return self.convolution.history(segments, cache)

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, None]:
        mixed = self.convolution(self.gates_and_values(x, context.seed), context)
        return self.down(context.select(mixed), context.output_seed), None

    def saved_bytes(self, itemsize: int) -> int:
        return 4 * self.down.widths[0] * itemsize


@dataclass(frozen=True, kw_only=True)
class DeltaRuleConfig:
    heads: DeltaHeads
    taps: int
    norm: NormConfig

    def build(self, hidden_size: int, name: str) -> "DeltaRule":
        return DeltaRule(self, hidden_size, name)


class DeltaRule(Mixer):
    """Linear attention: each head has a matrix that maps keys to values, and forgets."""

    branches_on_gpu = False  # the host would have to walk the forest

    def __init__(self, config: DeltaRuleConfig, hidden_size: int, name: str) -> None:
        super().__init__()
        heads = config.heads
        self.name, self.heads = name, heads
        self.inputs = Linear(hidden_size, heads.widths, bias=False)  # queries, keys and values
        self.gate = Linear(hidden_size, heads.widths[2:], bias=False)
        self.controls = Linear(hidden_size, [heads.value, heads.value], bias=False)  # the rate, and the time step
        self.convolution = Convolution(sum(heads.widths), config.taps, bias=False, gated=False, name=name)
        self.log_speed = nn.Parameter(torch.empty(heads.value))  # of forgetting, in a unit of time
        self.step_bias = nn.Parameter(torch.empty(heads.value))
        self.norm = Norm(heads.value_size, config.norm)
        self.down = Linear(heads.widths[2], [hidden_size], bias=False)
        self.state_floats = math.prod(heads.state_shape) + math.prod(self.convolution.state_shape)

    def draw(self, name: str, tensor: Tensor, generator: torch.Generator) -> None:
        """As in Mamba 2, so that heads begin with memories from a token to a thousand."""
        if name == "log_speed":
            tensor.uniform_(1, 16, generator=generator).log_()
        else:
            tensor.uniform_(math.log(0.001), math.log(0.1), generator=generator).exp_().expm1_().log_()

    def prepare(self, segments: Segments, cache: Cache | None) -> History:
        return self.convolution.history(segments, cache)

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, None]:
        seed, cache = context.seed, context.cache
        qkv = self.convolution(self.inputs(x, seed), context)
        rates, steps = self.controls(x, seed, torch.float32).chunk(2, dim=1)
        log_decays = -self.log_speed.float().exp() * F.softplus(steps + self.step_bias.float())
        if cache:
            states = cache.states(self.name, self.heads.state_shape)
            mixed = ops.cached_delta_rule(qkv, log_decays, rates.sigmoid(), cache.lines, self.heads, states)
        else:
            mixed = ops.delta_rule(qkv, log_decays, rates.sigmoid(), context.segments, self.heads)
        mixed = self.norm.of_groups(mixed, self.gate(x, seed))
        return self.down(context.select(mixed), context.output_seed), None

    def saved_bytes(self, itemsize: int) -> int:
        """The convolution's input and output; the norm's input, gate and output; and a few numbers for each head."""
        return (2 * sum(self.heads.widths) + 3 * self.heads.widths[2]) * itemsize + 16 * self.heads.value
