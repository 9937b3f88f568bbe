"""RoPE's part of a config.json. transformers 4 spreads it over several keys, and 5 keeps it under rope_parameters."""

import math
from typing import Any

from nanotrain.common import UserError
from nanotrain.common.validation import NonNegativeFloat, PositiveFloat, checked
from nanotrain.model.families.base import FULL, SLIDING, Family, Length, Options, Unsupported
from nanotrain.model.rotary import LinearScaling, Llama3Scaling, LongScaling, Rotary, YarnScaling

Settings = dict[str, Any]  # of one kind of layer, as rope_parameters spells them

THETA, FRACTION, ORIGINAL = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
NESTED = {"rope_theta": (FULL, THETA), "sliding_rope_theta": (SLIDING, THETA), "rotary_fraction": (FULL, FRACTION)}
_PLAIN_TYPES: dict[str, dict[str, Any]] = {  # whose keys are their scaling's fields, in order
    "linear": {"factor": PositiveFloat},
    "llama3": {
        "factor": PositiveFloat,
        ORIGINAL: Length,
        "low_freq_factor": PositiveFloat,
        "high_freq_factor": PositiveFloat,
    },
}
_TYPES = ("default", *_PLAIN_TYPES, "yarn", "longrope", "proportional")


def _with_type(rope: Any, family: Family) -> Settings:
    rope = checked(rope or {}, dict, "the RoPE setting")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if not isinstance(kind, str) or family.rope_types.get(kind, kind) not in _TYPES:
        raise UserError(f"the RoPE type '{kind!s:.40}' is not implemented; {', '.join(_TYPES)} are.")
    others = {key: value for key, value in rope.items() if key != "type"}
    return others | {"rope_type": family.rope_types.get(kind, kind)}


def read(raw: dict[str, Any], family: Family) -> dict[str, Settings]:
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


def written(ropes: dict[str, Settings], rotaries: dict[str, Rotary], family: Family) -> dict[str, Any]:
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
