"""A model as one GGUF file. What llama.cpp would compute otherwise than we do is either limited or refused."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from nanotrain.common import UserError, console, files
from nanotrain.data.tokenizer.labels import ASK
from nanotrain.formats.gguf import architectures, rounding
from nanotrain.formats.gguf.architectures import ARCHITECTURES, Architecture, Keys, Lacking, main_attention, refuse
from nanotrain.formats.gguf.vocabulary import Vocabulary
from nanotrain.formats.hf import pretrained
from nanotrain.formats.hf.spec import Spec
from nanotrain.model.decoder import DecoderConfig
from nanotrain.model.mixers.attention import AttentionConfig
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


def _rope(config: DecoderConfig, architecture: Architecture) -> Rope:
    """In llama.cpp's terms: a scaling that it knows by name, or else a divisor for each frequency."""
    rotary = main_attention(config).rotary
    if not rotary.size:
        return Rope({}, {})
    named = None if architecture.divisors == "required" else _by_name(rotary)
    keys, tensors = _by_divisors(rotary, architecture) if named is None else (named, {})
    keys = {"rope.dimension_count": rotary.size, "rope.freq_base": float(rotary.theta), **keys}
    implied = 1 + 0.1 * math.log(keys["rope.scaling.factor"]) if keys.get("rope.scaling.type") == "yarn" else 1
    if not math.isclose(rotary.amplitude, implied, rel_tol=1e-6):
        keys[_AMPLITUDE] = rotary.amplitude / implied
    if architectures.mixes_windows(config) and (sliding := architectures.sliding_attention(config)):
        keys |= _sliding_keys(sliding.rotary, rotary, keys, architecture)
    return Rope(keys, tensors)


class Description(NamedTuple):
    architecture: Architecture
    keys: Keys
    tensors: dict[str, Tensor]  # those that follow from the config
    notes: list[str]


def _limits(config: DecoderConfig, architecture: Architecture) -> dict[int, str]:
    """The lengths past which llama.cpp departs from us, and why."""
    limits, scaling = {}, main_attention(config).rotary.scaling
    if isinstance(scaling, LongScaling) and scaling.short != scaling.long:
        limits[scaling.original_length] = "llama.cpp cannot change to LongRoPE's long factors as a sequence grows"
    sliding = architectures.sliding_attention(config)
    if sliding and sliding.scoring.window and not (architecture.sliding_rope and architectures.mixes_windows(config)):
        unless = " in a model without full layers" if architecture.sliding_rope else ""
        limits[sliding.scoring.window] = f"llama.cpp's {architecture.name} has no sliding window{unless}"
    return limits


def _by_layer(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _general_keys(config: DecoderConfig, length: int) -> Keys:
    heads, norm = main_attention(config).heads, config.final_norm
    kv_heads = [layer.mixer.heads.kv if isinstance(layer.mixer, AttentionConfig) else 0 for layer in config.layers]
    return {
        "context_length": length,
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "feed_forward_length": _by_layer([layer.mlp_size for layer in config.layers]),
        "block_count": len(config.layers),
        "attention.head_count": heads.query,
        "attention.head_count_kv": _by_layer(kv_heads),
        "attention.key_length": heads.size,
        "attention.value_length": heads.size,
        "attention.layer_norm_epsilon" if norm.layer_norm else "attention.layer_norm_rms_epsilon": float(norm.eps),
    }


def _described(config: DecoderConfig, architecture: Architecture) -> Description:
    refuse({"no attention layer": not architectures.attentions(config)})
    attention, layer = main_attention(config), config.layers[0]
    refuse(
        {
            "a head_dim of its own": not architecture.any_head_size and attention.heads.widths[0] != config.hidden_size,
            "attention biases": architecture.biases == "none" and attention.out_bias,
            "MLP biases": architecture.biases == "none" and layer.mlp_bias,
        }
    )
    own_keys, rope = architecture.own_keys(config), _rope(config, architecture)
    limits, notes = _limits(config, architecture), []
    length = min([config.max_positions, *limits])
    if length < config.max_positions:
        notes.append(f"the file's context length is {length:,}, because {limits[length]}")
    if layer.activation == "gelu":
        notes.append("llama.cpp takes GELU's tanh form for the exact one, which moves each activation by under 0.0005")
    return Description(architecture, _general_keys(config, length) | rope.keys | own_keys, rope.tensors, notes)


def describe(spec: Spec, name: str) -> Description:
    if not (architecture := ARCHITECTURES.get(spec.model_type)):
        raise UserError(
            f"--gguf writes {', '.join(ARCHITECTURES)}, and {name} is {spec.model_type}. Export a folder, and give "
            "that to llama.cpp's own converter."
        )
    try:
        return _described(spec.config, architecture)
    except Lacking as what:
        raise UserError(
            f"{name} has {what}, which llama.cpp's {architecture.name} cannot run. Export a folder instead."
        ) from None


def is_gguf(path: Path) -> bool:
    return path.is_file() and next(files.samples(path), b"").startswith(b"GGUF")


class GgufWriter:
    """Refuses what llama.cpp could not run as we do, before any weights are read."""

    def __init__(self, start: pretrained.Pretrained) -> None:
        self.start, self.description = start, describe(start.spec, start.name)
        self.vocabulary = Vocabulary(start)
        for note in self.description.notes:
            console.note(note)

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        name = Path(self.start.name).resolve().name.encode(errors="replace").decode() or "model"
        writer.add_name(self.vocabulary.model_name(name))
        if ASK in self.start.tokenizer.special:  # a classifier, whose label llama.cpp would draw at random
            writer.add_float32("general.sampling.temp", 0.0)
        adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
        adders |= {str: writer.add_string, list: writer.add_array}
        for key, value in self.description.keys.items():
            adders[type(value)](f"{self.description.architecture.name}.{key}", value)
        for name, tensor in self.description.tensors.items():
            writer.add_tensor(name, tensor.numpy())
        self.vocabulary.write(writer, self.start.spec.config.vocab_size)

    def write(self, path: Path, tensors: Mapping[str, rounding.Rounded], dtype: str) -> None:
        writer, kind = gguf.GGUFWriter(path, self.description.architecture.name), rounding.TYPES[dtype].name
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "fp32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._describe(writer)
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
