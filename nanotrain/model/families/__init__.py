"""The families, by the model_type in their config.json."""

from nanotrain.model.families import (
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    granite,
    lfm2,
    llama,
    ministral3,
    olmo,
    phi,
    qwen3_5,
    smollm3,
)

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "ministral3": ministral3.MINISTRAL3,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "smollm3": smollm3.SMOLLM3,
    "lfm2": lfm2.LFM2,
    "granite": granite.GRANITE,
    "granitemoehybrid": granite.GRANITE4,
    "olmo2": olmo.OLMO2,
    "olmo3": olmo.OLMO3,
    "phi": phi.PHI,
    "phi3": phi.PHI3,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "gpt2": gpt2.GPT2,
}
