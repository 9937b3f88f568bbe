"""Reads a config.json, in either spelling, and writes the one that transformers 4 and 5 both understand."""

import math
from dataclasses import dataclass
from typing import Any

from nanotrain.errors import UserError
from nanotrain.model.config import DecoderConfig, RopeScaling
from nanotrain.model.families import FAMILIES, REQUIRED, Family

_LARGEST = {"layers": 1024, "query_heads": 1024, "head_size": 1024, "max_positions": 1 << 30}  # others: 1 << 22
_NESTED_ROPE_KEYS = {"rope_theta": "rope_theta", "rotary_fraction": "partial_rotary_factor"}
_FRACTIONS = ("embedding_dropout", "residual_dropout")
_NOT_IMPLEMENTED = {
    "num_experts": "a mixture of experts",
    "num_local_experts": "a mixture of experts",
    "quantization_config": "quantised weights",
    "qk_layernorm": "LayerNorm on queries and keys",
}
_NOT_WRITTEN = {"rope_parameters", "dtype", "layer_types", "auto_map", "transformers_version", "_name_or_path"}


@dataclass(frozen=True)
class Spec:
    """A checked config.json."""

    family: Family
    config: DecoderConfig
    json: dict[str, Any]  # in the 4.x spelling, with every key that we read spelled out
    origin: str  # for messages

    @property
    def model_type(self) -> str:
        return self.json["model_type"]

    @property
    def window(self) -> int | None:
        switch = self.family.window_switch
        if switch and not (self.json.get(switch) and self.json.get("max_window_layers", 28) < self.config.layers):
            return None
        return self.json["sliding_window"] if self.family.window_default else None

    @property
    def max_length(self) -> int:
        return min(self.config.max_positions, self.window or self.config.max_positions)

    def check_length(self, length: int) -> None:
        if self.window and length > self.window:
            raise UserError(
                f"{self.origin} attends through a sliding window of {self.window} tokens, which is not implemented "
                f"for longer sequences such as {length}. Use --seq-len {self.window} or less."
            )
        if length > self.config.max_positions:
            raise UserError(
                f"--seq-len {length} is more than the {self.config.max_positions} positions of {self.origin}. "
                "Shorten it."
            )

    def check_trainable(self) -> None:
        if self.json.get("attention_dropout"):
            raise UserError(f"{self.origin} asks for attention_dropout, which is not implemented. Set it to 0.")

    def changed(self, **keys: Any) -> "Spec":
        return parse_spec({**self.json, **keys}, self.origin)


def _checked(value: Any, kind: type, key: str, field: str, origin: str) -> Any:
    if kind is float and type(value) is int and abs(value) < 1e300:
        value = float(value)
    if kind is int:
        largest = _LARGEST.get(field, 1 << 22)
        fits, wanted = type(value) is int and 0 < value <= largest, f"a whole number from 1 to {largest:,}"
    elif kind is float and field.endswith(_FRACTIONS):
        fits, wanted = type(value) is float and 0 <= value < 1, "at least 0 and below 1"
    elif kind is float:
        fits, wanted = type(value) is float and 0 < value < math.inf, "a positive number"
    else:
        fits, wanted = type(value) is kind, "true or false" if kind is bool else "text"
    if not fits:
        raise UserError(f"{origin}: {key} is {value!r:.40}, and must be {wanted}.")
    return value


def _rope_scaling(rope: dict[str, Any], origin: str) -> tuple[RopeScaling | None, dict[str, Any] | None]:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None, None
    if kind not in ("linear", "llama3"):
        raise UserError(f"{origin}: the RoPE type '{kind}' is not implemented; default, linear and llama3 are.")
    keys: dict[str, type] = {"factor": float}  # in the order of RopeScaling's fields
    if kind == "llama3":
        keys |= {"original_max_position_embeddings": int, "low_freq_factor": float, "high_freq_factor": float}
    values = {key: _checked(rope.get(key), type_, f"RoPE's {key}", key, origin) for key, type_ in keys.items()}
    if kind == "llama3" and values["high_freq_factor"] <= values["low_freq_factor"]:
        raise UserError(f"{origin}: RoPE's high_freq_factor must be above its low_freq_factor.")
    return RopeScaling(*values.values()), {"rope_type": kind, **values}


def _family(raw: dict[str, Any], origin: str) -> Family:
    for key, what in _NOT_IMPLEMENTED.items():
        if raw.get(key):
            raise UserError(f"{origin} uses {what} ({key}), which is not implemented. Choose a model without.")
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(
            f"{origin} has the model_type {model_type!r:.40}, which is not implemented. Choose one of: "
            f"{', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def _check_heads(config: DecoderConfig, origin: str) -> None:
    if config.query_heads % config.kv_heads:
        raise UserError(
            f"{origin}: num_key_value_heads ({config.kv_heads}) must divide num_attention_heads ({config.query_heads})."
        )
    if config.rotary_size % 2 or not 0 < config.rotary_size <= config.head_size:
        raise UserError(
            f"{origin}: RoPE turns pairs of channels, but would get {config.rotary_size} of each head's "
            f"{config.head_size}. Choose sizes that make this even."
        )


def parse_spec(raw: dict[str, Any], origin: str) -> Spec:
    family = _family(raw, origin)
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise UserError(f"{origin}: the RoPE settings must be an object.")
    written = {key: value for key, value in raw.items() if key not in _NOT_WRITTEN}
    fields = dict(family.fixed)
    for key, entry in family.keys.items():
        value = rope.get(_NESTED_ROPE_KEYS.get(entry.fields, ""), raw.get(key, entry.default))
        if value is REQUIRED:
            raise UserError(f"{origin} lacks {key}. Add it.")
        if value is not None or entry.fields not in ("kv_heads", "head_size"):
            written[key] = _checked(value, entry.type, key, entry.fields, origin)
            fields |= dict.fromkeys(entry.fields.split(), written[key])

    hidden, heads = fields["hidden_size"], fields["query_heads"]
    if "head_size" not in fields and hidden % heads:
        raise UserError(f"{origin}: num_attention_heads ({heads}) must divide hidden_size ({hidden}).")
    fields = {"kv_heads": heads, "head_size": hidden // heads, **fields}
    written |= {
        key: fields[entry.fields] for key, entry in family.keys.items() if entry.fields in ("kv_heads", "head_size")
    }
    if fields["activation"] not in family.activations:
        raise UserError(
            f"{origin}: hidden_act '{fields['activation']}' is not implemented for this family; "
            f"{', '.join(family.activations)} are."
        )
    fields["activation"] = family.activations[fields["activation"]]
    fields["rope_scaling"], written["rope_scaling"] = _rope_scaling(rope, origin)
    if family.window_default:
        window = raw.get("sliding_window", family.window_default)
        written["sliding_window"] = window and _checked(window, int, "sliding_window", "max_positions", origin)
        if type(raw.get("max_window_layers", 0)) is not int:
            raise UserError(f"{origin}: max_window_layers must be a whole number.")
    config = DecoderConfig(**fields)
    _check_heads(config, origin)
    return Spec(family, config, written | {"architectures": [family.architecture]}, origin)
