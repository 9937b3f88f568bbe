"""Each model family as tables: its config.json keys and its tensor names. They are used in both directions."""

from dataclasses import dataclass, field, replace
from typing import Any

REQUIRED = object()


@dataclass(frozen=True)
class Key:
    """A config.json key: the DecoderConfig fields it sets, its type, and what transformers assumes in its absence.
    None stands for a value that follows from the others."""

    fields: str  # separated by spaces
    type: type
    default: Any = REQUIRED


@dataclass(frozen=True)
class Family:
    architecture: str
    keys: dict[str, Key]
    modules: dict[str, str]  # our module -> the stored one
    block: str  # the stored prefix of a block, before its number
    block_modules: dict[str, str]  # our module -> the stored ones that it fuses, separated by spaces
    fixed: dict[str, Any] = field(default_factory=dict)  # DecoderConfig fields that no key sets
    activations: dict[str, str] = field(default_factory=lambda: {"silu": "swiglu", "swish": "swiglu"})
    qkv_by_head: bool = False  # the stored qkv is one tensor whose rows go (head, q/k/v, channel)
    window_default: int | None = None
    window_switch: str | None = None  # the key without which `sliding_window` means nothing


def _common(positions: int) -> dict[str, Key]:
    return {
        "vocab_size": Key("vocab_size", int),
        "hidden_size": Key("hidden_size", int),
        "intermediate_size": Key("mlp_size", int),
        "num_hidden_layers": Key("layers", int),
        "num_attention_heads": Key("query_heads", int),
        "max_position_embeddings": Key("max_positions", int, positions),
        "tie_word_embeddings": Key("tied", bool, False),
        "initializer_range": Key("init_std", float, 0.02),
    }


def _llama_keys(positions: int, kv_heads: int | None, head_size: int | None = None) -> dict[str, Key]:
    return {
        **_common(positions),
        "num_key_value_heads": Key("kv_heads", int, kv_heads),
        "head_dim": Key("head_size", int, head_size),
        "hidden_act": Key("activation", str, "silu"),
        "rms_norm_eps": Key("norm_eps", float, 1e-6),
        "rope_theta": Key("rope_theta", float, 10_000.0),
    }


_ATTENTION_BIAS = "qkv_bias attention_out_bias"
_GELUS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}

_LLAMA = Family(
    architecture="LlamaForCausalLM",
    keys={
        **_llama_keys(2048, None),
        "attention_bias": Key(_ATTENTION_BIAS, bool, False),
        "mlp_bias": Key("mlp_bias", bool, False),
    },
    modules={"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"},
    block="model.layers",
    block_modules={
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "attention.q_norm": "self_attn.q_norm",
        "attention.k_norm": "self_attn.k_norm",
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.gate_proj mlp.up_proj",
        "mlp.down": "mlp.down_proj",
    },
)
_QWEN = replace(_LLAMA, window_default=4096, window_switch="use_sliding_window")

FAMILIES = {
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, architecture="MistralForCausalLM", keys=_llama_keys(131_072, 8), window_default=4096),
    "qwen2": replace(_QWEN, architecture="Qwen2ForCausalLM", keys=_llama_keys(32_768, 32), fixed={"qkv_bias": True}),
    "qwen3": replace(
        _QWEN,
        architecture="Qwen3ForCausalLM",
        keys={**_llama_keys(32_768, 32, 128), "attention_bias": Key(_ATTENTION_BIAS, bool, False)},
        fixed={"qk_norm": True},
    ),
    "gpt_neox": Family(
        architecture="GPTNeoXForCausalLM",
        keys={
            **_common(2048),
            "hidden_act": Key("activation", str, "gelu"),
            "layer_norm_eps": Key("norm_eps", float, 1e-5),
            "rotary_emb_base": Key("rope_theta", float, 10_000.0),
            "rotary_pct": Key("rotary_fraction", float, 0.25),
            "use_parallel_residual": Key("parallel_residual", bool, True),
            "attention_bias": Key(_ATTENTION_BIAS, bool, True),
            "hidden_dropout": Key("embedding_dropout residual_dropout", float, 0.0),
        },
        fixed={"layer_norm": True, "mlp_bias": True},
        activations=_GELUS,
        modules={"embedding": "gpt_neox.embed_in", "norm": "gpt_neox.final_layer_norm", "head": "embed_out"},
        block="gpt_neox.layers",
        block_modules={
            "attention_norm": "input_layernorm",
            "attention.qkv": "attention.query_key_value",
            "attention.out": "attention.dense",
            "mlp_norm": "post_attention_layernorm",
            "mlp.up": "mlp.dense_h_to_4h",
            "mlp.down": "mlp.dense_4h_to_h",
        },
        qkv_by_head=True,
    ),
    "phi": Family(
        architecture="PhiForCausalLM",
        keys={
            **_common(2048),
            "num_key_value_heads": Key("kv_heads", int, None),
            "hidden_act": Key("activation", str, "gelu_new"),
            "layer_norm_eps": Key("norm_eps", float, 1e-5),
            "rope_theta": Key("rope_theta", float, 10_000.0),
            "partial_rotary_factor": Key("rotary_fraction", float, 0.5),
            "embd_pdrop": Key("embedding_dropout", float, 0.0),
            "resid_pdrop": Key("residual_dropout", float, 0.0),
        },
        fixed=dict.fromkeys(
            [
                "layer_norm",
                "parallel_residual",
                "shared_norm",
                "qkv_bias",
                "attention_out_bias",
                "mlp_bias",
                "head_bias",
            ],
            True,
        ),
        activations=_GELUS,
        modules={"embedding": "model.embed_tokens", "norm": "model.final_layernorm", "head": "lm_head"},
        block="model.layers",
        block_modules={
            "attention_norm": "input_layernorm",
            "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "attention.out": "self_attn.dense",
            "mlp.up": "mlp.fc1",
            "mlp.down": "mlp.fc2",
        },
    ),
}
