"""What each of llama.cpp's architectures can compute, and the keys that only it reads."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from nanotrain.model.decoder import DecoderConfig
from nanotrain.model.mixers.attention import AttentionConfig
from nanotrain.model.mixers.recurrent import DeltaRuleConfig, GatedConvolutionConfig

Keys = dict[str, Any]  # without the architecture's prefix. A value's Python type decides its type in the file


class Lacking(Exception):
    """Names what a model has, and llama.cpp's architecture has not."""


def refuse(used: dict[str, Any]) -> None:
    for what, is_used in used.items():
        if is_used:
            raise Lacking(what)


def attentions(config: DecoderConfig) -> list[AttentionConfig]:
    return [layer.mixer for layer in config.layers if isinstance(layer.mixer, AttentionConfig)]


def main_attention(config: DecoderConfig) -> AttentionConfig:
    """The one that the general keys describe: the first without a window, if there is one."""
    return min(attentions(config), key=lambda each: (not each.rotary.size, bool(each.scoring.window)))


def sliding_attention(config: DecoderConfig) -> AttentionConfig | None:
    return next((each for each in attentions(config) if each.scoring.window), None)


def mixes_windows(config: DecoderConfig) -> bool:
    """llama.cpp can slide only in a model that has full layers too."""
    return len({bool(each.scoring.window) for each in attentions(config)}) == 2


def _period(are_others: list[bool], what: str) -> int:
    """llama.cpp knows most patterns of layers only as: every nth is full attention."""
    period = [*are_others, False].index(False) + 1
    refuse({f"{what} at uneven intervals": are_others != [(i + 1) % period > 0 for i in range(len(are_others))]})
    return period


def _window_keys(config: DecoderConfig) -> Keys:
    if not (sliding := sliding_attention(config)) or not mixes_windows(config):
        return {}
    period = _period([bool(each.scoring.window) for each in attentions(config)], "sliding windows")
    return {"attention.sliding_window": sliding.scoring.window, "attention.sliding_window_pattern": period}


def _gemma2(config: DecoderConfig) -> Keys:
    cap = main_attention(config).scoring.cap
    refuse(
        {
            "scores or logits without a soft cap": not (cap and config.logit_cap),
            "an untied head": not config.tied,
            "only full or only sliding layers": not mixes_windows(config),
        }
    )
    return _window_keys(config) | {"attn_logit_softcapping": cap, "final_logit_softcapping": config.logit_cap}


def _gemma3(config: DecoderConfig) -> Keys:
    return _window_keys(config) | {"final_logit_softcapping": config.logit_cap or 0.0}


def _gemma4(config: DecoderConfig) -> Keys:
    if not (sliding := sliding_attention(config)):
        raise Lacking("only full layers")
    slides = [bool(each.scoring.window) for each in attentions(config)]
    own = sum(layer.kv_source is None for layer in config.layers)
    sources = [own - 2 if has_window else own - 1 for has_window in slides[own:]]
    if sources != [layer.kv_source for layer in config.layers[own:]]:
        raise Lacking("shared keys that do not come from a sliding and then a full layer just before the sharing ones")
    return {
        "attention.sliding_window": sliding.scoring.window,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": len(sources),
        "attention.key_length_swa": sliding.heads.size,
        "attention.value_length_swa": sliding.heads.size,
        "rope.dimension_count_swa": sliding.rotary.size,
        "embedding_length_per_layer_input": config.layer_embeddings.size if config.layer_embeddings else 0,
        "final_logit_softcapping": config.logit_cap or 0.0,
    }


def _granite(config: DecoderConfig) -> Keys:
    return {
        "attention.scale": main_attention(config).scoring.scale,
        "embedding_scale": config.embedding_scale,
        "residual_scale": config.layers[0].branch_scale,
        "logit_scale": 1 / config.final_norm.scale,
    }


def _smollm3(config: DecoderConfig) -> Keys:
    rotates = [bool(each.rotary.size) for each in attentions(config)]
    refuse({"no_rope_layers other than every fourth": rotates != [(i + 1) % 4 > 0 for i in range(len(rotates))]})
    return {}


def _mistral3(config: DecoderConfig) -> Keys:
    growth = main_attention(config).query_growth
    assert growth
    return {"attention.temperature_scale": float(growth.rate), "rope.scaling.original_context_length": growth.length}


def _lfm2(config: DecoderConfig) -> Keys:
    mixers = [layer.mixer for layer in config.layers if isinstance(layer.mixer, GatedConvolutionConfig)]
    refuse({"only attention layers": not mixers, "convolution biases": any(each.bias for each in mixers)})
    return {"shortconv.l_cache": mixers[0].taps}


def _qwen35(config: DecoderConfig) -> Keys:
    mixers = [layer.mixer for layer in config.layers if isinstance(layer.mixer, DeltaRuleConfig)]
    refuse({"only attention layers": not mixers})
    heads, attention = mixers[0].heads, main_attention(config)
    refuse({"a linear_key_head_dim other than its linear_value_head_dim": heads.key_size != heads.value_size})
    are_linear, pairs = [layer.mixer in mixers for layer in config.layers], attention.rotary.size // 2
    return {
        "attention.head_count_kv": attention.heads.kv,
        "full_attention_interval": _period(are_linear, "attention layers"),
        # Pairs take an image's three axes in turn, which coincide for text. One that no section reaches stands still.
        "rope.dimension_sections": [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
        "ssm.conv_kernel": mixers[0].taps,
        "ssm.state_size": heads.key_size,
        "ssm.group_count": heads.key,
        "ssm.time_step_rank": heads.value,
        "ssm.inner_size": heads.widths[2],
    }


def _gptneox(config: DecoderConfig) -> Keys:
    return {"use_parallel_residual": config.layers[0].parallel_residual}


@dataclass(frozen=True)
class Architecture:
    name: str
    own_keys: Callable[[DecoderConfig], Keys] = lambda config: {}  # may raise Lacking

    any_head_size: bool = False  # else the heads together are as wide as the stream
    biases: Literal["none", "optional", "required"] = "none"  # beyond those of queries, keys and values
    # What layers with a window have for RoPE. None: it ignores windows.
    sliding_rope: Literal["same", "unscaled", "own theta"] | None = None
    divisors: Literal["optional", "required", "short and long"] | None = None  # tensors, for RoPE's frequencies
    takes_score_scale: bool = False  # else it divides by the root of the head size
    layers_of_27b: int | None = None  # ... or, at this depth, by that of the stream's width for each head

    turns_neighbours: bool = False  # its RoPE pairs neighbouring channels, where ours pairs the halves of a head
    needs_head: bool = False  # as a tensor, even if it is tied
    names: dict[str, str] = field(default_factory=dict)  # where they differ from those in tensors.py

    def score_scale(self, config: DecoderConfig, attention: AttentionConfig) -> float:
        heads = attention.heads
        if self.takes_score_scale:
            return attention.scoring.scale_for(heads)
        return (config.hidden_size // heads.query if len(config.layers) == self.layers_of_27b else heads.size) ** -0.5


_LLAMA = Architecture("llama", any_head_size=True, biases="optional", divisors="optional", turns_neighbours=True)
_GRANITE = replace(_LLAMA, name="granite", own_keys=_granite, takes_score_scale=True)
_OLMO = Architecture("olmo2", _window_keys, sliding_rope="unscaled", needs_head=True)
_FUSED_QKV = {"mixer.qkv": "attn_qkv"}

ARCHITECTURES = {  # by model_type
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": replace(_LLAMA, name="mistral3", own_keys=_mistral3),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", any_head_size=True),
    "qwen3_5_text": Architecture("qwen35", _qwen35, any_head_size=True, names={"mlp_norm": "post_attention_norm"}),
    "gemma2": Architecture("gemma2", _gemma2, any_head_size=True, sliding_rope="same", layers_of_27b=46),
    "gemma3_text": Architecture("gemma3", _gemma3, any_head_size=True, sliding_rope="own theta", layers_of_27b=62),
    "gemma4_text": Architecture(
        "gemma4", _gemma4, any_head_size=True, sliding_rope="own theta", divisors="required", takes_score_scale=True
    ),
    "smollm3": Architecture("smollm3", _smollm3, any_head_size=True, turns_neighbours=True),
    "lfm2": Architecture(
        "lfm2",
        _lfm2,
        names={"norm": "token_embd_norm", "mixer.convolution": "shortconv.conv", "mixer.down": "shortconv.out_proj"},
    ),
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE,  # we build only those without experts and Mamba layers
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "phi": Architecture("phi2", biases="required", needs_head=True),
    "phi3": Architecture("phi3", divisors="short and long", names=_FUSED_QKV | {"mlp.up": "ffn_up"}),
    "gpt_neox": Architecture("gptneox", _gptneox, biases="required", needs_head=True, names=_FUSED_QKV),
    "gpt2": Architecture("gpt2", biases="required", names=_FUSED_QKV),
}
