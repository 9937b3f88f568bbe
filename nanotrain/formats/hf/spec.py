"""Reads a config.json, in either spelling, and writes the one that transformers 4 and 5 both understand."""

from dataclasses import dataclass, replace
from typing import Any

from nanotrain.common import UserError, console
from nanotrain.common.validation import checked
from nanotrain.formats.hf import config_keys
from nanotrain.model.decoder import DecoderConfig
from nanotrain.model.families import FAMILIES, WRAPPERS, base
from nanotrain.model.families.base import FULL, SLIDING, Family, Key, Length, Options, Unsupported
from nanotrain.model.mixers.attention import AttentionConfig
from nanotrain.model.rotary import NO_ROTARY, Rotary

_NOT_WRITTEN = {"rope_parameters", "dtype", "auto_map", "transformers_version", "transformers_weights", "_name_or_path"}
_TIED = "tie_word_embeddings"


@dataclass(frozen=True)
class Spec:
    """A checked config.json."""

    family: Family
    config: DecoderConfig
    json: dict[str, Any]  # of the text decoder, in the 4.x spelling, with every key that we read spelled out
    origin: str  # for messages
    unknown_keys: tuple[str, ...] = ()  # which have no effect, here or in transformers
    implies_kinds: bool = True  # whether layer_types says only what the other keys do
    wrapper: dict[str, Any] | None = None  # the config of the multimodal model around it

    @property
    def model_type(self) -> str:
        return self.json["model_type"]

    @property
    def whole_json(self) -> dict[str, Any]:
        if not self.wrapper:
            return self.json
        text = {key: value for key, value in self.json.items() if key != "architectures"}
        return self.wrapper | {_TIED: self.config.tied, "text_config": text}

    @property
    def max_length(self) -> int:
        return self.config.max_positions

    def check_length(self, length: int) -> None:
        if length > self.config.max_positions:
            raise UserError(
                f"--seq-len {length} is more than the {self.config.max_positions} positions of {self.origin}. "
                "Shorten it."
            )

    def check_trainable(self) -> None:
        if self.json.get("attention_dropout"):
            raise UserError(f"{self.origin} asks for attention_dropout, which is not implemented. Set it to 0.")
        for name, key in self.family.keys.items():
            if key.options == "skipped_dropout" and self.json[name]:
                console.note(f"attention's weights get no dropout ({name}); the model's other dropout is applied")

    def layer_settings(self, length: int) -> dict[str, Any]:
        """The keys that say which kind each layer is, unless all attend to the whole of such a length."""
        mixers = [layer.mixer for layer in self.config.layers]
        is_plain = all(isinstance(m, AttentionConfig) and (m.scoring.window or length) >= length for m in mixers)
        return {} if is_plain else {name: self.json.get(name) for name in self.family.layer_keys}

    def changed(self, **keys: Any) -> "Spec":
        """A key is changed under its alias too."""
        raw, all_keys = self.json | keys, self.family.keys | self.family.layer_keys
        raw |= {key.alias: keys[name] for name, key in all_keys.items() if name in keys and key.alias in raw}
        if self.implies_kinds and "layer_types" not in keys:  # then they must follow the keys that imply them
            raw.pop("layer_types", None)
        return parse_spec(self.wrapper | {_TIED: raw[_TIED], "text_config": raw} if self.wrapper else raw, self.origin)


def _read_keys(keys: dict[str, Key], raw: dict[str, Any], nested: Options) -> Options:
    options: Options = {}
    for name, key in keys.items():
        value = nested.get(key.options, raw.get(key.alias or name, raw.get(name, key.default)))
        if value is base.REQUIRED:
            raise Unsupported(f"lacks {name}. Add it.")
        options |= dict.fromkeys(key.options.split(), checked(value, key.type, name))
    return options


def _head_options(options: Options, raw: dict[str, Any]) -> Options:
    """Fills in, and checks, the sizes that follow from others."""
    hidden, heads = options["hidden_size"], options["query_heads"]
    if not options.get("head_size") and hidden % heads:
        raise UserError(f"num_attention_heads ({heads}) must divide hidden_size ({hidden}).")
    head_size = options.get("head_size") or hidden // heads
    if raw.get("head_dim") not in (None, head_size):  # transformers' RoPE reads it even where attention does not
        raise UserError(
            f"a head_dim other than hidden_size / num_attention_heads ({head_size}) is not implemented for this "
            "family. Choose a model without."
        )
    return {"head_size": head_size, "kv_heads": options.get("kv_heads") or heads}


def _kinds(options: Options, family: Family) -> list[str]:
    """Of each layer, under our names."""
    kinds = family.implied_kinds(options) if options.get("kinds") is None else options["kinds"]
    if len(kinds) != options["layers"]:
        raise UserError(f"layer_types has {len(kinds)} entries for {options['layers']} layers. Give one for each.")
    if other := set(kinds) - family.kinds.keys():
        raise Unsupported(
            f"has {min(other)!r:.40} in its layer_types, which is not implemented. Choose a model with "
            f"{' and '.join(dict.fromkeys(family.kinds.values()))} only."
        )
    if SLIDING in kinds:
        if options["window"] is None or not options.get("uses_window", True):
            switch = " and use_sliding_window" if "uses_window" in options else ""
            raise Unsupported(f"has {SLIDING} in its layer_types, but no window. Set sliding_window{switch}.")
        checked(options["window"], Length, "sliding_window")
    return [family.kinds[kind] for kind in kinds]


def _rotaries(options: Options, raw: dict[str, Any]) -> dict[str, Rotary]:
    if "rope_theta" not in options:
        return dict.fromkeys((FULL, SLIDING), NO_ROTARY)
    thetas = {FULL: options["rope_theta"], SLIDING: options.get("sliding_rope_theta", options["rope_theta"])}
    sizes = {FULL: options.get("full_head_size", options["head_size"]), SLIDING: options["head_size"]}
    return {kind: config_keys.rotary(options["rope"][kind], thetas[kind], sizes[kind], options, raw) for kind in thetas}


def _activation(options: Options, family: Family) -> str:
    if options["activation"] not in family.activations:
        name = next(name for name, key in family.keys.items() if key.options == "activation")
        raise UserError(
            f"{name} '{options['activation']:.40}' is not implemented for this family; "
            f"{', '.join(family.activations)} are."
        )
    return family.activations[options["activation"]]


def _check_heads(config: DecoderConfig) -> None:
    for layer in config.layers:
        if isinstance(layer.mixer, AttentionConfig) and (heads := layer.mixer.heads).query % heads.kv:
            raise UserError(f"num_key_value_heads ({heads.kv}) must divide num_attention_heads ({heads.query}).")


def _written(raw: dict[str, Any], family: Family, stated: Options, options: Options) -> dict[str, Any]:
    """`stated` has the keys' own values, and `options` what became of them."""
    written = {name: value for name, value in raw.items() if name not in _NOT_WRITTEN}
    for name, key in family.keys.items():
        value = stated[key.options.split()[0]]
        written[name] = list(value) if isinstance(value, tuple) else value
    if "rope_theta" in options:
        written |= config_keys.written_ropes(options["rope"], options["rotaries"], family)
    if "sliding_window" in family.layer_keys:
        written["sliding_window"] = options["window"]
    if written.get("layer_types") is None:  # even as null, it makes transformers take a Mistral for a Ministral
        written.pop("layer_types", None)
    elif SLIDING in family.kinds and "layer_types" in family.layer_keys:
        written["layer_types"] = options["kinds"]
    return written | {"architectures": [family.architecture]}


def _text_spec(raw: dict[str, Any], origin: str, unused: tuple[str, ...] = ()) -> Spec:
    model_type = raw.get("model_type")
    family = FAMILIES.get(model_type) if isinstance(model_type, str) else None
    config_keys.refuse_unimplemented(raw, family)
    if not family:
        raise Unsupported(
            f"has the model_type {model_type!r:.40}, which is not implemented. Choose one of: "
            f"{', '.join([*FAMILIES, *WRAPPERS])}."
        )
    ropes = config_keys.read_ropes(raw, family)
    nested = {
        option: ropes[kind][key] for option, (kind, key) in config_keys.NESTED_ROPE_KEYS.items() if key in ropes[kind]
    }
    stated = family.fixed | _read_keys(family.keys | family.layer_keys, raw, nested)
    stated |= _head_options(stated, raw)
    options = stated | {"rope": ropes, "activation": _activation(stated, family)}
    options |= {family.keys[name].options: None for name in unused}
    options |= family.derived(options)
    options |= {"kinds": _kinds(options, family), "rotaries": _rotaries(options, raw)}
    config = family.config(options)
    _check_heads(config)

    # GPT-NeoX may hold these beside its own names. transformers 5 ignores them there, and 4 obeys them.
    usual_names = {"rope_theta": "rope_theta", "partial_rotary_factor": "rotary_fraction"}
    aliases = {name: options[option] for name, option in usual_names.items() if name in raw and option in options}
    differing = {name: value for name, value in raw.items() if name not in aliases or value != aliases[name]}
    written = _written(raw, family, stated, options) | aliases
    implies_kinds = options["kinds"] == family.implied_kinds(options)
    return Spec(family, config, written, origin, config_keys.unknown(differing, family), implies_kinds)


def _wrapped_spec(raw: dict[str, Any], origin: str) -> Spec:
    wrapper = WRAPPERS[raw["model_type"]]
    config_keys.refuse_unimplemented(raw, None)
    text = {"model_type": wrapper.text_types[0]} | checked(raw.get("text_config"), dict, "text_config")
    if text["model_type"] not in wrapper.text_types:
        raise Unsupported(f"has a text decoder of the model_type {text['model_type']!r:.40}, which is not implemented.")
    spec = _text_spec(text | {_TIED: raw.get(_TIED, text.get(_TIED, wrapper.tied))}, origin, wrapper.unused_keys)
    outer = {name: value for name, value in raw.items() if name not in _NOT_WRITTEN}
    return replace(spec, family=wrapper.around(spec.family), wrapper=outer | {"architectures": [wrapper.architecture]})


def parse_spec(raw: dict[str, Any], origin: str) -> Spec:
    try:
        return (_wrapped_spec if str(raw.get("model_type")) in WRAPPERS else _text_spec)(raw, origin)
    except Unsupported as error:
        raise UserError(f"{origin} {error}") from None
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
