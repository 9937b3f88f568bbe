"""Reads a config.json, in either spelling, and writes the one that transformers 4 and 5 both understand."""

from dataclasses import dataclass
from typing import Any

from nanotrain.common import UserError
from nanotrain.common.validation import PositiveFloat, checked
from nanotrain.formats import config_keys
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
_FULL, _SLIDING = "full_attention", "sliding_attention"
_LAYER_TYPES = {_FULL: _FULL, "attention": _FULL, _SLIDING: _SLIDING}
_NOT_WRITTEN = {"rope_parameters", "dtype", "auto_map", "transformers_version", "transformers_weights", "_name_or_path"}


@dataclass(frozen=True)
class Spec:
    """A checked config.json."""

    family: Family
    config: DecoderConfig
    json: dict[str, Any]  # in the 4.x spelling, with every key that we read spelled out
    origin: str  # for messages
    unknown_keys: tuple[str, ...] = ()  # which have no effect, here or in transformers

    @property
    def model_type(self) -> str:
        return self.json["model_type"]

    @property
    def window(self) -> int | None:
        """That of the layers which have one."""
        if not self.family.window_default:
            return None
        types = self.json.get("layer_types") or _implied_layer_types(self.json, self.family)
        return self.json["sliding_window"] if _SLIDING in types else None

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
        raw = dict(self.json)
        if raw.get("layer_types") == _implied_layer_types(raw, self.family):  # it must follow the keys that imply it
            del raw["layer_types"]
        return parse_spec(raw | keys, self.origin)


def _window_in_use(json: dict[str, Any], family: Family) -> int | None:
    is_on = family.window_default and (not family.window_switch or json.get(family.window_switch))
    return json["sliding_window"] if is_on else None


def _implied_layer_types(json: dict[str, Any], family: Family) -> list[str]:
    """What transformers assumes where layer_types is absent."""
    window = _window_in_use(json, family)
    first = json.get("max_window_layers", 28) if family.window_switch else 0
    return [_SLIDING if window and index >= first else _FULL for index in range(json["num_hidden_layers"])]


def _checked_windows(json: dict[str, Any], family: Family, origin: str) -> dict[str, Any]:
    """The keys that say which layers attend through a window."""
    keys = {"sliding_window": json.get("sliding_window", family.window_default)}
    window = checked(_window_in_use(json | keys, family), Length | None, f"{origin}: sliding_window")
    checked(json.get("max_window_layers", 0), int, f"{origin}: max_window_layers")
    if json.get("layer_types") is None:
        return keys
    types, layers = checked(json["layer_types"], tuple[str, ...], f"{origin}: layer_types"), json["num_hidden_layers"]
    if len(types) != layers:
        raise UserError(f"{origin}: layer_types has {len(types)} entries for {layers} layers. Give one for each.")
    if other := set(types) - _LAYER_TYPES.keys():
        raise UserError(
            f"{origin} has {min(other)!r:.40} in its layer_types, which is not implemented. Choose a model with "
            f"{_FULL} and {_SLIDING} only."
        )
    if _SLIDING in types and not window:
        switch = f" and {family.window_switch}" if family.window_switch else ""
        raise UserError(f"{origin} has {_SLIDING} in its layer_types, but no window. Set sliding_window{switch}.")
    return keys | {"layer_types": [_LAYER_TYPES[kind] for kind in types]}


def _rope_settings(raw: dict[str, Any], origin: str) -> dict[str, Any]:
    key = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    rope = checked(raw.get(key) or {}, dict, f"{origin}: the RoPE setting")
    if any(isinstance(value, dict) for value in rope.values()):
        raise UserError(
            f"{origin} has RoPE settings for each type of layer ({key}), which is not implemented. Choose a model "
            "with one setting for all layers."
        )
    length = "original_max_position_embeddings"
    return rope | {length: raw[length]} if length in raw else rope  # in transformers too, the outer one wins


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
    config_keys.refuse_unimplemented(raw, origin)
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


def _check_rotation(raw: dict[str, Any], rope: dict[str, Any], options: Options, origin: str) -> None:
    """transformers' RoPE reads these two keys even in families whose attention does not."""
    if raw.get("head_dim") not in (None, options["head_size"]):
        raise UserError(
            f"{origin}: a head_dim other than hidden_size / num_attention_heads ({options['head_size']}) is not "
            "implemented for this family. Choose a model without."
        )
    fraction = rope.get("partial_rotary_factor", raw.get("partial_rotary_factor"))
    if options["rope_scaling"] and "rotary_fraction" not in options and fraction not in (None, 1):
        raise UserError(f"{origin}: partial_rotary_factor is not implemented for this family. Choose a model without.")


def parse_spec(raw: dict[str, Any], origin: str) -> Spec:
    family = _family(raw, origin)
    rope = _rope_settings(raw, origin)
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
    _check_rotation(raw, rope, options, origin)
    if family.window_default:
        written |= _checked_windows(written, family, origin)
    if written.get("layer_types") is None:  # even as null, it makes transformers take a Mistral for a Ministral
        written.pop("layer_types", None)

    # GPT-NeoX may hold these beside its own names. transformers 5 ignores them there, and 4 obeys them.
    aliases = {name: options[option] for option, name in _NESTED_ROPE_KEYS.items() if name in raw and option in options}
    differing = {name: value for name, value in raw.items() if name not in aliases or value != aliases[name]}
    written |= aliases | {"architectures": [family.architecture]}
    return Spec(family, family.config(options), written, origin, config_keys.unknown(differing, family))
