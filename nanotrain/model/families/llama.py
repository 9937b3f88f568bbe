"""Llama, and the families that keep its tensor names."""

from dataclasses import replace

from nanotrain.common.validation import PositiveFloat
from nanotrain.model.families.base import Family, Key, Size, SmallSize, common_keys

_ATTENTION_BIAS = {"attention_bias": Key("qkv_bias out_bias", bool, False)}


def _keys(positions: int, kv_heads: int | None, head_size: int | None = None) -> dict[str, Key]:
    return common_keys(positions) | {
        "num_key_value_heads": Key("kv_heads", Size | None, kv_heads),
        "head_dim": Key("head_size", SmallSize | None, head_size),
        "hidden_act": Key("activation", str, "silu"),
        "rms_norm_eps": Key("norm_eps", PositiveFloat, 1e-6),
        "rope_theta": Key("rope_theta", PositiveFloat, 10_000.0),
    }


LLAMA = Family(
    architecture="LlamaForCausalLM",
    keys=_keys(2048, None) | _ATTENTION_BIAS | {"mlp_bias": Key("mlp_bias", bool, False)},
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
MISTRAL = replace(LLAMA, architecture="MistralForCausalLM", keys=_keys(131_072, 8), window_default=4096)

_QWEN = replace(LLAMA, window_default=4096, window_switch="use_sliding_window")
QWEN2 = replace(_QWEN, architecture="Qwen2ForCausalLM", keys=_keys(32_768, 32), fixed={"qkv_bias": True})
QWEN3 = replace(
    _QWEN, architecture="Qwen3ForCausalLM", keys=_keys(32_768, 32, 128) | _ATTENTION_BIAS, fixed={"qk_norm": True}
)
