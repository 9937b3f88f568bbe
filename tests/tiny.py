"""Tiny random transformers models, with settings that differ from every default."""

import numpy as np
import torch
import transformers

from nanotrain.data.example import Example, Group
from nanotrain.data.packing import collate
from nanotrain.formats import model_folder
from nanotrain.train.engine import Engine, Machine
from nanotrain.train.objectives.sft import SFT
from nanotrain.train.optimizer import OptimizerConfig
from nanotrain.train.step import Trainer

CPU = torch.device("cpu")
_SHAPE = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def _rope(theta, kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


VARIANTS = {
    "llama": ("llama", {"rms_norm_eps": 1e-3}),
    "llama3": ("llama", {"num_key_value_heads": 2, "tie_word_embeddings": True, **_rope(500.0, "llama3", **_LLAMA3)}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 16, **_rope(300.0, "linear", factor=3.0)},
    ),
    "mistral": ("mistral", {"num_key_value_heads": 1, "head_dim": 32, "sliding_window": 128, **_rope(777.0)}),
    "qwen2": ("qwen2", {"num_key_value_heads": 2, "tie_word_embeddings": True, **_rope(1e3)}),
    "qwen3": ("qwen3", {"num_key_value_heads": 2, "head_dim": 128, "attention_bias": True, **_rope(2e3)}),
    "gpt_neox": ("gpt_neox", {"layer_norm_eps": 1e-3, **_rope(400.0, partial_rotary_factor=0.5)}),
    "gpt_neox-serial": (
        "gpt_neox",
        {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_new"},
    ),
    "phi": ("phi", {"hidden_size": 160, "num_attention_heads": 2, **_rope(900.0, partial_rotary_factor=0.4)}),
    "phi-tied": ("phi", {"num_key_value_heads": 2, "tie_word_embeddings": True, "hidden_act": "gelu"}),
}


def random_model(variant, **changes):
    model_type, settings = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(model_type, **{**_SHAPE, **settings, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # biases of 0 and norms of 1 would hide faults
            parameter.add_(torch.randn_like(parameter) * 0.08)
    return model


def load_ours(path, frozen_for=None, base_precision="auto"):
    spec = model_folder.read_spec(path, str(path))
    storage = model_folder.Storage(frozen_for or torch.float32, bool(frozen_for), base_precision)
    return model_folder.load_model(path, spec, CPU, storage), spec


def save_ours(writer, model, path):
    writer.save(path, dict(model.named_parameters()))


def load_theirs(path):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def trainer_for(model, pass_tokens, config=None, step=None, shares=False, **machine):
    engine = Engine(model, SFT(), Machine(**{"device": CPU} | machine), pass_tokens, step, shares)
    return Trainer(engine, config or OptimizerConfig())


def summed_loss(model, batch, seed=None):
    return model.lm_head.loss(model(batch, seed), batch.targets.tokens, batch.targets.counts)


def example(tokens, scored=None):
    return Example(tokens.numpy(), np.arange(len(tokens)) >= len(tokens) - (scored or len(tokens) - 1))


def packed(documents):
    """Every next token is scored."""
    return collate([Group(list(map(example, documents)), 1)], shares=False)


def their_logits(model, documents):
    return torch.cat([model(document[None, :-1]).logits[0] for document in documents])


def random_documents(lengths=(70, 2, 19)):
    return [torch.randint(_SHAPE["vocab_size"], (length,)) for length in lengths]


def assert_same_gradient(ours, theirs, name):
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + 1e-5, name
