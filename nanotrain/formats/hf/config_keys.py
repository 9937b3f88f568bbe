"""The keys of a config.json that are in no family's table: those that are refused, the harmless ones, and RoPE's.

tests/model/test_config_keys.py holds these lists against the keys that transformers reads.
"""

import math
from typing import Any

from nanotrain.common import UserError
from nanotrain.common.validation import NonNegativeFloat, PositiveFloat, checked
from nanotrain.formats.hf.hub import INDEX_FILE, MODEL_FILE
from nanotrain.model.families.base import FULL, SLIDING, Family, Length, Options, Unsupported
from nanotrain.model.rotary import LinearScaling, Llama3Scaling, LongScaling, Rotary, YarnScaling

REFUSED = {  # unless they are null, false or empty
    "num_experts": "a mixture of experts",
    "num_local_experts": "a mixture of experts",
    "quantization_config": "quantised weights",
    "qk_layernorm": "LayerNorm on queries and keys",
    "per_layer_config": "settings that differ from layer to layer",
    "attention_chunk_size": "attention in chunks",
    "kv_sharing_modes": "keys and values that layers share",
    "pruned_heads": "pruned attention heads",
    "is_encoder_decoder": "an encoder",
    "attribute_map": "other names for its keys",
    "configuration_files": "a config file for each version of transformers",
}
READ_ELSEWHERE = {  # here or in spec.py, for every family
    *("model_type", "rope_scaling", "rope_parameters", "original_max_position_embeddings", "head_dim"),
    *("attention_dropout", "is_causal", "transformers_weights"),
}
_RECORDS = {
    *("architectures", "auto_map", "_name_or_path", "name_or_path", "transformers_version", "_commit_hash"),
    *("tokenizer_class", "transformers.js_config", "is_llama_config", "unsloth_version", "unsloth_fixed"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "unk_token_id", "decoder_start_token_id"),
}
_WAYS_TO_COMPUTE = {
    *("dtype", "torch_dtype", "use_cache", "pretraining_tp", "chunk_size_feed_forward", "gradient_checkpointing"),
    "cache_implementation",
    *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset", "experts_implementation"),
    *("fusion_config", "distributed_config", "torchscript", "tf_legacy_loss", "use_bfloat16"),
    *("return_dict", "output_attentions", "output_hidden_states"),
}
_FOR_OTHER_TASKS = {
    *("id2label", "label2id", "num_labels", "problem_type", "classifier_dropout", "finetuning_task"),
    *("task_specific_params", "prefix", "is_decoder", "add_cross_attention", "tie_encoder_decoder"),
}
_FOR_SAMPLING = {  # older configs hold what is now in generation_config.json
    *("max_length", "min_length", "do_sample", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty"),
    *("num_beams", "num_beam_groups", "early_stopping", "length_penalty", "diversity_penalty", "num_return_sequences"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "suppress_tokens", "begin_suppress_tokens"),
}
HARMLESS = _RECORDS | _WAYS_TO_COMPUTE | _FOR_OTHER_TASKS | _FOR_SAMPLING


def refuse_unimplemented(raw: dict[str, Any], family: Family | None) -> None:
    for key, what in (REFUSED | (family.refused if family else {})).items():
        if raw.get(key) and not (family and key in family.layer_keys):
            raise Unsupported(f"uses {what} ({key}), which is not implemented. Choose a model without.")
    text = raw.get("text_config")
    if not family and isinstance(text, dict) and (text.get("num_experts") or text.get("num_local_experts")):
        raise Unsupported("uses a mixture of experts (num_experts), which is not implemented. Choose a model without.")
    if raw.get("is_causal") is not None and not raw["is_causal"]:
        raise Unsupported("lets tokens attend to later ones (is_causal), which is not implemented. Choose another.")
    if raw.get("transformers_weights") not in (None, MODEL_FILE, INDEX_FILE):
        raise Unsupported(
            f"keeps its weights in {raw['transformers_weights']!r:.60} (transformers_weights), which is not "
            f"implemented. Rename that file to {MODEL_FILE}, and remove the key."
        )


def read_by(family: Family) -> set[str]:
    keys = family.keys | family.layer_keys
    return {*keys, *(key.alias for key in keys.values() if key.alias)}


def known(family: Family) -> set[str]:
    return {*read_by(family), *family.refused, *family.harmless, *READ_ELSEWHERE, *REFUSED, *HARMLESS}


def unknown(raw: dict[str, Any], family: Family) -> tuple[str, ...]:
    """The keys that are switched on, and that transformers' model of this family never reads."""
    return tuple(sorted(key for key in raw.keys() - known(family) if raw[key]))


# transformers 4 spreads RoPE over several keys, and 5 keeps it under rope_parameters.
Settings = dict[str, Any]  # of one kind of layer, as rope_parameters spells them

THETA, FRACTION, ORIGINAL = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
NESTED_ROPE_KEYS = {
    "rope_theta": (FULL, THETA),
    "sliding_rope_theta": (SLIDING, THETA),
    "rotary_fraction": (FULL, FRACTION),
}
_PLAIN_TYPES: dict[str, dict[str, Any]] = {  # whose keys are their scaling's fields, in order
    "linear": {"factor": PositiveFloat},
    "llama3": {
        "factor": PositiveFloat,
        ORIGINAL: Length,
        "low_freq_factor": PositiveFloat,
        "high_freq_factor": PositiveFloat,
    },
}
_ROPE_TYPES = ("default", *_PLAIN_TYPES, "yarn", "longrope", "proportional")


def _with_type(rope: Any, family: Family) -> Settings:
    rope = checked(rope or {}, dict, "the RoPE setting")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if not isinstance(kind, str) or family.rope_types.get(kind, kind) not in _ROPE_TYPES:
        raise UserError(f"the RoPE type '{kind!s:.40}' is not implemented; {', '.join(_ROPE_TYPES)} are.")
    others = {key: value for key, value in rope.items() if key != "type"}
    return others | {"rope_type": family.rope_types.get(kind, kind)}


def read_ropes(raw: dict[str, Any], family: Family) -> dict[str, Settings]:
    """For full and for sliding layers."""
    scaling = checked(raw.get("rope_scaling") or {}, dict, "the RoPE setting")
    nested = checked(raw.get("rope_parameters") or family.default_rope or {}, dict, "the RoPE setting")
    if family.rope_by_kind:
        if nested.keys() - {FULL, SLIDING}:
            raise Unsupported(f"needs its rope_parameters under {FULL} and {SLIDING}.")
        full = _with_type(nested.get(FULL), family) | (_with_type(scaling, family) if scaling else {})
        return {FULL: full, SLIDING: _with_type(nested.get(SLIDING), family)}
    if any(isinstance(value, dict) for value in (scaling or nested).values()):
        raise Unsupported("has RoPE settings for each type of layer, which is not implemented for this family.")
    rope = _with_type(scaling or nested, family)
    if ORIGINAL in raw or ORIGINAL in family.keys:  # in transformers too, the outer one wins
        rope[ORIGINAL] = raw[ORIGINAL] if ORIGINAL in raw else family.keys[ORIGINAL].default
    return {FULL: rope, SLIDING: rope}


def _value(rope: Settings, key: str, kind: Any, default: Any = None) -> Any:
    return checked(default if rope.get(key) is None else rope[key], kind, f"RoPE's {key}")


def _plain_values(rope: Settings) -> dict[str, Any]:
    return {key: _value(rope, key, kind) for key, kind in _PLAIN_TYPES[rope["rope_type"]].items()}


def _yarn(rope: Settings, length: int, factor: float) -> tuple[YarnScaling, float]:
    def amplitude(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(1, factor))

    own, of_all = (_value(rope, key, NonNegativeFloat, 0) for key in ("mscale", "mscale_all_dim"))
    least, most = _value(rope, "beta_slow", NonNegativeFloat, 0), _value(rope, "beta_fast", NonNegativeFloat, 0)
    scaling = YarnScaling(factor, length, least or 1, most or 32, _value(rope, "truncate", bool, True))
    return scaling, amplitude(own) / amplitude(of_all) if own and of_all else amplitude(1)


def _long(rope: Settings, length: int, factor: float, pairs: int) -> tuple[LongScaling, float]:
    short, long = (_value(rope, key, tuple[PositiveFloat, ...]) for key in ("short_factor", "long_factor"))
    if len(short) != pairs or len(long) != pairs:
        raise UserError(f"RoPE's short_factor and long_factor must have {pairs} numbers each.")
    return LongScaling(length, short, long), math.sqrt(1 + math.log(max(1, factor)) / math.log(max(2, length)))


def rotary(rope: Settings, theta: float, head_size: int, options: Options, raw: dict[str, Any]) -> Rotary:
    kind, theta = rope["rope_type"], _value(rope, THETA, PositiveFloat, theta)
    fraction = rope.get(FRACTION, raw.get(FRACTION))
    if kind not in ("default", "proportional") and "rotary_fraction" not in options and fraction not in (None, 1):
        # transformers' scalings read it even in families whose attention does not.
        raise UserError(f"{FRACTION} is not implemented for this family. Choose a model without.")
    size = head_size if kind == "proportional" else int(head_size * options.get("rotary_fraction", 1))
    if size % 2 or not 0 < size <= head_size:
        raise UserError(
            f"RoPE turns pairs of channels, but would get {size} of each head's {head_size}. Choose sizes that make "
            "this even."
        )
    if kind == "default":
        return Rotary(size, theta)
    if kind == "proportional":
        pairs = int(_value({FRACTION: fraction}, FRACTION, PositiveFloat, 1) * size // 2)
        factor = _value(rope, "factor", PositiveFloat, 1)
        return Rotary(size, theta, LinearScaling(factor) if factor != 1 else None, turned_pairs=pairs)
    if kind in _PLAIN_TYPES:
        values = _plain_values(rope)
        if kind == "llama3" and values["high_freq_factor"] <= values["low_freq_factor"]:
            raise UserError("RoPE's high_freq_factor must be above its low_freq_factor.")
        return Rotary(size, theta, (LinearScaling if kind == "linear" else Llama3Scaling)(*values.values()))
    if theta == 1:
        raise UserError(f"{THETA} is 1, which leaves {kind} nothing to scale. Raise it.")
    length = _value(rope, ORIGINAL, Length, options["max_positions"])
    factor = _value(rope, "factor", PositiveFloat, options["max_positions"] / length)
    scaling, amplitude = _yarn(rope, length, factor) if kind == "yarn" else _long(rope, length, factor, size // 2)
    return Rotary(size, theta, scaling, _value(rope, "attention_factor", PositiveFloat, amplitude))


def written_ropes(ropes: dict[str, Settings], rotaries: dict[str, Rotary], family: Family) -> dict[str, Any]:
    """rope_scaling, beside which the family's own keys say the rest to transformers 4 and 5. Only where they cannot is
    there rope_parameters too."""
    full, kind = ropes[FULL], ropes[FULL]["rope_type"]
    others = {key: value for key, value in full.items() if key not in ("rope_type", THETA, FRACTION)}
    scaling: Settings | None = {"rope_type": kind, **others}
    if kind in _PLAIN_TYPES and not family.default_rope:
        scaling = {"rope_type": kind, **_plain_values(full)}
    elif kind == "longrope" and ORIGINAL in family.keys:  # Phi 3's check in transformers 4 takes no other spelling
        scaling = {"type": kind, **{key: value for key, value in others.items() if key != ORIGINAL}}
    elif kind in ("default", "proportional"):
        scaling = None
    if family.rope_by_kind:
        by_kind = {name: rope | {THETA: rotaries[name].theta} for name, rope in ropes.items()}
        is_only_in_5 = family.default_rope is not None  # there, even a null rope_scaling would replace them
        return {"rope_parameters": by_kind} | ({} if is_only_in_5 else {"rope_scaling": scaling})
    if not scaling and (kind != "default" or family.default_rope or others.keys() - {ORIGINAL}):
        return {"rope_scaling": None, "rope_parameters": full | {THETA: rotaries[FULL].theta}}
    return {"rope_scaling": scaling}
