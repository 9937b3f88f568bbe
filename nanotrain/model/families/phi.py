"""Phi 1 and 2; and Phi 3, whose code also runs Phi-4 and Phi-4-mini."""

from dataclasses import replace

from nanotrain.common.validation import Fraction, PositiveFloat
from nanotrain.model.families import base, llama
from nanotrain.model.families.base import GELUS, Family, Key, Length, Size, common_keys

_ALWAYS_ON = ("layer_norm", "parallel_residual", "shared_norm", "qkv_bias", "out_bias", "mlp_bias", "head_bias")

PHI = Family(
    architecture="PhiForCausalLM",
    keys={
        **common_keys(2048),
        "num_key_value_heads": Key("kv_heads", Size | None, None),
        "hidden_act": Key("activation", str, "gelu_new"),
        "layer_norm_eps": Key("norm_eps", PositiveFloat, 1e-5),
        "rope_theta": Key("rope_theta", PositiveFloat, 10_000.0),
        "partial_rotary_factor": Key("rotary_fraction", PositiveFloat, 0.5),
        "embd_pdrop": Key("embedding_dropout", Fraction, 0.0),
        "resid_pdrop": Key("dropout", Fraction, 0.0),
    },
    fixed=dict.fromkeys(_ALWAYS_ON, True),
    activations=GELUS,
    modules={"embedding": "model.embed_tokens", "norm": "model.final_layernorm", "head": "lm_head"},
    block="model.layers",
    block_modules={
        "mixer_norm": "input_layernorm",
        "mixer.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "mixer.out": "self_attn.dense",
        "mlp.up": "mlp.fc1",
        "mlp.down": "mlp.fc2",
    },
)

PHI3 = replace(
    llama.LLAMA,
    architecture="Phi3ForCausalLM",
    keys={
        **base.with_defaults(llama.llama_keys(4096, None), rms_norm_eps=1e-5),
        "original_max_position_embeddings": Key("original_length", Length, 4096),
        "partial_rotary_factor": Key("rotary_fraction", PositiveFloat, 1.0),
        "resid_pdrop": Key("dropout", Fraction, 0.0),
    },
    harmless=("full_attn_mod", "interpolate_factor"),
    rope_types={"su": "longrope", "yarn": "longrope"},
    layer_keys={"sliding_window": base.sliding_window(None)},
    implied_kinds=llama.all_slide,
    block_modules=llama.LLAMA.block_modules | {"mixer.qkv": "self_attn.qkv_proj", "mlp.up": "mlp.gate_up_proj"},
)
