"""A model's config as GGUF keys, with what llama.cpp would compute otherwise either limited or refused."""

from typing import NamedTuple

from torch import Tensor

from nanotrain.common import UserError
from nanotrain.formats.gguf import gguf_rope
from nanotrain.formats.gguf.gguf_architectures import (
    ARCHITECTURES,
    Architecture,
    Keys,
    Lacking,
    attentions,
    main_attention,
    mixes_windows,
    refuse,
    sliding_attention,
)
from nanotrain.formats.hf.spec import Spec
from nanotrain.model.decoder import DecoderConfig
from nanotrain.model.mixers.attention import AttentionConfig
from nanotrain.model.rotary import LongScaling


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
    sliding = sliding_attention(config)
    if sliding and sliding.scoring.window and not (architecture.sliding_rope and mixes_windows(config)):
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
    refuse({"no attention layer": not attentions(config)})
    attention, layer = main_attention(config), config.layers[0]
    refuse(
        {
            "a head_dim of its own": not architecture.any_head_size and attention.heads.widths[0] != config.hidden_size,
            "attention biases": architecture.biases == "none" and attention.out_bias,
            "MLP biases": architecture.biases == "none" and layer.mlp_bias,
        }
    )
    own_keys, rope = architecture.own_keys(config), gguf_rope.describe(config, architecture)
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
