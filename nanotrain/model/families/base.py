"""A model family as tables: its config.json keys and its tensor names. They are used in both directions."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any

from msgspec import Meta

from nanotrain.common.validation import PositiveFloat, up_to
from nanotrain.model.decoder import DecoderConfig, LayerConfig
from nanotrain.model.layers import NormConfig
from nanotrain.model.mixers.attention import AttentionConfig
from nanotrain.ops import Heads, Scoring
from nanotrain.ops.arguments import MOST_TAPS

REQUIRED = object()
FULL, SLIDING = "full_attention", "sliding_attention"
HEAD = "lm_head"  # transformers' module, which is not always the stored name
GELUS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}

# What a config.json says, under names that all families share. Those that are fields of DecoderConfig, LayerConfig or
# AttentionConfig go there as they are.
Options = dict[str, Any]
Size = Annotated[int, up_to(1 << 22)]
SmallSize = Annotated[int, up_to(1024)]
Length = Annotated[int, up_to(1 << 30)]
Taps = Annotated[int, Meta(ge=2, le=MOST_TAPS, description=f"from 2 to {MOST_TAPS}")]


class Unsupported(Exception):
    """Raised by a family's functions, with words that follow the model's name."""


@dataclass(frozen=True)
class Key:
    """A config.json key: the options it sets, its type, and what transformers assumes in its absence."""

    options: str  # separated by spaces
    type: Any
    default: Any = REQUIRED  # None stands for a value that follows from the others
    alias: str | None = None  # another name, which wins where both are there


LAYER_TYPES = Key("kinds", tuple[str, ...] | None, None)


def common_keys(positions: int, tied: bool = False) -> dict[str, Key]:
    return {
        "vocab_size": Key("vocab_size", Size),
        "hidden_size": Key("hidden_size", Size),
        "intermediate_size": Key("mlp_size", Size),
        "num_hidden_layers": Key("layers", SmallSize),
        "num_attention_heads": Key("query_heads", SmallSize),
        "max_position_embeddings": Key("max_positions", Length, positions),
        "tie_word_embeddings": Key("tied", bool, tied),
        "initializer_range": Key("init_std", PositiveFloat, 0.02),
    }


def with_defaults(keys: dict[str, Key], **defaults: Any) -> dict[str, Key]:
    return keys | {name: replace(keys[name], default=value) for name, value in defaults.items()}


def sliding_window(default: int | None) -> Key:
    return Key("window", Any, default)  # it is checked only where a layer has it


def window_keys(default: int | None) -> dict[str, Key]:
    """For `Family.layer_keys`."""
    return {"sliding_window": sliding_window(default), "layer_types": LAYER_TYPES}


def every_nth_is_full(n: int, layers: int, others: str = SLIDING) -> list[str]:
    return [others if (index + 1) % n else FULL for index in range(layers)]


def _fields_in(options: Options, config: Any) -> Options:
    return {each.name: options[each.name] for each in fields(config) if each.name in options}


def norm_of(options: Options) -> NormConfig:
    return NormConfig(options["norm_eps"], options.get("layer_norm", False), options.get("norm_adds_one", False))


def attention_layer(options: Options, index: int) -> LayerConfig:
    kind, norm = options["kinds"][index], norm_of(options)
    attention = AttentionConfig(
        heads=Heads(options["query_heads"], options["kv_heads"], options["head_size"]),
        rotary=options["rotaries"][SLIDING if kind == SLIDING else FULL],
        scoring=Scoring(options.get("score_scale"), options["window"] if kind == SLIDING else None, options.get("cap")),
        qk_norm=norm if options.get("norms_queries_and_keys") else None,
        **_fields_in(options, AttentionConfig),
    )
    return LayerConfig(mixer=attention, norm=norm, **_fields_in(options, LayerConfig))


@dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str

    # config.json
    keys: dict[str, Key]
    fixed: Options = field(default_factory=dict)  # options that no key sets
    derived: Callable[[Options], Options] = lambda options: {}  # options that follow from the others
    activations: dict[str, str]  # hidden_act -> ours
    refused: dict[str, str] = field(default_factory=dict)  # as in formats/hf/config_keys.py, for this family alone
    harmless: tuple[str, ...] = ()
    rope_by_kind: bool = False  # whether rope_parameters has settings for each kind of layer
    default_rope: dict[str, Any] | None = None  # rope_parameters, where there are none
    rope_types: dict[str, str] = field(default_factory=dict)  # those that mean another here

    # Its layers
    layer_keys: dict[str, Key] = field(default_factory=dict)  # those that say which kind each is
    kinds: dict[str, str] = field(default_factory=lambda: {FULL: FULL, "attention": FULL, SLIDING: SLIDING})
    implied_kinds: Callable[[Options], list[str]] = lambda options: [FULL] * options["layers"]  # without layer_types
    layer: Callable[[Options, int], LayerConfig] = attention_layer  # given the layer's index
    overflows_fp16: bool = False  # whether real checkpoints have activations beyond 65,504

    # Its tensors, by the names of transformers' modules
    modules: dict[str, str]  # ours -> theirs
    block: str  # the prefix of a block, before its number
    block_modules: dict[str, str]  # ours -> those that it fuses, separated by spaces
    block_tensors: dict[str, str] = field(default_factory=dict)  # those that are neither a weight nor a bias
    qkv_by_head: bool = False  # the stored qkv is one tensor whose rows go (head, q/k/v, channel)
    transposed: bool = False  # the blocks' matrices are stored as (inputs, outputs)
    stored_prefixes: dict[str, str] = field(default_factory=dict)  # as files may have them -> the modules'
    other_tensors: str | None = None  # a pattern for the start of those that text has no use for, and that are kept
    adapter_alias: tuple[str, str] | None = None  # a prefix, and one under which an adapter is stored once more
    untargeted: tuple[str, ...] = ()  # linear layers that get no LoRA by default

    def has_no_use_for(self, stored: str) -> bool:
        return bool(self.other_tensors and re.match(self.other_tensors, stored))

    def module_name(self, stored: str) -> str:
        matching = [prefix for prefix in self.stored_prefixes if stored.startswith(prefix)]
        prefix = max(matching, key=len, default="")
        return self.stored_prefixes.get(prefix, "") + stored.removeprefix(prefix)

    def config(self, options: Options) -> DecoderConfig:
        layers = tuple(self.layer(options, index) for index in range(options["layers"]))
        final_norm = replace(norm_of(options), scale=1 / options.get("logit_divisor", 1))
        return DecoderConfig(**_fields_in(options | {"layers": layers, "final_norm": final_norm}, DecoderConfig))
