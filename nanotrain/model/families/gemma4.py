"""Gemma 4: larger heads in its full layers, last layers that borrow keys and values, and per-layer embeddings."""

from dataclasses import replace

from nanotrain.common.validation import NonNegativeInt, checked
from nanotrain.model.decoder import LayerConfig
from nanotrain.model.families import base, gemma
from nanotrain.model.families.base import FULL, SLIDING, Key, Options, Size, SmallSize, Unsupported
from nanotrain.model.layer_embeddings import LayerEmbeddingsConfig

_OF_FULL_LAYERS = {"head_dim": "full_head_size", "num_key_value_heads": "full_kv_heads"}


def _kinds(options: Options) -> list[str]:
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


def _derived(options: Options) -> Options:
    kinds = [*(options["kinds"] or _kinds(options))[:-1], FULL]  # transformers sees to the last one too
    own_layers = max(0, options["layers"] - options["borrowers"])
    lenders = {kind: index for index, kind in enumerate(kinds[:own_layers])}  # the last of each kind
    if options["borrowers"] and lenders.keys() != set(kinds):
        raise Unsupported("has so many num_kv_shared_layers that some have no layer of their kind to share with.")
    if options["bidirectional"] == "all":
        raise Unsupported("uses attention to later tokens (use_bidirectional_attention), which is not implemented.")
    embeddings = None
    if size := options["layer_embedding_size"]:
        if options["layer_vocab_size"] < options["vocab_size"]:
            raise Unsupported("has tokens without per-layer embeddings (vocab_size_per_layer_input is too small).")
        embeddings = LayerEmbeddingsConfig(options["layer_vocab_size"], size, base.norm_of(options))
    scale = options["hidden_size"] ** 0.5
    derived = {"kinds": kinds, "lenders": lenders, "layer_embeddings": embeddings, "embedding_scale": scale}
    return derived | _full_heads(options | derived)


def _layer(options: Options, index: int) -> LayerConfig:
    kind = options["kinds"][index]
    if kind == FULL:
        heads = {"head_size": options["full_head_size"], "kv_heads": options["full_kv_heads"]}
        options = options | heads | {"values_from_keys": options["full_values_from_keys"]}
    lender = options["lenders"][kind]
    if index > lender:
        mlp_size = options["mlp_size"] * (2 if options["borrowers_are_wider"] else 1)
        options = options | {"keys": "borrowed", "borrows_from": lender, "mlp_size": mlp_size}
    elif index == lender and options["borrowers"]:
        options = options | {"keys": "lent"}
    return base.attention_layer(options, index)


GEMMA4 = replace(
    gemma.GEMMA2,
    architecture="Gemma4ForCausalLM",
    keys={
        **base.with_defaults(gemma.KEYS, vocab_size=262_144, num_hidden_layers=30),
        "global_head_dim": Key("full_head_size", SmallSize, 512),
        "num_global_key_value_heads": Key("full_kv_heads", SmallSize | None, None),
        "attention_k_eq_v": Key("full_values_from_keys", bool, False),
        "num_kv_shared_layers": Key("borrowers", NonNegativeInt, 0),
        "use_double_wide_mlp": Key("borrowers_are_wider", bool, False),
        "vocab_size_per_layer_input": Key("layer_vocab_size", Size, 262_144),
        "hidden_size_per_layer_input": Key("layer_embedding_size", NonNegativeInt | None, 256),
        "use_bidirectional_attention": Key("bidirectional", str | None, None),  # "vision" leaves text causal
    },
    fixed={
        **dict.fromkeys(("norms_outputs", "norms_queries_and_keys", "norms_values", "scales_stream"), True),
        "score_scale": 1.0,
    },
    derived=_derived,
    refused={"enable_moe_block": "a mixture of experts"},
    harmless=("top_k_experts", "moe_intermediate_size", "expert_intermediate_size"),
    rope_by_kind=True,
    default_rope={
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
    layer_keys=base.window_keys(512) | {"per_layer_config": Key("per_layer", dict | None, None)},
    implied_kinds=_kinds,
    kinds={FULL: FULL, SLIDING: SLIDING},
    layer=_layer,
    modules={
        **gemma.GEMMA2.modules,
        "layer_embeddings.table": "model.embed_tokens_per_layer",
        "layer_embeddings.projection": "model.per_layer_model_projection",
        "layer_embeddings.norm": "model.per_layer_projection_norm",
    },
    block_modules={
        **gemma.GEMMA2.block_modules,
        "embedding_branch.gate": "per_layer_input_gate",
        "embedding_branch.down": "per_layer_projection",
        "embedding_branch.norm": "post_per_layer_input_norm",
    },
    block_tensors={"stream_scale": "layer_scalar"},
    untargeted=("per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"),
)
