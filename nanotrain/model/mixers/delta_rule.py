"""Linear attention by the gated delta rule: each head has a matrix that maps keys to values, and forgets."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanotrain import ops
from nanotrain.model.layers import Linear, Norm, NormConfig
from nanotrain.model.mixers import Cache, Context, Mixer, project_out
from nanotrain.model.mixers.convolution import Convolution, History
from nanotrain.ops import DeltaHeads, Segments


@dataclass(frozen=True, kw_only=True)
class DeltaRuleConfig:
    heads: DeltaHeads
    taps: int
    norm: NormConfig

    def build(self, hidden_size: int, name: str) -> "DeltaRule":
        return DeltaRule(self, hidden_size, name)


class DeltaRule(Mixer):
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

    def shared_inputs(self, segments: Segments, cache: Cache | None) -> History:
        return self.convolution.history(segments, cache)

    def forward(self, x: Tensor, context: Context, wanted: Tensor | None) -> tuple[Tensor, None]:
        seed, cache = context.seed, context.cache
        qkv = self.convolution(self.inputs(x, seed, x.dtype), context)
        rates, steps = self.controls(x, seed, torch.float32).chunk(2, dim=1)
        log_decays = -self.log_speed.float().exp() * F.softplus(steps + self.step_bias.float())
        if cache:
            states = cache.states(self.name, self.heads.state_shape)
            mixed = ops.cached_delta_rule(qkv, log_decays, rates.sigmoid(), cache.lines, self.heads, states)
        else:
            mixed = ops.delta_rule(qkv, log_decays, rates.sigmoid(), context.segments, self.heads)
        return project_out(self.down, self.norm.of_groups(mixed, self.gate(x, seed, x.dtype)), context, wanted), None

    def saved_bytes(self, itemsize: int) -> int:
        """The convolution's input and output; the norm's input, gate and output; and a few numbers for each head."""
        return (2 * sum(self.heads.widths) + 3 * self.heads.widths[2]) * itemsize + 16 * self.heads.value
