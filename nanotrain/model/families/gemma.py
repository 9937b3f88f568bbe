"""Gemma 2 and 3: norms on both sides of each branch, and mostly sliding windows."""

from dataclasses import replace

from nanotrain.common.validation import PositiveFloat, PositiveInt
from nanotrain.model.families import base, llama
from nanotrain.model.families.base import Key, Options, SmallSize

# The config of a multimodal Gemma leaves out all that is at its default, sizes too.
KEYS = {
    **base.with_defaults(
        {name: key for name, key in llama.llama_keys(131_072, 4, 256).items() if name != "hidden_act"},
        vocab_size=262_208,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        tie_word_embeddings=True,
    ),
    **llama.ATTENTION_BIAS,
    "hidden_activation": Key("activation", str, "gelu_pytorch_tanh"),
    "final_logit_softcapping": Key("logit_cap", PositiveFloat | None, None),
}
_SCORE_DIVISOR = {"query_pre_attn_scalar": Key("score_divisor", PositiveInt, 256)}


def _scales(options: Options) -> Options:
    return {"embedding_scale": options["hidden_size"] ** 0.5, "score_scale": options["score_divisor"] ** -0.5}


GEMMA2 = replace(
    llama.LLAMA,
    architecture="Gemma2ForCausalLM",
    keys={
        **base.with_defaults(KEYS, vocab_size=256_000, max_position_embeddings=8192, final_logit_softcapping=30.0),
        **_SCORE_DIVISOR,
        "attn_logit_softcapping": Key("cap", PositiveFloat | None, 50.0),
    },
    fixed={"norm_adds_one": True, "norms_outputs": True},
    derived=_scales,
    overflows_fp16=True,
    activations={"gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"},
    refused={"use_bidirectional_attention": "attention to later tokens"},
    harmless=("hidden_act", "sliding_window_size"),
    layer_keys=base.window_keys(4096),
    implied_kinds=lambda options: base.every_nth_is_full(2, options["layers"]),
    block_modules={
        **llama.LLAMA.block_modules,
        "mixer_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
    },
)
GEMMA3 = replace(
    GEMMA2,
    architecture="Gemma3ForCausalLM",
    keys={
        **base.with_defaults(KEYS, rope_theta=1e6),
        **_SCORE_DIVISOR,
        "rope_local_base_freq": Key("sliding_rope_theta", PositiveFloat, 10_000.0),
    },
    fixed=GEMMA2.fixed | {"norms_queries_and_keys": True},
    harmless=("_sliding_window_pattern",),
    rope_by_kind=True,
    layer_keys=base.window_keys(4096) | {"sliding_window_pattern": Key("period", SmallSize, 6)},
    implied_kinds=lambda options: base.every_nth_is_full(options["period"], options["layers"]),
)
