"""A model family as tables: its config.json keys and its tensor names. They are used in both directions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any

from nanotrain.common.validation import PositiveFloat, up_to
from nanotrain.model.decoder import DecoderConfig, LayerConfig
from nanotrain.model.layers import NormConfig
from nanotrain.model.mixers.attention import AttentionConfig
from nanotrain.model.rotary import Rotary
from nanotrain.ops import Heads

REQUIRED = object()
GELUS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}

Options = dict[str, Any]  # what a config.json says, under names that all families share
Size = Annotated[int, up_to(1 << 22)]
SmallSize = Annotated[int, up_to(1024)]
Length = Annotated[int, up_to(1 << 30)]


@dataclass(frozen=True)
class Key:
    """A config.json key: the options it sets, its type, and what transformers assumes in its absence."""

    options: str  # separated by spaces
    type: Any
    default: Any = REQUIRED  # None stands for a value that follows from the others


def common_keys(positions: int) -> dict[str, Key]:
    return {
        "vocab_size": Key("vocab_size", Size),
        "hidden_size": Key("hidden_size", Size),
        "intermediate_size": Key("mlp_size", Size),
        "num_hidden_layers": Key("layers", SmallSize),
        "num_attention_heads": Key("query_heads", SmallSize),
        "max_position_embeddings": Key("max_positions", Length, positions),
        "tie_word_embeddings": Key("tied", bool, False),
        "initializer_range": Key("init_std", PositiveFloat, 0.02),
    }


def attention_layer(options: Options, index: int) -> LayerConfig:
    norm = NormConfig(options["norm_eps"], options.get("layer_norm", False))
    attention = AttentionConfig(
        heads=Heads(options["query_heads"], options["kv_heads"], options["head_size"]),
        rotary=Rotary(options["rotary_size"], options["rope_theta"], options["rope_scaling"]),
        qkv_bias=options.get("qkv_bias", False),
        out_bias=options.get("out_bias", False),
        qk_norm=norm if options.get("qk_norm") else None,
    )
    names = ("mlp_size", "activation", "mlp_bias", "parallel_residual", "shared_norm", "dropout")
    return LayerConfig(mixer=attention, norm=norm, **{name: options[name] for name in names if name in options})


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str
    keys: dict[str, Key]
    fixed: Options = field(default_factory=dict)  # options that no key sets
    activations: dict[str, str]  # hidden_act -> ours
    layer: Callable[[Options, int], LayerConfig] = attention_layer  # given the layer's index
    modules: dict[str, str]  # our module -> the stored one
    block: str  # the stored prefix of a block, before its number
    block_modules: dict[str, str]  # our module -> the stored ones that it fuses, separated by spaces
    qkv_by_head: bool = False  # the stored qkv is one tensor whose rows go (head, q/k/v, channel)
    window_default: int | None = None
    window_switch: str | None = None  # the key without which `sliding_window` means nothing

    def config(self, options: Options) -> DecoderConfig:
        layers = tuple(self.layer(options, index) for index in range(options["layers"]))
        names = ("vocab_size", "hidden_size", "max_positions", "tied", "head_bias", "embedding_dropout", "init_std")
        given = {name: options[name] for name in names if name in options}
        return DecoderConfig(layers=layers, final_norm=layers[-1].norm, **given)
