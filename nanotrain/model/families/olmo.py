"""OLMo 2 and 3, which normalise what a branch gives instead of what it takes."""

from dataclasses import replace

from nanotrain.model.families import base, llama

_KEYS = base.with_defaults(llama.llama_keys(2048, None), rms_norm_eps=1e-5) | llama.ATTENTION_BIAS
_MODULES = {
    **{ours: theirs for ours, theirs in llama.LLAMA.block_modules.items() if ours not in ("mixer_norm", "mlp_norm")},
    "mixer_out_norm": "post_attention_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}

OLMO2 = replace(
    llama.LLAMA,
    architecture="Olmo2ForCausalLM",
    keys=_KEYS,
    fixed={"norms_inputs": False, "norms_outputs": True, "norms_queries_and_keys": True, "norm_spans_heads": True},
    block_modules=_MODULES,
)
OLMO3 = replace(
    OLMO2,
    architecture="Olmo3ForCausalLM",
    keys=base.with_defaults(_KEYS, rope_theta=5e5),
    fixed=OLMO2.fixed | {"sliding_rope_theta": 5e5},  # in transformers 5, rope_theta does not reach those layers
    rope_by_kind=True,
    layer_keys=base.window_keys(4096),
    implied_kinds=lambda options: base.every_nth_is_full(4, options["layers"]),
)
