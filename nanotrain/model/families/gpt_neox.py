"""GPT-NeoX, which includes Pythia."""

from nanotrain.common.validation import Fraction, PositiveFloat
from nanotrain.model.families.base import GELUS, Family, Key, common_keys

GPT_NEOX = Family(
    architecture="GPTNeoXForCausalLM",
    keys={
        **common_keys(2048),
        "hidden_act": Key("activation", str, "gelu"),
        "layer_norm_eps": Key("norm_eps", PositiveFloat, 1e-5),
        "rotary_emb_base": Key("rope_theta", PositiveFloat, 10_000.0),
        "rotary_pct": Key("rotary_fraction", PositiveFloat, 0.25),
        "use_parallel_residual": Key("parallel_residual", bool, True),
        "attention_bias": Key("qkv_bias out_bias", bool, True),
        "hidden_dropout": Key("embedding_dropout dropout", Fraction, 0.0),
    },
    fixed={"layer_norm": True, "mlp_bias": True},
    activations=GELUS,
    modules={"embedding": "gpt_neox.embed_in", "norm": "gpt_neox.final_layer_norm", "head": "embed_out"},
    block="gpt_neox.layers",
    block_modules={
        "mixer_norm": "input_layernorm",
        "mixer.qkv": "attention.query_key_value",
        "mixer.out": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
    },
    qkv_by_head=True,
)
