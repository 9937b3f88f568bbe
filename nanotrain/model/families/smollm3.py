"""SmolLM3: a Llama in which some layers have no positions."""

from dataclasses import replace

from nanotrain.model.decoder import LayerConfig
from nanotrain.model.families import base, llama
from nanotrain.model.families.base import FULL, SLIDING, Key, Options, SmallSize
from nanotrain.model.rotary import NO_ROTARY


def _derived(options: Options) -> Options:
    layers, interval = options["layers"], options["no_rope_interval"]
    rotates = options["rotates"] or [(index + 1) % interval != 0 for index in range(layers)]
    if len(rotates) < layers:
        raise base.Unsupported(f"has {len(rotates)} entries in no_rope_layers for {layers} layers. Give one for each.")
    return {"rotates": rotates[:layers]}


def _kinds(options: Options) -> list[str]:
    has_window = options["uses_window"] and options["window"] is not None
    return [SLIDING if has_window and not rotates else FULL for rotates in options["rotates"]]


def _layer(options: Options, index: int) -> LayerConfig:
    if not options["rotates"][index]:
        options = options | {"rotaries": {FULL: NO_ROTARY, SLIDING: NO_ROTARY}}
    return base.attention_layer(options, index)


SMOLLM3 = replace(
    llama.LLAMA,
    architecture="SmolLM3ForCausalLM",
    keys={
        **base.with_defaults(llama.llama_keys(32_768, 4), rope_theta=2e6, tie_word_embeddings=True),
        **llama.BIASES,
        "no_rope_layers": Key("rotates", tuple[int, ...] | None, None),  # despite its name, 1 means RoPE
        "no_rope_layer_interval": Key("no_rope_interval", SmallSize, 4),
    },
    derived=_derived,
    harmless=("max_window_layers",),
    layer_keys=base.window_keys(None) | llama.WINDOW_SWITCH,
    implied_kinds=_kinds,
    layer=_layer,
)
