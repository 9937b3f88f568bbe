"""The keys of a config.json that set no option of a family: those that are refused, and those that do no harm.

tests/model/test_config_keys.py holds these lists against the keys that transformers reads.
"""

from typing import Any

from nanotrain.formats.hf.hub import INDEX_FILE, MODEL_FILE
from nanotrain.model.families.base import Family, Unsupported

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
READ_ELSEWHERE = {  # here, in spec.py or in rope_keys.py, for every family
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
