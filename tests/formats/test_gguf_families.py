"""Each family's GGUF file against our own decoder, and what is refused or limited instead."""

import json
import math

import gguf
import pytest
import tokenizer_kinds
import torch
import transformers
from commands import run
from shared_data import shared
from test_gguf import llama_cpp
from tiny import FULL, SLIDING, config_of, random_model, shaken

from nanotrain.common import UserError
from nanotrain.formats.gguf.file import describe
from nanotrain.formats.gguf.tensors import named_tensors
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.formats.hf.spec import parse_spec
from nanotrain.model import Decoder
from nanotrain.ops import Batch

TOKENIZER = tokenizer_kinds.byte_level()
WHOLE = [id_ for id_ in range(3, TOKENIZER.size) if TOKENIZER.decode([id_]).isascii()]
VOCABULARY = 384
UNBIASED = {"attention_bias": False}


def rope(kind="default", theta=500.0, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


def by_kind(sliding, full):
    return {"rope_parameters": {SLIDING: sliding["rope_parameters"], FULL: full["rope_parameters"]}}


def yarn(**more):
    return rope("yarn", factor=4.0, original_max_position_embeddings=64, **more)


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


LONG = {"short_factor": [1.0, 1.2, 1.5, 2.0, 3.0, 5.0] * 2, "long_factor": [7.0] * 12}
GEMMA4 = UNBIASED | {"vocab_size_per_layer_input": 400}
SMOLLM3 = UNBIASED | {"mlp_bias": False, "num_hidden_layers": 5, "no_rope_layers": [1, 1, 1, 0, 1]}
QWEN3_5 = UNBIASED | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
CASES = {
    "llama-yarn": ("llama", yarn(beta_fast=4.0, truncate=False)),
    "llama-longrope": ("llama", rope("longrope", factor=4.0, original_max_position_embeddings=64, **LONG)),
    "mistral": ("mistral", {}),
    "ministral3": ("ministral3", {"sliding_window": None}),
    "ministral3-named": (
        "ministral3",
        {"sliding_window": None} | yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3),
    ),
    "qwen2-yarn": ("qwen2", yarn()),
    "qwen3-yarn": ("qwen3", UNBIASED | yarn(attention_factor=1.4)),
    "qwen3_5": ("qwen3_5", QWEN3_5),
    "qwen3_5-yarn": ("qwen3_5", QWEN3_5 | yarn(partial_rotary_factor=0.5) | {"tie_word_embeddings": False}),
    "gemma2": ("gemma2", UNBIASED | layers(SLIDING, SLIDING, FULL) | rope("linear", factor=3.0)),
    "gemma2-27b": ("gemma2", UNBIASED | {"num_hidden_layers": 46, "hidden_size": 32, "intermediate_size": 8}),
    "gemma3": ("gemma3", UNBIASED),
    "gemma3-27b": ("gemma3", UNBIASED | layers(*[SLIDING, FULL] * 31) | {"hidden_size": 32, "intermediate_size": 8}),
    "gemma3-sliding": ("gemma3", UNBIASED | layers(SLIDING, SLIDING) | {"final_logit_softcapping": None}),
    "gemma3-yarn": ("gemma3", UNBIASED | by_kind(rope(theta=90.0), yarn())),
    "gemma4": ("gemma4", GEMMA4),
    "gemma4-plain": (
        "gemma4",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_k_eq_v": False}
        | {"final_logit_softcapping": None, "tie_word_embeddings": False},
    ),
    "smollm3": ("smollm3", SMOLLM3 | {"use_sliding_window": False, "head_dim": 16} | yarn()),
    "lfm2": ("lfm2", {"conv_bias": False}),
    "granite": ("granite", {"head_dim": 16}),
    "granite4": ("granite4", {}),
    "olmo2": ("olmo2", UNBIASED),
    "olmo3": ("olmo3", by_kind(rope(), yarn(attention_factor=1.3))),
    "phi": ("phi", {}),
    "phi-tied": ("phi-tied", {}),
    "phi3": ("phi3", {"sliding_window": None}),
    "gpt_neox": ("gpt_neox", {}),
    "gpt_neox-serial": ("gpt_neox-serial", {}),
    "gpt2": ("gpt2", {"activation_function": "gelu_new"}),
}


def exported(model, folder, dtype="fp32"):
    model.save_pretrained(folder / "model")
    TOKENIZER.save(folder / "model")
    run("export", "--model", folder / "model", "--gguf", "--dtype", dtype, "--out", folder / "a.gguf")
    return folder / "a.gguf", Pretrained(str(folder / "model")).load(torch.device("cpu"), Storage())


def largest_difference(path, ours, length, *flags, count=6):
    """Of log-probabilities, after a prompt and then token by token. The greedy tokens must be ours."""
    prompt = torch.randint(3, TOKENIZER.size, (length - count - 1,)).tolist()
    banned = [[id_, False] for id_ in range(VOCABULARY) if id_ not in WHOLE]  # the server holds back half a character
    with llama_cpp(path, "--no-warmup", "--fit", "off", *flags) as ask:
        steps = ask("completion", prompt=prompt, n_predict=count, temperature=0, n_probs=40, logit_bias=banned)
    steps = steps["completion_probabilities"]
    tokens = [step["id"] for step in steps]
    expected = ours.logits(Batch.unscored(prompt + tokens[:-1]))[-count:].detach().log_softmax(1)
    assert tokens == [WHOLE[index] for index in expected[:, WHOLE].argmax(1)]
    pairs = zip(steps, expected, strict=True)
    return max(abs(top["logprob"] - row[top["id"]].item()) for step, row in pairs for top in step["top_logprobs"])


def tolerance(model):
    """llama.cpp looks GELU up in a table of fp16."""
    return 1e-4 if model.config.layers[0].activation == "swiglu" else 3e-3


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_our_probabilities(tmp_path, case):
    variant, changes = CASES[case]
    path, ours = exported(random_model(variant, vocab_size=VOCABULARY, **changes), tmp_path)
    reader = gguf.GGUFReader(path)
    length = reader.fields[f"{reader.fields['general.architecture'].contents()}.context_length"].contents()
    assert length == {"mistral": 25, "llama-longrope": 64, "phi3": 48, "gemma3-sliding": 19}.get(case, 256)
    assert largest_difference(path, ours, min(length, 150)) < tolerance(ours)


def test_a_larger_context_takes_longropes_long_factors(tmp_path):
    path, ours = exported(random_model("phi3", vocab_size=VOCABULARY, sliding_window=None), tmp_path)
    flags = ["-c", "512", "--override-kv", "phi3.context_length=int:512"]
    assert largest_difference(path, ours, 150, *flags) < tolerance(ours)


def test_the_text_decoder_of_a_wrapper(tmp_path):
    text = config_of("gemma3", vocab_size=VOCABULARY, **UNBIASED).to_dict()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=sizes | {"image_size": 16}, eos_token_id=0)
    path, ours = exported(shaken(transformers.Gemma3ForConditionalGeneration(config)), tmp_path)
    assert largest_difference(path, ours, 60) < tolerance(ours)


@pytest.mark.parametrize("case", ["lfm2", "qwen3_5", "gemma4", "gpt2"])
def test_the_other_kinds_of_tensor_run_quantised(tmp_path, case):
    variant, changes = CASES[case]
    path, ours = exported(random_model(variant, vocab_size=VOCABULARY, **changes), tmp_path, "q8_0")
    with llama_cpp(path, "--no-warmup", "--fit", "off") as ask:
        banned = [[id_, False] for id_ in range(VOCABULARY) if id_ not in WHOLE]
        answer = ask("completion", prompt=WHOLE[:30], n_predict=1, temperature=0, return_tokens=True, logit_bias=banned)
    assert WHOLE.index(answer["tokens"][0]) in ours.logits(Batch.unscored(WHOLE[:30]))[-1, WHOLE].topk(3).indices


def described(variant, changes):
    return describe(parse_spec(json.loads(config_of(variant, **changes).to_json_string()), "it"), "it")


@pytest.mark.parametrize(
    "variant,changes,message",
    [
        ("qwen2", {"head_dim": 16}, "head_dim"),
        ("qwen2-windows", {}, "YaRN"),
        ("qwen2", rope("longrope", factor=4.0, original_max_position_embeddings=64, **LONG), "LongRoPE"),
        ("gemma2", {}, "bias"),
        ("gemma2", UNBIASED | {"attn_logit_softcapping": None}, "soft cap"),
        ("gemma2", UNBIASED | {"tie_word_embeddings": False}, "untied"),
        ("gemma2", UNBIASED | layers(SLIDING), "sliding"),
        ("gemma3", UNBIASED | layers(FULL, SLIDING), "window"),
        ("gemma3", UNBIASED | by_kind(rope("linear", factor=2.0), rope()), "RoPE scaling"),
        ("gemma3", UNBIASED | by_kind(rope(), yarn(attention_factor=1.3)), "attention_factor"),
        ("gemma4", GEMMA4 | layers(SLIDING, FULL, SLIDING, SLIDING, FULL), "shared"),
        ("olmo3", by_kind(rope(theta=90.0), rope()), "rope_theta"),
        ("smollm3", UNBIASED, "MLP"),
        ("smollm3", UNBIASED | {"mlp_bias": False}, "no_rope_layers"),
        ("lfm2", {}, "convolution"),
        ("lfm2", {"full_attn_idxs": []}, "attention"),
        ("qwen3_5", UNBIASED, "linear_key_head_dim"),
        ("qwen3_5", QWEN3_5 | layers(FULL, "linear_attention"), "interval"),
    ],
)
def test_what_llama_cpp_cannot_express_is_refused_by_name(variant, changes, message):
    with pytest.raises(UserError, match=message):
        described(variant, changes)


@pytest.mark.parametrize(
    "variant,changes,window",
    [("qwen2-windows", rope(), 21), ("ministral3", {}, 33), ("smollm3", SMOLLM3, 11), ("phi3", {}, 40)],
)
def test_a_window_that_llama_cpp_ignores_limits_the_context(variant, changes, window):
    description = described(variant, changes)
    assert description.keys["context_length"] == window and "no sliding window" in description.notes[0]


def test_the_real_configs_are_accepted_with_tensors_that_llama_cpp_knows():
    by_name = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    for path in sorted(shared("configs").glob("*/config.json")):
        name, raw = path.parent.name, json.loads(path.read_text())
        if "num_experts" in raw:
            continue
        raw.pop("quantization_config", None)  # Devstral's weights are published in FP8
        spec = parse_spec(raw, name)
        architecture, keys, *_ = describe(spec, name)
        limited = name in ("Mistral-7B-v0.1", "Phi-3-mini-128k-instruct")
        assert keys["context_length"] == (4096 if limited else spec.max_length), name
        with torch.device("meta"):
            model = Decoder(spec.config)
        kinds = gguf.MODEL_TENSORS[by_name[architecture.name]]
        known = {gguf.TENSOR_NAMES[kind].format(bid=index) for kind in kinds for index in range(len(model.blocks))}
        tensors = named_tensors(model, architecture)
        assert {each.removesuffix(".weight").removesuffix(".bias") for each in tensors} <= known, name
        assert sum(math.prod(tensor.shape) for tensor in tensors.values()) >= sum(model.count_parameters()), name
