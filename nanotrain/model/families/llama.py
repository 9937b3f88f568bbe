"""Llama, Mistral and Qwen, and the tables on which most other families build."""

from dataclasses import replace
from typing import Any

from nanotrain.common.validation import PositiveFloat
from nanotrain.model.families.base import FULL, SLIDING, Family, Key, Options, Size, SmallSize, common_keys, window_keys

ATTENTION_BIAS = {"attention_bias": Key("qkv_bias out_bias", bool, False)}
BIASES = ATTENTION_BIAS | {"mlp_bias": Key("mlp_bias", bool, False)}


def llama_keys(positions: int, kv_heads: int | None, head_size: int | None = None) -> dict[str, Key]:
    return common_keys(positions) | {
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
    layer_keys=window_keys(4096),
    implied_kinds=all_slide,
)

WINDOW_SWITCH = {"use_sliding_window": Key("uses_window", Any, False)}
_QWEN = replace(
    LLAMA,
    layer_keys=window_keys(4096) | WINDOW_SWITCH | {"max_window_layers": Key("first_sliding", int, 28)},
    implied_kinds=_later_ones_slide,
)
QWEN2 = replace(_QWEN, architecture="Qwen2ForCausalLM", keys=llama_keys(32_768, 32), fixed={"qkv_bias": True})
QWEN3 = replace(
    _QWEN,
    architecture="Qwen3ForCausalLM",
    keys=llama_keys(32_768, 32, 128) | ATTENTION_BIAS,
    fixed={"norms_queries_and_keys": True},
)
