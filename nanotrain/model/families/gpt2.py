"""GPT-2."""

from dataclasses import replace

from nanotrain.common.validation import Fraction, PositiveFloat
from nanotrain.model.decoder import LayerConfig
from nanotrain.model.families import base
from nanotrain.model.families.base import GELUS, HEAD, Family, Key, Length, Options, Size, SmallSize


def _layer(options: Options, index: int) -> LayerConfig:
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
    layer=_layer,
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
