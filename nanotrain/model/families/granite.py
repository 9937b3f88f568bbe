"""Granite: a Llama with four multipliers. Of Granite 4, the models that have neither experts nor Mamba layers."""

from dataclasses import replace

from nanotrain.common.validation import NonNegativeInt, PositiveFloat
from nanotrain.model.families import llama
from nanotrain.model.families.base import FULL, LAYER_TYPES, Key, Options, Size, Unsupported

_MULTIPLIERS = {
    "embedding_multiplier": Key("embedding_scale", PositiveFloat, 1.0),
    "residual_multiplier": Key("branch_scale", PositiveFloat, 1.0),
    "attention_multiplier": Key("score_scale", PositiveFloat, 1.0),
    "logits_scaling": Key("logit_divisor", PositiveFloat, 1.0),
}

GRANITE = replace(llama.LLAMA, architecture="GraniteForCausalLM", keys=llama.LLAMA.keys | _MULTIPLIERS)


def _dense_only(options: Options) -> Options:
    if options["experts"]:
        raise Unsupported("uses a mixture of experts (num_local_experts), which is not implemented.")
    if options["position_type"] != "rope":
        raise Unsupported("has a position_embedding_type other than rope, which is not implemented.")
    return {}


_MAMBA_KEYS = ("n_heads", "n_groups", "d_state", "d_head", "d_conv", "expand", "chunk_size", "conv_bias", "proj_bias")
GRANITE4 = replace(
    GRANITE,
    architecture="GraniteMoeHybridForCausalLM",
    keys={
        **{name: key for name, key in GRANITE.keys.items() if name not in ("intermediate_size", "mlp_bias")},
        "shared_intermediate_size": Key("mlp_size", Size, 1024),
        "num_local_experts": Key("experts", NonNegativeInt, 8),
        "position_embedding_type": Key("position_type", str | None, None),
    },
    derived=_dense_only,
    harmless=(
        *(f"mamba_{name}" for name in _MAMBA_KEYS),
        *("time_step_limit", "intermediate_size", "num_experts_per_tok", "output_router_logits"),
        *("router_aux_loss_coef", "init_method", "normalization_function"),
    ),
    layer_keys={"layer_types": replace(LAYER_TYPES, alias="layers_block_type")},
    kinds={FULL: FULL, "attention": FULL},
    implied_kinds=lambda options: ["mamba"] * options["layers"],
    block_modules=GRANITE.block_modules | {"mlp.up": "shared_mlp.input_linear", "mlp.down": "shared_mlp.output_linear"},
)
