"""Tiny random transformers models, with settings that differ from every default."""

import copy
import re

import numpy as np
import pytest
import torch
import transformers

from nanotrain.data.datasets.example import Example, Group
from nanotrain.data.packing import collate
from nanotrain.formats.hf import model_folder
from nanotrain.inference.sampling import Completion
from nanotrain.ops.cpu import library
from nanotrain.train.machine import Machine
from nanotrain.train.objectives.sft import SFT
from nanotrain.train.optimizer import OptimizerConfig
from nanotrain.train.trainer import Trainer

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


def _rope_by_kind(sliding, full):
    return {"rope_parameters": {SLIDING: sliding["rope_parameters"], FULL: full["rope_parameters"]}}


FULL, SLIDING = "full_attention", "sliding_attention"
_YARN = {"factor": 8.0, "original_max_position_embeddings": 32, "beta_fast": 4.0, "beta_slow": 0.5}
_DIVISORS = [1.0, 1.2, 1.5, 2.0, 3.0, 5.0]
_GEMMA = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 19,
    "attention_bias": True,
    "rms_norm_eps": 1e-3,
    "final_logit_softcapping": 3.0,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.11,
    "logits_scaling": 1.7,
    "num_key_value_heads": 2,
    **_rope(250.0),
}
VARIANTS = {
    "llama": ("llama", {"rms_norm_eps": 1e-3}),
    "llama3": ("llama", {"num_key_value_heads": 2, "tie_word_embeddings": True, **_rope(500.0, "llama3", **_LLAMA3)}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 16, **_rope(300.0, "linear", factor=3.0)},
    ),
    "mistral": ("mistral", {"num_key_value_heads": 1, "head_dim": 32, "sliding_window": 25, **_rope(777.0)}),
    "qwen2": ("qwen2", {"num_key_value_heads": 2, "tie_word_embeddings": True, **_rope(1e3)}),
    "qwen3": ("qwen3", {"num_key_value_heads": 2, "head_dim": 128, "attention_bias": True, **_rope(2e3)}),
    "gpt_neox": ("gpt_neox", {"layer_norm_eps": 1e-3, **_rope(400.0, partial_rotary_factor=0.5)}),
    "gpt_neox-serial": (
        "gpt_neox",
        {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_new"},
    ),
    "phi": ("phi", {"hidden_size": 160, "num_attention_heads": 2, **_rope(900.0, partial_rotary_factor=0.4)}),
    "phi-tied": ("phi", {"num_key_value_heads": 2, "tie_word_embeddings": True, "hidden_act": "gelu"}),
    "qwen2-windows": (
        "qwen2",
        {"num_key_value_heads": 2, "use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
        | _rope(900.0, "yarn", factor=8.0, original_max_position_embeddings=32, truncate=False),
    ),
    "ministral3": (
        "ministral3",
        {"num_key_value_heads": 2, "head_dim": 32, "sliding_window": 33, "tie_word_embeddings": True}
        | _rope(700.0, "yarn", **_YARN, mscale=1.5, mscale_all_dim=0.5, llama_4_scaling_beta=0.3),
    ),
    "gemma2": (
        "gemma2",
        _GEMMA | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 1.5, **_rope(600.0)},
    ),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"query_pre_attn_scalar": 20, "layer_types": [SLIDING, FULL], "tie_word_embeddings": False}
        | _rope_by_kind(_rope(90.0), _rope(3e3, "linear", factor=4.0)),
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA
        | {"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL], "num_kv_shared_layers": 2}
        | {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
        | {"use_double_wide_mlp": True, "vocab_size_per_layer_input": 301, "hidden_size_per_layer_input": 12}
        | _rope_by_kind(_rope(90.0), _rope(3e3, "proportional", partial_rotary_factor=0.375, factor=2.0)),
    ),
    "smollm3": (
        "smollm3",
        {"num_key_value_heads": 2, "no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 11}
        | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, **_rope(800.0)},
    ),
    "phi3": (
        "phi3",
        {"num_key_value_heads": 2, "sliding_window": 40, "original_max_position_embeddings": 48}
        | _rope(500.0, "longrope", partial_rotary_factor=0.5, short_factor=_DIVISORS, long_factor=_DIVISORS[::-1]),
    ),
    "granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "granite4": (
        "granitemoehybrid",
        _GRANITE
        | {"num_local_experts": 0, "layer_types": [FULL, FULL], "shared_intermediate_size": 72, "mamba_n_heads": 4}
        | {"position_embedding_type": "rope"},
    ),
    "olmo2": ("olmo2", {"num_key_value_heads": 2, "attention_bias": True, "rms_norm_eps": 1e-3, **_rope(300.0)}),
    "olmo3": (
        "olmo3",
        {"num_key_value_heads": 2, "sliding_window": 17, "layer_types": [SLIDING, FULL], "tie_word_embeddings": True}
        | _rope_by_kind(_rope(200.0), _rope(900.0, "yarn", **_YARN, attention_factor=1.3)),
    ),
    "gpt2": (
        "gpt2",
        {"n_inner": 136, "scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 1e-3}
        | {"activation_function": "gelu", "embd_pdrop": 0.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0},
    ),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 3, "full_attn_idxs": [1], "num_key_value_heads": 2, "conv_bias": True, "conv_L_cache": 4}
        | {"block_multiple_of": 24, "block_ffn_dim_multiplier": 1.3, "norm_eps": 1e-3, "tie_word_embeddings": False}
        | _rope(400.0),
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {"num_hidden_layers": 3, "full_attention_interval": 2, "num_key_value_heads": 2, "head_dim": 32}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3}
        | {"linear_key_head_dim": 24, "linear_value_head_dim": 20, "attention_bias": True, "rms_norm_eps": 1e-3}
        | {"tie_word_embeddings": True, **_rope(600.0, partial_rotary_factor=0.5, mrope_section=[3, 3, 2])},
    ),
}


def with_backends(test):
    """Every variant on the kernels, and one of each kind of layer on the reference ops too."""
    both = ("llama3", "qwen3", "gpt_neox", "phi", "gemma2", "lfm2", "qwen3_5")
    cases = [(name, library.runnable()[0]) for name in VARIANTS] + [(name, "reference") for name in both]
    return pytest.mark.parametrize("variant,either_backend", cases, indirect=["either_backend"])(test)


def config_of(variant, **changes):
    model_type, settings = VARIANTS[variant]
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_SHAPE | settings | changes))


def _attention_for(config):
    """SDPA has no cap."""
    return {"attn_implementation": "eager"} if config.model_type == "gemma2" else {}


@torch.no_grad()
def shaken(model):
    """Biases of 0 and norms of 1 would hide faults, and so would a memory that lasts one token."""
    for name, tensor in (dict(model.named_buffers()) | dict(model.named_parameters())).items():
        if tensor.requires_grad or name.endswith("layer_scalar"):
            tensor.add_(torch.randn_like(tensor) * 0.08)
        if "gemma4" in model.config.model_type and name.endswith("norm.weight") and re.search("k_norm|post_", name):
            tensor.mul_(0.3)  # else its unscaled scores and its 15 branches magnify rounding, transformers' too
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-5, 1, len(tensor)))
    return model.eval()


def random_model(variant, **changes):
    config = config_of(variant, **changes)
    return shaken(transformers.AutoModelForCausalLM.from_config(config, **_attention_for(config)))


def load_ours(path, frozen_for=None, base_precision="auto"):
    spec = model_folder.read_spec(path, str(path))
    storage = model_folder.Storage(frozen_for or torch.float32, bool(frozen_for), base_precision)
    return model_folder.load_model(path, spec, CPU, storage), spec


def save_ours(writer, model, path):
    writer.save(path, dict(model.named_parameters()))


def load_theirs(path, auto_class=transformers.AutoModelForCausalLM):
    options = _attention_for(transformers.AutoConfig.from_pretrained(path))
    model, report = auto_class.from_pretrained(path, dtype=torch.float32, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


class SteppingTrainer(Trainer):
    def launch(self, rows, lr):
        self.forward_backward(self.prepare(list(map(Group.of, rows))))
        self.step(lr)

    def take(self, rows, lr):
        self.launch(rows, lr)
        return self.read()


def trainer_for(model, pass_tokens, config=None, step=None, shares=False, **machine):
    machine = Machine(**{"device": CPU} | machine)
    return SteppingTrainer(model, SFT(), machine, pass_tokens, config or OptimizerConfig(), step, shares)


def summed_loss(model, batch, seed=None):
    return model.lm_head.loss(model(batch, seed), batch.targets.tokens, batch.targets.counts)[0]


def example(tokens, scored=None):
    return Example(tokens.numpy(), np.arange(len(tokens)) >= len(tokens) - (scored or len(tokens) - 1))


def packed(documents):
    """Every next token is scored."""
    return collate([Group(list(map(example, documents)), 1)], shares=False)


def their_logits(model, documents):
    return torch.cat([model(document[None, :-1], use_cache=False).logits[0] for document in documents])


def random_documents(lengths=(70, 2, 19)):
    return [torch.randint(_SHAPE["vocab_size"], (length,)) for length in lengths]


def assert_same_gradient(ours, theirs, name):
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + 1e-5, name


def generate(model, prompt, most, stop, sampler, known_tokens):
    return Completion(prompt, most, stop, sampler).stream(model, known_tokens)
