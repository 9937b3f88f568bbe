"""RoPE in llama.cpp's terms: a scaling that it knows by name, or else a divisor for each frequency."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from nanotrain.formats.gguf.gguf_architectures import (
    Architecture,
    Keys,
    Lacking,
    main_attention,
    mixes_windows,
    refuse,
    sliding_attention,
)
from nanotrain.model.decoder import DecoderConfig
from nanotrain.model.rotary import LinearScaling, Llama3Scaling, LongScaling, Rotary, YarnScaling

_CPU = torch.device("cpu")
_AMPLITUDE, _ORIGINAL = "rope.scaling.attn_factor", "rope.scaling.original_context_length"
_STANDS_STILL = 1e30  # as a divisor
_CONTEXT_STEP = 256  # llama.cpp rounds its context up to a multiple
_NAMES: dict[type, str] = {
    Llama3Scaling: "llama3 RoPE scaling",
    YarnScaling: "YaRN with a beta_fast, beta_slow or truncate of its own, or a factor below 1",
    LongScaling: "LongRoPE",
}


class Rope(NamedTuple):
    keys: Keys
    tensors: dict[str, Tensor]


def _by_name(rotary: Rotary) -> Keys | None:
    scaling = rotary.scaling
    if rotary.turned_pairs not in (None, rotary.size // 2):
        return None
    if not scaling:
        return {}
    if isinstance(scaling, LinearScaling):
        return {"rope.scaling.type": "linear", "rope.scaling.factor": float(scaling.factor)}
    if not isinstance(scaling, YarnScaling) or scaling.factor < 1:
        return None
    theirs = replace(rotary, scaling=YarnScaling(scaling.factor, scaling.original_length, 1, 32))
    if not torch.equal(theirs.frequencies(_CPU), rotary.frequencies(_CPU)):
        return None
    keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": float(scaling.factor)}
    return keys | {_ORIGINAL: scaling.original_length}


def _by_divisors(rotary: Rotary, architecture: Architecture) -> Rope:
    scaling, keys = rotary.scaling, {}
    if not architecture.divisors:
        raise Lacking(_NAMES.get(type(scaling), "proportional RoPE"))
    if isinstance(scaling, LongScaling):
        short, long = torch.tensor([scaling.short, scaling.long])
        keys = {_ORIGINAL: math.ceil(scaling.original_length / _CONTEXT_STEP) * _CONTEXT_STEP}
    else:
        unscaled = Rotary(rotary.size, rotary.theta).frequencies(_CPU)
        short = long = (unscaled / rotary.frequencies(_CPU)).clamp(max=_STANDS_STILL)
    if architecture.divisors == "short and long":
        return Rope(keys, {"rope_factors_long.weight": long, "rope_factors_short.weight": short})
    return Rope({}, {"rope_freqs.weight": short})


def _sliding_keys(sliding: Rotary, main: Rotary, keys: Keys, architecture: Architecture) -> Keys:
    if architecture.sliding_rope in (None, "same"):  # these families have one RoPE
        return {}
    has_own_theta = architecture.sliding_rope == "own theta"
    refuse(
        {
            "RoPE scaling in its sliding layers": _by_name(sliding) != {} or sliding.amplitude != 1,
            "another rope_theta in its sliding layers": not has_own_theta and sliding.theta != main.theta,
            "an attention_factor in its full layers alone": has_own_theta and _AMPLITUDE in keys,
        }
    )
    return {"rope.freq_base_swa": float(sliding.theta)} if has_own_theta else {}


def describe(config: DecoderConfig, architecture: Architecture) -> Rope:
    rotary = main_attention(config).rotary
    if not rotary.size:
        return Rope({}, {})
    named = None if architecture.divisors == "required" else _by_name(rotary)
    keys, tensors = _by_divisors(rotary, architecture) if named is None else (named, {})
    keys = {"rope.dimension_count": rotary.size, "rope.freq_base": float(rotary.theta), **keys}
    implied = 1 + 0.1 * math.log(keys["rope.scaling.factor"]) if keys.get("rope.scaling.type") == "yarn" else 1
    if not math.isclose(rotary.amplitude, implied, rel_tol=1e-6):
        keys[_AMPLITUDE] = rotary.amplitude / implied
    if mixes_windows(config) and (sliding := sliding_attention(config)):
        keys |= _sliding_keys(sliding.rotary, rotary, keys, architecture)
    return Rope(keys, tensors)
