"""The families, by the model_type in their config.json."""

from nanotrain.model.families import gpt_neox, llama, phi

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "phi": phi.PHI,
}
