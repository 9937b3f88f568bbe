"""Llama, and the families that differ from it in a few options. Most others build on its tables too."""

from dataclasses import replace
from typing import Any

from nanotrain.common.validation import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, checked
from nanotrain.model.decoder import LayerConfig
from nanotrain.model.families import base
from nanotrain.model.families.base import FULL, SLIDING, Family, Key, Length, Options, Size, SmallSize, Unsupported
from nanotrain.model.rotary import NO_ROTARY, QueryGrowth

ATTENTION_BIAS = {"attention_bias": Key("qkv_bias out_bias", bool, False)}
BIASES = ATTENTION_BIAS | {"mlp_bias": Key("mlp_bias", bool, False)}


def llama_keys(positions: int, kv_heads: int | None, head_size: int | None = None) -> dict[str, Key]:
    return base.common_keys(positions) | {
        "num_key_value_heads": Key("kv_heads", Size | None, kv_heads),
        "head_dim": Key("head_size", SmallSize | None, head_size),
        "hidden_act": Key("activation", str, "silu"),
        "rms_norm_eps": Key("norm_eps", PositiveFloat, 1e-6),
        "rope_theta": Key("rope_theta", PositiveFloat, 10_000.0),
    }


def all_slide(options: Options) -> list[str]:
    """Where there is a window at all."""
    return [FULL if options["window"] is None else SLIDING] * options["layers"]


def _later_ones_slide(options: Options) -> list[str]:
    first = options["first_sliding"] if options["uses_window"] and options["window"] is not None else options["layers"]
    return [SLIDING if index >= first else FULL for index in range(options["layers"])]


LLAMA = Family(
    architecture="LlamaForCausalLM",
    keys=llama_keys(2048, None) | BIASES,
    activations={"silu": "swiglu", "swish": "swiglu"},
    modules={"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    block="model.layers",
    block_modules={
        "mixer_norm": "input_layernorm",
        "mixer.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "mixer.q_norm": "self_attn.q_norm",
        "mixer.k_norm": "self_attn.k_norm",
        "mixer.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.gate_proj mlp.up_proj",
        "mlp.down": "mlp.down_proj",
    },
)
MISTRAL = replace(
    LLAMA,
    architecture="MistralForCausalLM",
    keys=llama_keys(131_072, 8),
    layer_keys=base.window_keys(4096),
    implied_kinds=all_slide,
)

WINDOW_SWITCH = {"use_sliding_window": Key("uses_window", Any, False)}
_QWEN = replace(
    LLAMA,
    layer_keys=base.window_keys(4096) | WINDOW_SWITCH | {"max_window_layers": Key("first_sliding", int, 28)},
    implied_kinds=_later_ones_slide,
)
QWEN2 = replace(_QWEN, architecture="Qwen2ForCausalLM", keys=llama_keys(32_768, 32), fixed={"qkv_bias": True})
QWEN3 = replace(
    _QWEN,
    architecture="Qwen3ForCausalLM",
    keys=llama_keys(32_768, 32, 128) | ATTENTION_BIAS,
    fixed={"norms_queries_and_keys": True},
)


# Its code also runs Phi-4 and Phi-4-mini.
PHI3 = replace(
    LLAMA,
    architecture="Phi3ForCausalLM",
    keys={
        **base.with_defaults(llama_keys(4096, None), rms_norm_eps=1e-5),
        "original_max_position_embeddings": Key("original_length", Length, 4096),
        "partial_rotary_factor": Key("rotary_fraction", PositiveFloat, 1.0),
        "resid_pdrop": Key("dropout", Fraction, 0.0),
    },
    harmless=("full_attn_mod", "interpolate_factor"),
    rope_types={"su": "longrope", "yarn": "longrope"},
    layer_keys={"sliding_window": base.sliding_window(None)},
    implied_kinds=all_slide,
    block_modules=LLAMA.block_modules | {"mixer.qkv": "self_attn.qkv_proj", "mlp.up": "mlp.gate_up_proj"},
)


def _query_growth(options: Options) -> Options:
    rope = options["rope"][FULL]
    rate = checked(rope.get("llama_4_scaling_beta"), NonNegativeFloat, "RoPE's llama_4_scaling_beta")
    length = checked(rope.get("original_max_position_embeddings"), Length, "RoPE's original_max_position_embeddings")
    return {"query_growth": QueryGrowth(rate, length)}


# A Mistral with YaRN, whose queries grow at far positions.
MINISTRAL3 = replace(
    LLAMA,
    architecture="Ministral3ForCausalLM",
    keys=base.with_defaults(llama_keys(262_144, 8, 128), rms_norm_eps=1e-5),
    derived=_query_growth,
    default_rope={
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
    layer_keys={"sliding_window": base.sliding_window(None)},
    implied_kinds=all_slide,
)


def _smollm3_rotations(options: Options) -> Options:
    layers, interval = options["layers"], options["no_rope_interval"]
    rotates = options["rotates"] or [(index + 1) % interval != 0 for index in range(layers)]
    if len(rotates) < layers:
        raise Unsupported(f"has {len(rotates)} entries in no_rope_layers for {layers} layers. Give one for each.")
    return {"rotates": rotates[:layers]}


def _smollm3_kinds(options: Options) -> list[str]:
    has_window = options["uses_window"] and options["window"] is not None
    return [SLIDING if has_window and not rotates else FULL for rotates in options["rotates"]]


def _smollm3_layer(options: Options, index: int) -> LayerConfig:
    if not options["rotates"][index]:
        options = options | {"rotaries": {FULL: NO_ROTARY, SLIDING: NO_ROTARY}}
    return base.attention_layer(options, index)


# Some of its layers have no positions.
SMOLLM3 = replace(
    LLAMA,
    architecture="SmolLM3ForCausalLM",
    keys={
        **base.with_defaults(llama_keys(32_768, 4), rope_theta=2e6, tie_word_embeddings=True),
        **BIASES,
        "no_rope_layers": Key("rotates", tuple[int, ...] | None, None),  # despite its name, 1 means RoPE
        "no_rope_layer_interval": Key("no_rope_interval", SmallSize, 4),
    },
    derived=_smollm3_rotations,
    harmless=("max_window_layers",),
    layer_keys=base.window_keys(None) | WINDOW_SWITCH,
    implied_kinds=_smollm3_kinds,
    layer=_smollm3_layer,
)


_MULTIPLIERS = {
    "embedding_multiplier": Key("embedding_scale", PositiveFloat, 1.0),
    "residual_multiplier": Key("branch_scale", PositiveFloat, 1.0),
    "attention_multiplier": Key("score_scale", PositiveFloat, 1.0),
    "logits_scaling": Key("logit_divisor", PositiveFloat, 1.0),
}

# A Llama with four multipliers.
GRANITE = replace(LLAMA, architecture="GraniteForCausalLM", keys=LLAMA.keys | _MULTIPLIERS)


def _dense_only(options: Options) -> Options:
    if options["experts"]:
        raise Unsupported("uses a mixture of experts (num_local_experts), which is not implemented.")
    if options["position_type"] != "rope":
        raise Unsupported("has a position_embedding_type other than rope, which is not implemented.")
    return {}


_MAMBA_KEYS = ("n_heads", "n_groups", "d_state", "d_head", "d_conv", "expand", "chunk_size", "conv_bias", "proj_bias")
# Only the models that have neither experts nor Mamba layers.
GRANITE4 = replace(
    GRANITE,
    architecture="GraniteMoeHybridForCausalLM",
    keys={
        **{name: key for name, key in GRANITE.keys.items() if name not in ("intermediate_size", "mlp_bias")},
        "shared_intermediate_size": Key("mlp_size", Size, 1024),
        "num_local_experts": Key("experts", NonNegativeInt, 8),
        "position_embedding_type": Key("position_type", str | None, None),
    },
    derived=_dense_only,
    harmless=(
        *(f"mamba_{name}" for name in _MAMBA_KEYS),
        *("time_step_limit", "intermediate_size", "num_experts_per_tok", "output_router_logits"),
        *("router_aux_loss_coef", "init_method", "normalization_function"),
    ),
    layer_keys={"layer_types": replace(base.LAYER_TYPES, alias="layers_block_type")},
    kinds={FULL: FULL, "attention": FULL},
    implied_kinds=lambda options: ["mamba"] * options["layers"],
    block_modules=GRANITE.block_modules | {"mlp.up": "shared_mlp.input_linear", "mlp.down": "shared_mlp.output_linear"},
)


_OLMO_KEYS = base.with_defaults(llama_keys(2048, None), rms_norm_eps=1e-5) | ATTENTION_BIAS
_OLMO_MODULES = {
    **{ours: theirs for ours, theirs in LLAMA.block_modules.items() if ours not in ("mixer_norm", "mlp_norm")},
    "mixer_out_norm": "post_attention_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}

# It normalises what a branch gives instead of what it takes.
OLMO2 = replace(
    LLAMA,
    architecture="Olmo2ForCausalLM",
    keys=_OLMO_KEYS,
    fixed={"norms_inputs": False, "norms_outputs": True, "norms_queries_and_keys": True, "norm_spans_heads": True},
    block_modules=_OLMO_MODULES,
)
OLMO3 = replace(
    OLMO2,
    architecture="Olmo3ForCausalLM",
    keys=base.with_defaults(_OLMO_KEYS, rope_theta=5e5),
    fixed=OLMO2.fixed | {"sliding_rope_theta": 5e5},  # in transformers 5, rope_theta does not reach those layers
    rope_by_kind=True,
    layer_keys=base.window_keys(4096),
    implied_kinds=lambda options: base.every_nth_is_full(4, options["layers"]),
)
