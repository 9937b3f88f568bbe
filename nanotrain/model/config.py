"""The switches of the one decoder."""

from dataclasses import dataclass

from nanotrain.ops.shapes import Activation, Heads


@dataclass(frozen=True)
class RopeScaling:
    """Slows the rotation by `factor`: everywhere, or only for wavelengths that are long against `original_length`."""

    factor: float
    original_length: int | None = None
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    query_heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    norm_eps: float
    tied: bool = False
    layer_norm: bool = False  # else RMSNorm
    activation: Activation = "swiglu"
    parallel_residual: bool = False  # attention and MLP both read the block's input
    shared_norm: bool = False  # ... through one norm
    qk_norm: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    rope_theta: float = 10_000.0
    rotary_fraction: float = 1.0
    rope_scaling: RopeScaling | None = None
    embedding_dropout: float = 0.0
    residual_dropout: float = 0.0
    init_std: float = 0.02

    @property
    def heads(self) -> Heads:
        return Heads(self.query_heads, self.kv_heads, self.head_size)

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary_fraction)

    @property
    def mlp_widths(self) -> list[int]:
        """The outputs of the MLP's first matmul: gate and up, or one part."""
        return [self.mlp_size] * (2 if self.activation == "swiglu" else 1)
