"""Gemma: norms on both sides of each branch, and mostly sliding windows.

Gemma 4 adds larger heads in its full layers, shared KV in its last layers, and per-layer embeddings.
"""

from dataclasses import replace

from nanotrain.common.validation import NonNegativeInt, PositiveFloat, PositiveInt, checked
from nanotrain.model.decoder import LayerConfig
from nanotrain.model.families import base, llama
from nanotrain.model.families.base import FULL, SLIDING, Key, Options, Size, SmallSize, Unsupported
from nanotrain.model.layers import LayerEmbeddingsConfig

# The config of a multimodal Gemma leaves out all that is at its default, sizes too.
_KEYS = {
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
        **base.with_defaults(_KEYS, vocab_size=256_000, max_position_embeddings=8192, final_logit_softcapping=30.0),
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
        **base.with_defaults(_KEYS, rope_theta=1e6),
        **_SCORE_DIVISOR,
        "rope_local_base_freq": Key("sliding_rope_theta", PositiveFloat, 10_000.0),
    },
    fixed=GEMMA2.fixed | {"norms_queries_and_keys": True},
    harmless=("_sliding_window_pattern",),
    rope_by_kind=True,
    layer_keys=base.window_keys(4096) | {"sliding_window_pattern": Key("period", SmallSize, 6)},
    implied_kinds=lambda options: base.every_nth_is_full(options["period"], options["layers"]),
)


_OF_FULL_LAYERS = {"head_dim": "full_head_size", "num_key_value_heads": "full_kv_heads"}


def _gemma4_kinds(options: Options) -> list[str]:
    return [*base.every_nth_is_full(6, options["layers"] - 1), FULL]


def _full_heads(options: Options) -> Options:
    """A config gives them by keys of their own or, as transformers saves it, for each layer."""
    by_layer = options["per_layer"]
    if by_layer is None:
        has_own_count = options["full_values_from_keys"] and options["full_kv_heads"]
        return {"full_kv_heads": options["full_kv_heads"] if has_own_count else options["kv_heads"]}
    settings = {index.lstrip("0") or "0": checked(each, dict, "per_layer_config") for index, each in by_layer.items()}
    own = settings.get(str(options["layers"] - 1), {})
    expected = {str(index): own for index, kind in enumerate(options["kinds"]) if kind == FULL and own}
    found = {index: each for index, each in settings.items() if each}
    if found != expected or own.keys() - _OF_FULL_LAYERS.keys():
        raise Unsupported("has more in its per_layer_config than the heads of full layers, which is not implemented.")
    given = {_OF_FULL_LAYERS[key]: checked(value, SmallSize, f"per_layer_config's {key}") for key, value in own.items()}
    return {"full_head_size": options["head_size"], "full_kv_heads": options["kv_heads"]} | given


def _gemma4_options(options: Options) -> Options:
    kinds = [*(options["kinds"] or _gemma4_kinds(options))[:-1], FULL]  # transformers sees to the last one too
    own_layers = max(0, options["layers"] - options["shared_kv_layers"])
    kv_sources = {kind: index for index, kind in enumerate(kinds[:own_layers])}  # the last of each kind
    if options["shared_kv_layers"] and kv_sources.keys() != set(kinds):
        raise Unsupported("has so many num_kv_shared_layers that some have no layer of their kind to share with.")
    if options["bidirectional"] == "all":
        raise Unsupported("uses attention to later tokens (use_bidirectional_attention), which is not implemented.")
    embeddings = None
    if size := options["layer_embedding_size"]:
        if options["layer_vocab_size"] < options["vocab_size"]:
            raise Unsupported("has tokens without per-layer embeddings (vocab_size_per_layer_input is too small).")
        embeddings = LayerEmbeddingsConfig(options["layer_vocab_size"], size, base.norm_of(options))
    scale = options["hidden_size"] ** 0.5
    derived = {"kinds": kinds, "kv_sources": kv_sources, "layer_embeddings": embeddings, "embedding_scale": scale}
    return derived | _full_heads(options | derived)


def _gemma4_layer(options: Options, index: int) -> LayerConfig:
    kind = options["kinds"][index]
    if kind == FULL:
        heads = {"head_size": options["full_head_size"], "kv_heads": options["full_kv_heads"]}
        options = options | heads | {"values_from_keys": options["full_values_from_keys"]}
    source = options["kv_sources"][kind]
    if index > source:
        mlp_size = options["mlp_size"] * (2 if options["shared_kv_layers_are_wider"] else 1)
        options = options | {"reuses_kv": True, "kv_source": source, "mlp_size": mlp_size}
    elif index == source and options["shared_kv_layers"]:
        options = options | {"shares_kv": True}
    return base.attention_layer(options, index)


GEMMA4 = replace(
    GEMMA2,
    architecture="Gemma4ForCausalLM",
    keys={
        **base.with_defaults(_KEYS, vocab_size=262_144, num_hidden_layers=30),
        "global_head_dim": Key("full_head_size", SmallSize, 512),
        "num_global_key_value_heads": Key("full_kv_heads", SmallSize | None, None),
        "attention_k_eq_v": Key("full_values_from_keys", bool, False),
        "num_kv_shared_layers": Key("shared_kv_layers", NonNegativeInt, 0),
        "use_double_wide_mlp": Key("shared_kv_layers_are_wider", bool, False),
        "vocab_size_per_layer_input": Key("layer_vocab_size", Size, 262_144),
        "hidden_size_per_layer_input": Key("layer_embedding_size", NonNegativeInt | None, 256),
        "use_bidirectional_attention": Key("bidirectional", str | None, None),  # "vision" leaves text causal
    },
    fixed={
        **dict.fromkeys(("norms_outputs", "norms_queries_and_keys", "norms_values", "scales_stream"), True),
        "score_scale": 1.0,
    },
    derived=_gemma4_options,
    refused={"enable_moe_block": "a mixture of experts"},
    harmless=("top_k_experts", "moe_intermediate_size", "expert_intermediate_size"),
    rope_by_kind=True,
    default_rope={
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
    layer_keys=base.window_keys(512) | {"per_layer_config": Key("per_layer", dict | None, None)},
    implied_kinds=_gemma4_kinds,
    kinds={FULL: FULL, SLIDING: SLIDING},
    layer=_gemma4_layer,
    modules={
        **GEMMA2.modules,
        "layer_embeddings.table": "model.embed_tokens_per_layer",
        "layer_embeddings.projection": "model.per_layer_model_projection",
        "layer_embeddings.norm": "model.per_layer_projection_norm",
    },
    block_modules={
        **GEMMA2.block_modules,
        "embedding_branch.gate": "per_layer_input_gate",
        "embedding_branch.down": "per_layer_projection",
        "embedding_branch.norm": "post_per_layer_input_norm",
    },
    block_tensors={"stream_scale": "layer_scalar"},
    untargeted=("per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"),
)
