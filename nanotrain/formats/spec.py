"""Reads a config.json, in either spelling, and writes the one that transformers 4 and 5 both understand."""

from dataclasses import dataclass
from typing import Any

from nanotrain.common import UserError
from nanotrain.common.validation import PositiveFloat, checked
from nanotrain.model.decoder import DecoderConfig
from nanotrain.model.families import FAMILIES, base
from nanotrain.model.families.base import Family, Length, Options, Size
from nanotrain.model.rotary import RopeScaling

_NESTED_ROPE_KEYS = {"rope_theta": "rope_theta", "rotary_fraction": "partial_rotary_factor"}  # by option
_ROPE_KEYS: dict[str, dict[str, Any]] = {  # of each type, in the order of RopeScaling's fields
    "linear": {"factor": PositiveFloat},
    "llama3": {
        "factor": PositiveFloat,
        "original_max_position_embeddings": Size,
        "low_freq_factor": PositiveFloat,
        "high_freq_factor": PositiveFloat,
    },
}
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
        has_windowed_layers = switch and self.json.get("max_window_layers", 28) < len(self.config.layers)
        if switch and not (self.json.get(switch) and has_windowed_layers):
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


def _rope_scaling(rope: dict[str, Any], origin: str) -> tuple[RopeScaling | None, dict[str, Any] | None]:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None, None
    if not isinstance(kind, str) or kind not in _ROPE_KEYS:
        raise UserError(f"{origin}: the RoPE type '{kind}' is not implemented; default, linear and llama3 are.")
    values = {key: checked(rope.get(key), type_, f"{origin}: RoPE's {key}") for key, type_ in _ROPE_KEYS[kind].items()}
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


def _head_options(options: Options, origin: str) -> Options:
    """Fills in, and checks, the sizes that follow from others."""
    hidden, heads = options["hidden_size"], options["query_heads"]
    if not options.get("head_size") and hidden % heads:
        raise UserError(f"{origin}: num_attention_heads ({heads}) must divide hidden_size ({hidden}).")
    head_size, kv_heads = options.get("head_size") or hidden // heads, options.get("kv_heads") or heads
    if heads % kv_heads:
        raise UserError(f"{origin}: num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}).")
    rotary_size = int(head_size * options.get("rotary_fraction", 1))
    if rotary_size % 2 or not 0 < rotary_size <= head_size:
        raise UserError(
            f"{origin}: RoPE turns pairs of channels, but would get {rotary_size} of each head's {head_size}. "
            "Choose sizes that make this even."
        )
    return {"head_size": head_size, "kv_heads": kv_heads, "rotary_size": rotary_size}


def parse_spec(raw: dict[str, Any], origin: str) -> Spec:
    family = _family(raw, origin)
    rope = checked(raw.get("rope_scaling") or raw.get("rope_parameters") or {}, dict, f"{origin}: the RoPE setting")
    options = dict(family.fixed)
    for name, key in family.keys.items():
        value = rope.get(_NESTED_ROPE_KEYS.get(key.options, ""), raw.get(name, key.default))
        if value is base.REQUIRED:
            raise UserError(f"{origin} lacks {name}. Add it.")
        options |= dict.fromkeys(key.options.split(), checked(value, key.type, f"{origin}: {name}"))
    options |= _head_options(options, origin)

    written = {name: value for name, value in raw.items() if name not in _NOT_WRITTEN}
    written |= {name: options[key.options.split()[0]] for name, key in family.keys.items()}
    if options["activation"] not in family.activations:
        raise UserError(
            f"{origin}: hidden_act '{options['activation']}' is not implemented for this family; "
            f"{', '.join(family.activations)} are."
        )
    options["activation"] = family.activations[options["activation"]]
    options["rope_scaling"], written["rope_scaling"] = _rope_scaling(rope, origin)
    if family.window_default:
        window = raw.get("sliding_window", family.window_default)
        written["sliding_window"] = window and checked(window, Length, f"{origin}: sliding_window")
        checked(raw.get("max_window_layers", 0), int, f"{origin}: max_window_layers")
    return Spec(family, family.config(options), written | {"architectures": [family.architecture]}, origin)
