"""The families with LayerNorm and a GELU: GPT-2, GPT-NeoX, which includes Pythia, and Phi 1 and 2."""

from dataclasses import replace

from nanotrain.common.validation import Fraction, PositiveFloat
from nanotrain.model.decoder import LayerConfig
from nanotrain.model.families import base
from nanotrain.model.families.base import GELUS, HEAD, Family, Key, Length, Options, Size, SmallSize, common_keys


def _gpt2_layer(options: Options, index: int) -> LayerConfig:
    scale = options["head_size"] ** -0.5 if options["scales_scores"] else 1.0
    if options["scales_by_layer"]:
        scale /= index + 1
    layer = base.attention_layer(options | {"score_scale": scale}, index)
    return replace(layer, mlp_size=options["mlp_size"] or 4 * options["hidden_size"])


GPT2 = Family(
    architecture="GPT2LMHeadModel",
    keys={
        "vocab_size": Key("vocab_size", Size),
        "n_embd": Key("hidden_size", Size, alias="hidden_size"),
        "n_inner": Key("mlp_size", Size | None, None),
        "n_layer": Key("layers", SmallSize, alias="num_hidden_layers"),
        "n_head": Key("query_heads", SmallSize, alias="num_attention_heads"),
        "n_positions": Key("max_positions", Length, 1024, alias="max_position_embeddings"),
        "tie_word_embeddings": Key("tied", bool, True),
        "initializer_range": Key("init_std", PositiveFloat, 0.02),
        "activation_function": Key("activation", str, "gelu_new"),
        "layer_norm_epsilon": Key("norm_eps", PositiveFloat, 1e-5),
        "scale_attn_weights": Key("scales_scores", bool, True),
        "scale_attn_by_inverse_layer_idx": Key("scales_by_layer", bool, False),
        "embd_pdrop": Key("embedding_dropout", Fraction, 0.1),
        "resid_pdrop": Key("dropout", Fraction, 0.1),
        "attn_pdrop": Key("skipped_dropout", Fraction, 0.1),
    },
    fixed=dict.fromkeys(("layer_norm", "qkv_bias", "out_bias", "mlp_bias", "learned_positions"), True),
    activations=GELUS,
    refused={"add_cross_attention": "attention to an encoder"},
    harmless=(
        *("n_ctx", "reorder_and_upcast_attn", "_num_labels", "summary_type", "summary_use_proj"),
        *("summary_activation", "summary_proj_to_labels", "summary_first_dropout"),
    ),
    layer=_gpt2_layer,
    modules={"embedding": "transformer.wte", "positions": "transformer.wpe", "norm": "transformer.ln_f", "head": HEAD},
    block="transformer.h",
    block_modules={
        "mixer_norm": "ln_1",
        "mixer.qkv": "attn.c_attn",
        "mixer.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    transposed=True,
    stored_prefixes={name: f"transformer.{name}" for name in ("wte.", "wpe.", "ln_f.", "h.")},
)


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
