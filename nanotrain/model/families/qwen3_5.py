"""Qwen3.5: the gated delta rule in three layers of four, and gated attention in the fourth."""

from dataclasses import replace

from nanotrain.common.validation import PositiveFloat
from nanotrain.model.decoder import LayerConfig
from nanotrain.model.families import base, llama
from nanotrain.model.families.base import FULL, Key, Options, SmallSize, Taps
from nanotrain.model.layers import NormConfig
from nanotrain.model.mixers.delta_rule import DeltaRuleConfig
from nanotrain.ops import DeltaHeads

LINEAR = "linear_attention"


def _layer(options: Options, index: int) -> LayerConfig:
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
    layer=_layer,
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
