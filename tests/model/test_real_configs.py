"""The configs of published models, on the meta device."""

import json
import re
import shutil

import pytest
import torch
import transformers
from commands import run, write_examples
from shared_data import shared

from nanotrain.common import UserError
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.spec import parse_spec
from nanotrain.formats.hf.tensor_files import model_layout, stored_tensors

NAMES = [
    *("Llama-2-7b-hf", "Llama-3-8B", "Llama-3.2-1B-Instruct", "Mistral-7B-v0.1", "phi-2", "Phi-3-mini-128k-instruct"),
    *("Qwen2.5-0.5B", "Qwen2.5-7B-Instruct", "Qwen3-0.6B", "Qwen3-14B", "Qwen3.5-0.8B", "SmolLM3-3B-Base"),
    *("gemma-2-2b", "gemma-3-1b-it", "gemma-3-27b-it", "gemma-4-E2B-it", "granite-3.3-8b-instruct", "LFM2.5-350M"),
    *("OLMo-2-1124-7B-Instruct", "Olmo-3-1025-7B"),
]
QUANTISED = "Devstral-Small-2-24B-Instruct"


def raw_config(name):
    return json.loads((shared(f"configs/{name}") / "config.json").read_text())


@pytest.mark.parametrize("name", [*NAMES, QUANTISED])
@pytest.mark.one_in(3)
def test_names_shapes_and_count_are_transformers(tmp_path, name):
    raw = raw_config(name)
    raw.pop("quantization_config", None)
    spec = parse_spec(raw, name)
    ours = model_folder.on_meta(spec)
    shapes = {key: place.shape(stored_tensors(ours)) for key, place in model_layout(ours, spec.family).items()}
    assert set(spec.unknown_keys) == set()
    for config in (raw, spec.whole_json):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with torch.device("meta"):
            theirs = getattr(transformers, raw["architectures"][0])(transformers.AutoConfig.from_pretrained(tmp_path))
        text = {key: x for key, x in theirs.named_parameters() if not spec.family.has_no_use_for(key)}
        assert sum(x.numel() for x in ours.parameters()) == sum(x.numel() for x in text.values())
        text |= {key: x for key, x in theirs.state_dict().items() if key.endswith("layer_scalar")}
        assert shapes == {key: x.shape for key, x in text.items()}
    assert parse_spec(spec.whole_json, name).config == spec.config


@pytest.mark.parametrize("name", NAMES)
def test_a_dry_run_estimates_it(tmp_path, base_model, capsys, monkeypatch, name):
    monkeypatch.setattr("nanotrain.train.machine.free_memory", lambda device: 10**12)
    shutil.copytree(base_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors", "config.json"))
    (tmp_path / "model/config.json").write_text(json.dumps(raw_config(name)))
    data = write_examples(tmp_path / "examples.jsonl")
    run("finetune", "--model", tmp_path / "model", "--data", data, "--lora", "--dry-run", "--out", tmp_path / "out")
    weights = 2 * sum(x.numel() for x in model_folder.on_meta(parse_spec(raw_config(name), name)).parameters())
    estimate = float(re.search(r"about ([\d.]+) GB", capsys.readouterr().err)[1]) * 1e9
    assert weights < estimate


@pytest.mark.parametrize("name,message", [("Qwen3-30B-A3B", "num_experts"), (QUANTISED, "quantization_config")])
def test_the_others_are_refused_by_name(name, message):
    with pytest.raises(UserError, match=message):
        parse_spec(raw_config(name), name)
