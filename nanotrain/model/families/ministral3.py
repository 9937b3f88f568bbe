"""Ministral 3: a Mistral with YaRN, whose queries grow at far positions."""

from dataclasses import replace

from nanotrain.common.validation import NonNegativeFloat, checked
from nanotrain.model.families import base, llama
from nanotrain.model.families.base import FULL, Length, Options
from nanotrain.model.rotary import QueryGrowth


def _derived(options: Options) -> Options:
    rope = options["rope"][FULL]
    rate = checked(rope.get("llama_4_scaling_beta"), NonNegativeFloat, "RoPE's llama_4_scaling_beta")
    length = checked(rope.get("original_max_position_embeddings"), Length, "RoPE's original_max_position_embeddings")
    return {"query_growth": QueryGrowth(rate, length)}


MINISTRAL3 = replace(
    llama.LLAMA,
    architecture="Ministral3ForCausalLM",
    keys=base.with_defaults(llama.llama_keys(262_144, 8, 128), rms_norm_eps=1e-5),
    derived=_derived,
    default_rope={
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
    layer_keys={"sliding_window": base.sliding_window(None)},
    implied_kinds=llama.all_slide,
)
