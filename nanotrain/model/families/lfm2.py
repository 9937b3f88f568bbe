"""LFM2: short convolutions in place of most attention."""

import math
from dataclasses import replace

from nanotrain.common.validation import PositiveFloat
from nanotrain.model.decoder import LayerConfig
from nanotrain.model.families import base, llama
from nanotrain.model.families.base import FULL, Family, Key, Options, Size, SmallSize, Taps
from nanotrain.model.mixers.convolution import GatedConvolutionConfig

CONVOLUTION = "conv"


def _mlp_size(options: Options) -> Options:
    size, multiple = options["mlp_size"], options["mlp_multiple"]
    if options["adjusts_mlp"]:
        size = 2 * size // 3
        if options["mlp_factor"]:
            size = math.ceil(int(options["mlp_factor"] * size) / multiple) * multiple
    return {"mlp_size": size}


def _kinds(options: Options) -> list[str]:
    attending = options["attending"]
    return [FULL if attending is None or index in attending else CONVOLUTION for index in range(options["layers"])]


def _layer(options: Options, index: int) -> LayerConfig:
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
    derived=_mlp_size,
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
    implied_kinds=_kinds,
    layer=_layer,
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
