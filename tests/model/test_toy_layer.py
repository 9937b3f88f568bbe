"""A new kind of layer is a mixer and a family's table. This one mixes each token with the one before it."""

import dataclasses
from dataclasses import dataclass

import pytest
import torch
from commands import assert_same_run, metrics, run, summary, weights, write_examples, write_shape
from tiny import load_ours, packed

from nanotrain.config.settings import Pretrain
from nanotrain.formats import model_folder
from nanotrain.formats.shape import config_shape
from nanotrain.inference.sampling import Sampler, generate
from nanotrain.model.families import FAMILIES, base, llama
from nanotrain.model.layers import Linear
from nanotrain.model.mixers import Mixer
from nanotrain.run import setup
from nanotrain.train.engine import Machine


@dataclass(frozen=True)
class ShiftConfig:
    width: int

    def build(self, hidden_size, name):
        return Shift(self.width, hidden_size, name)


class Shift(Mixer):
    def __init__(self, width, hidden_size, name):
        super().__init__()
        self.name, self.width = name, width
        self.both = Linear(hidden_size, [width, width], bias=False)
        self.down = Linear(width, [hidden_size], bias=False)

    def shared_inputs(self, segments):
        previous, edges = torch.arange(len(segments.positions)) - 1, segments.boundaries.long()
        if segments.parents is not None:  # a segment goes on from its parent's last token
            previous[edges[:-1]] = edges[segments.parents + 1] - 1
        return previous, segments.positions[:, None] > 0

    def forward(self, x, context):
        own, passed_on = self.both(x, context.seed, x.dtype).chunk(2, dim=1)
        previous, has_previous = context.shared
        earlier = passed_on[previous]
        if context.cache:
            earlier = context.cache.keep(self.name, passed_on)[context.cache.previous]
        return self.down(own + earlier * has_previous, context.seed, x.dtype)

    def saved_bytes(self, itemsize):
        return self.width * itemsize


def every_other_layer_shifts(options, index):
    layer = base.attention_layer(options, index)
    return layer if index % 2 else dataclasses.replace(layer, mixer=ShiftConfig(options["shift_size"]))


TOY = dataclasses.replace(
    llama.LLAMA,
    keys=llama.LLAMA.keys | {"shift_size": base.Key("shift_size", base.Size, 24)},
    layer=every_other_layer_shifts,
    block_modules=llama.LLAMA.block_modules | {"mixer.both": "shift.own shift.next", "mixer.down": "shift.down"},
)


@pytest.fixture
def toy(pretraining, monkeypatch):
    monkeypatch.setitem(FAMILIES, "toy", TOY)
    write_shape(pretraining[3], model_type="toy", num_hidden_layers=3)
    return [*pretraining, "--steps", 30, "--precision", "fp32"]


def test_it_pretrains_with_muon_recomputes_and_resumes_exactly(tmp_path, toy):
    arguments = [*toy, "--optimizer", "muon"]
    run("pretrain", *arguments, "--out", tmp_path / "whole")
    run("pretrain", *arguments, "--stop-after-minutes", 1e-9, "--out", tmp_path / "out")
    run("pretrain", *arguments, "--recompute", "--out", tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")
    assert metrics(tmp_path / "out")[-1]["loss"] < metrics(tmp_path / "out")[0]["loss"] - 1
    names = weights(tmp_path / "out/final").keys()
    assert {"model.layers.2.shift.next.weight", "model.layers.1.self_attn.q_proj.weight"} <= names
    assert "model.layers.0.self_attn.q_proj.weight" not in names


def test_it_takes_lora_on_an_int8_base_and_generates_from_its_cache(tmp_path, toy):
    run("pretrain", *toy, "--out", tmp_path / "base")
    data = write_examples(tmp_path / "examples.jsonl")
    flags = ["--lora", "--base-precision", "int8", "--lr", 0.01, "--steps", 6, "--eval-fraction", 0.2]
    run("finetune", "--model", tmp_path / "base", "--data", data, *flags, "--out", tmp_path / "tuned")
    assert summary(tmp_path / "tuned")["best_eval_loss"] < summary(tmp_path / "tuned")["initial_eval_loss"]
    assert "base_model.model.model.layers.0.shift.own.lora_B.weight" in weights(tmp_path / "tuned/final")
    run("export", "--model", tmp_path / "tuned", "--merge")
    model, prompt = load_ours(tmp_path / "tuned/merged")[0], [5, 9, 200]
    cached = list(generate(model, prompt, 12, (), Sampler(), 300))
    assert model.logits(packed([torch.tensor(prompt + cached)])).argmax(1)[2:].tolist() == cached


def test_the_memory_estimate_follows_from_its_layers(toy):
    def peak(**keys):
        model = model_folder.on_meta(config_shape(str(toy[3])).changed(**keys))
        estimate = setup.estimate_for(Pretrain(), Machine(device=torch.device("cpu")), model, 32, None)
        return estimate.peak(2000) - estimate.peak(1000)

    assert peak(shift_size=34) - peak(shift_size=24) == 1000 * 2 * 10 * 4  # tokens, layers, channels, bytes
