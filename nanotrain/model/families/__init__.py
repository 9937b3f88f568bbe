"""The families, by the model_type in their config.json, and the multimodal models that wrap them."""

from dataclasses import dataclass, replace

from nanotrain.model.families import gemma, gpt, hybrids, llama
from nanotrain.model.families.base import HEAD, Family

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "ministral3": llama.MINISTRAL3,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3_5_text": hybrids.QWEN3_5,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma.GEMMA4,
    "smollm3": llama.SMOLLM3,
    "lfm2": hybrids.LFM2,
    "granite": llama.GRANITE,
    "granitemoehybrid": llama.GRANITE4,
    "olmo2": llama.OLMO2,
    "olmo3": llama.OLMO3,
    "phi": gpt.PHI,
    "phi3": llama.PHI3,
    "gpt_neox": gpt.GPT_NEOX,
    "gpt2": gpt.GPT2,
}


DECODER = "model.language_model."
_OTHER_MODULES = r"(model\.)?(vision_tower|multi_modal_projector|visual|audio_tower|embed_vision|embed_audio)\.|mtp\."


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model, of which we run the text decoder. Its other tensors are carried along as they are."""

    architecture: str
    text_types: tuple[str, ...]  # the first is the default
    tied: bool  # by default. The text_config's own setting does not count
    unused_keys: tuple[str, ...] = ()  # of the text_config
    loads_bare: bool = False  # whether AutoModelForCausalLM builds the decoder alone, under other names

    def around(self, family: Family) -> Family:
        """Files also name the decoder as transformers 4 did, and adapters as if it stood alone."""

        def inside(name: str) -> str:
            return name.replace("model.", DECODER, 1)

        earlier = {"language_model.model.": DECODER, f"language_model.{HEAD}.": f"{HEAD}."}
        return replace(
            family,
            modules={ours: inside(name) for ours, name in family.modules.items()},
            block=inside(family.block),
            stored_prefixes={DECODER: DECODER, "model.": DECODER, **earlier},
            other_tensors=_OTHER_MODULES,
            adapter_alias=(DECODER, "model.") if self.loads_bare else None,
        )


WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", ("gemma3_text",), True, ("final_logit_softcapping",)),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", ("gemma4_text",), True),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", ("mistral", "ministral3"), True),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", ("qwen3_5_text",), False, loads_bare=True),
}
