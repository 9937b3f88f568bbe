"""Families with a recurrent mixer in most layers, and attention in the rest.

LFM2 has short convolutions. Qwen3.5 has the gated delta rule in three layers of four, and its attention is gated.
"""

import math
from dataclasses import replace

from nanotrain.common.validation import PositiveFloat
from nanotrain.model.decoder import LayerConfig
from nanotrain.model.families import base, llama
from nanotrain.model.families.base import FULL, Family, Key, Options, Size, SmallSize, Taps
from nanotrain.model.layers import NormConfig
from nanotrain.model.mixers.recurrent import DeltaRuleConfig, GatedConvolutionConfig
from nanotrain.ops import DeltaHeads

CONVOLUTION, LINEAR = "conv", "linear_attention"  # kinds of layer


def _lfm2_mlp_size(options: Options) -> Options:
    size, multiple = options["mlp_size"], options["mlp_multiple"]
    if options["adjusts_mlp"]:
        size = 2 * size // 3
        if options["mlp_factor"]:
            size = math.ceil(int(options["mlp_factor"] * size) / multiple) * multiple
    return {"mlp_size": size}


def _lfm2_kinds(options: Options) -> list[str]:
    attending = options["attending"]
    return [FULL if attending is None or index in attending else CONVOLUTION for index in range(options["layers"])]


def _lfm2_layer(options: Options, index: int) -> LayerConfig:
    layer = base.attention_layer(options, index)
    convolution = GatedConvolutionConfig(taps=options["taps"], bias=options["convolution_bias"])
    return layer if options["kinds"][index] == FULL else replace(layer, mixer=convolution)


LFM2 = Family(
    architecture="Lfm2ForCausalLM",
    keys={
        **base.common_keys(128_000),
        "intermediate_size": Key("mlp_size", Size, alias="block_ff_dim"),
        "tie_word_embeddings": Key("tied", bool, True, alias="tie_embedding"),
        "num_key_value_heads": Key("kv_heads", Size, 8),
        "head_dim": Key("head_size", SmallSize | None, None),
        "norm_eps": Key("norm_eps", PositiveFloat, 1e-5),
        "rope_theta": Key("rope_theta", PositiveFloat, 1e6),
        "conv_L_cache": Key("taps", Taps, 3),
        "conv_bias": Key("convolution_bias", bool, False),
        "block_auto_adjust_ff_dim": Key("adjusts_mlp", bool, True),
        "block_ffn_dim_multiplier": Key("mlp_factor", PositiveFloat | None, 1.0),
        "block_multiple_of": Key("mlp_multiple", Size, 256),
    },
    fixed={"activation": "silu", "norms_queries_and_keys": True},
    derived=_lfm2_mlp_size,
    activations=llama.LLAMA.activations,
    harmless=(
        *("block_dim", "block_norm_eps", "block_use_swiglu", "conv_dim", "conv_dim_out", "num_heads", "use_pos_enc"),
        *("block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init", "conv_use_xavier_init"),
    ),
    layer_keys={
        "layer_types": base.LAYER_TYPES,
        "full_attn_idxs": Key("attending", tuple[int, ...] | None, None),
    },
    kinds={FULL: FULL, CONVOLUTION: CONVOLUTION},
    implied_kinds=_lfm2_kinds,
    layer=_lfm2_layer,
    modules=llama.LLAMA.modules | {"norm": "model.embedding_norm"},
    block="model.layers",
    block_modules={
        "mixer_norm": "operator_norm",
        "mixer.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "mixer.q_norm": "self_attn.q_layernorm",
        "mixer.k_norm": "self_attn.k_layernorm",
        "mixer.out": "self_attn.out_proj",
        "mixer.gates_and_values": "conv.in_proj",
        "mixer.convolution": "conv.conv",
        "mixer.down": "conv.out_proj",
        "mlp_norm": "ffn_norm",
        "mlp.up": "feed_forward.w1 feed_forward.w3",
        "mlp.down": "feed_forward.w2",
    },
)


def _qwen3_5_layer(options: Options, index: int) -> LayerConfig:
    layer = base.attention_layer(options, index)
    heads = DeltaHeads(
        options["delta_key"], options["delta_value"], options["delta_key_size"], options["delta_value_size"]
    )
    if heads.value % heads.key:
        raise base.Unsupported("has linear_num_key_heads that do not divide its linear_num_value_heads.")
    delta_rule = DeltaRuleConfig(heads=heads, taps=options["taps"], norm=NormConfig(options["norm_eps"]))
    return layer if options["kinds"][index] == FULL else replace(layer, mixer=delta_rule)


QWEN3_5 = replace(
    llama.LLAMA,
    architecture="Qwen3_5ForCausalLM",
    keys={
        **llama.llama_keys(32_768, 4, 256),
        **llama.ATTENTION_BIAS,
        "partial_rotary_factor": Key("rotary_fraction", PositiveFloat, 0.25),
        "linear_num_key_heads": Key("delta_key", SmallSize, 16),
        "linear_num_value_heads": Key("delta_value", SmallSize, 32),
        "linear_key_head_dim": Key("delta_key_size", SmallSize, 128),
        "linear_value_head_dim": Key("delta_value_size", SmallSize, 128),
        "linear_conv_kernel_dim": Key("taps", Taps, 4),
    },
    fixed={"norm_adds_one": True, "norms_queries_and_keys": True, "gated": True},
    harmless=("attn_output_gate", "mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
    layer_keys={
        "layer_types": base.LAYER_TYPES,
        "full_attention_interval": Key("period", SmallSize, 4),
    },
    kinds={FULL: FULL, LINEAR: LINEAR},
    implied_kinds=lambda options: base.every_nth_is_full(options["period"], options["layers"], LINEAR),
    layer=_qwen3_5_layer,
    block_modules={
        **llama.LLAMA.block_modules,
        "mixer.inputs": "linear_attn.in_proj_qkv",
        "mixer.gate": "linear_attn.in_proj_z",
        "mixer.controls": "linear_attn.in_proj_b linear_attn.in_proj_a",
        "mixer.convolution": "linear_attn.conv1d",
        "mixer.norm": "linear_attn.norm",
        "mixer.down": "linear_attn.out_proj",
    },
    block_tensors={"mixer.log_speed": "linear_attn.A_log", "mixer.step_bias": "linear_attn.dt_bias"},
    stored_prefixes={"model.language_model.": "model."},
    other_tensors=r"mtp\.|model\.visual\.",
    untargeted=("in_proj_b", "in_proj_a"),  # they have fewer outputs than LoRA has ranks
)
