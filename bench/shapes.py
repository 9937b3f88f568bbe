"""What the benchmark trains. Weights and tokens are random, so nothing is downloaded."""

import math
from dataclasses import dataclass
from typing import Any

from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.adapter import AdapterConfig, target_names
from nanotrain.formats.hf.shape import recipe_shape
from nanotrain.formats.hf.spec import Spec, parse_spec
from nanotrain.model.decoder import Decoder
from nanotrain.model.mixers import MixerConfig
from nanotrain.model.mixers.attention import AttentionConfig
from nanotrain.model.mixers.recurrent import DeltaRuleConfig

LR = 1e-4
LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05}

_SMOLLM2_135M = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_PYTHIA_410M = {
    "model_type": "gpt_neox",
    "vocab_size": 50304,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "max_position_embeddings": 2048,
    "rotary_pct": 0.25,
    "tie_word_embeddings": False,
}
_GEMMA3_270M = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 640,
    "intermediate_size": 2048,
    "num_hidden_layers": 18,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32768,
    "sliding_window": 512,
}
_LFM2_350M = {
    "model_type": "lfm2",
    "vocab_size": 65536,
    "hidden_size": 1024,
    "intermediate_size": 6656,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14],
}
_QWEN3_5_800M = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "tie_word_embeddings": True,
}
_LLAMA2_7B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
_LLAMA3_8B = _LLAMA2_7B | {
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 5e5,
}


@dataclass(frozen=True)
class Shape:
    spec: Spec
    windows: int  # in a step
    length: int
    lora_targets: tuple[str, ...] = ()  # none: all weights are trained
    stored_as: str = "fp32"  # the real checkpoint's weights
    state_precision: str = "fp32"

    @property
    def tokens(self) -> int:
        return self.windows * self.length

    def add_lora(self, model: Decoder) -> Decoder:
        if self.lora_targets:
            config = AdapterConfig.new("", None, list(self.lora_targets), **LORA)
            config.apply(model.requires_grad_(False), self.spec.family, seed=0)
        return model

    def on_meta(self) -> Decoder:
        return self.add_lora(model_folder.on_meta(self.spec))

    def flops_per_token(self) -> int:
        """6 for each trained and 4 for each frozen matmul weight, and what the mixers multiply beside."""
        model = self.on_meta()
        weights = [*(w for block in model.blocks for w in block.parameters()), model.lm_head.weight]
        matmuls = sum((6 if w.requires_grad else 4) * w.numel() for w in weights if w.dim() == 2)
        return matmuls + sum(_mixing_flops(layer.mixer, self.length) for layer in model.config.layers)


def _mixing_flops(mixer: MixerConfig, length: int) -> int:
    """Attention has two products, and the delta rule three with its state. Their gradients take twice as many."""
    if isinstance(mixer, AttentionConfig):
        window = min(length, mixer.scoring.window or length)
        return 6 * mixer.heads.widths[0] * window * (2 * length - window) // length
    return 18 * math.prod(mixer.heads.state_shape) if isinstance(mixer, DeltaRuleConfig) else 0


def _spec(config: dict[str, Any]) -> Spec:
    return parse_spec(config, "the benchmark")


def _with_default_lora(config: dict[str, Any]) -> Shape:
    spec = _spec(config)
    return Shape(spec, 2, 512, tuple(target_names(model_folder.on_meta(spec), spec.family, [])), "bf16")


_EVERY_LINEAR = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
SHAPES = {
    "qwen2-19m": Shape(recipe_shape("qwen2-19m"), 4, 1024),
    "llama-465k": Shape(recipe_shape("llama-465k"), 64, 256),
    "smollm2-lora": Shape(_spec(_SMOLLM2_135M), 2, 512, _EVERY_LINEAR, "bf16"),
    "pythia-lora": Shape(_spec(_PYTHIA_410M), 2, 512, ("query_key_value", "dense"), "fp16"),
    "gemma3-270m-lora": _with_default_lora(_GEMMA3_270M),
    "lfm2-350m-lora": _with_default_lora(_LFM2_350M),
    "qwen3.5-0.8b-lora": _with_default_lora(_QWEN3_5_800M),
    "llama2-7b": Shape(_spec(_LLAMA2_7B), 8, 256, (), "fp16", "bf16"),
    "llama2-7b-lora": Shape(_spec(_LLAMA2_7B), 8, 256, _EVERY_LINEAR, "fp16"),
    "llama3-8b": Shape(_spec(_LLAMA3_8B), 8, 256, (), "bf16", "bf16"),
}
