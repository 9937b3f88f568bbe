"""A replayed pass gives the bits of the blocks' own code, which other tests compare with transformers."""

import copy

import pytest
import torch
from forests import random_rows
from tiny import VARIANTS, example, load_ours, random_model, trainer_for

from nanotrain import ops
from nanotrain.data import Group
from nanotrain.formats.hf.adapter_config import AdapterConfig
from nanotrain.inference.engine import Engine
from nanotrain.inference.sampling import Completion, Sampler
from nanotrain.model.replay import Replay
from nanotrain.ops.cpu import library, recording
from nanotrain.ops.cpu.trace import Untraceable
from nanotrain.train.optimizer import OptimizerConfig

pytestmark = pytest.mark.skipif(not library.selected().own_matmul, reason="torch multiplies here")
REPLAYED = {"llama", "llama3", "qwen2", "qwen2-windows", "gpt_neox", "gpt2", "smollm3", "phi3"}
REPLAYED_IF_FROZEN = REPLAYED | {"qwen3", "gemma2", "gemma3"}


@pytest.fixture
def replays(monkeypatch):
    """The tokens of each replayed pass."""
    seen, real = [], recording.Recording.__call__

    def call(self, arenas, inputs, *rest):
        seen.append(len(inputs[0]))
        return real(self, arenas, inputs, *rest)

    monkeypatch.setattr(recording.Recording, "__call__", call)
    return seen


def without_replay(monkeypatch):
    monkeypatch.setattr(Replay, "__call__", lambda self, model, stream, context: (0, stream, ()))


def built(path, variant, base=None, dtype=torch.float32):
    deeper = {"num_hidden_layers": 3} if variant == "gpt_neox" else {}  # one such block returns its input as it is
    random_model(variant, **deeper).save_pretrained(path)
    model, spec = load_ours(path, base and dtype, base or "auto")
    if base:
        AdapterConfig.new("", None, "all-linear", r=4, lora_dropout=0.2).apply(
            model.requires_grad_(False), spec.family, 0
        )
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.data.normal_(std=0.1)
    return model


def assert_trains_alike(model, monkeypatch, precision="fp32"):
    def outcome():
        trainer = trainer_for(copy.deepcopy(model), 1000, OptimizerConfig(), shares=True, precision=precision)
        steps = [trainer.take(random_rows(seed, count), 0.01) for seed, count in ((0, 5), (1, 1), (2, 9))]
        return steps, list(trainer.parameters.values()), trainer.log_probs(random_rows(3, 4))

    torch.set_num_threads(3)
    replayed = outcome()
    without_replay(monkeypatch)
    torch.testing.assert_close(replayed, outcome(), rtol=0, atol=0)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("base", [None, "float"], ids=["whole", "lora"])
def test_every_family_trains_alike(tmp_path, monkeypatch, replays, variant, base):
    assert_trains_alike(built(tmp_path, variant, base), monkeypatch)
    assert len(replays) == 4 or variant not in (REPLAYED_IF_FROZEN if base else REPLAYED)


@pytest.mark.parametrize("base,precision", [("int8", "fp32"), ("int4", "fp32"), ("float", "bf16"), (None, "bf16")])
@pytest.mark.parametrize("recompute", [False, True])
def test_any_base_and_precision_trains_alike(tmp_path, monkeypatch, replays, base, precision, recompute):
    model = built(tmp_path, "qwen2", base, torch.bfloat16 if precision == "bf16" else torch.float32)
    model.recompute = recompute
    assert_trains_alike(model, monkeypatch, precision)
    assert len(replays) == 4


@pytest.mark.parametrize(
    "variant,base", [*((name, "float") for name in VARIANTS), ("llama", "int8"), ("llama", "int4")]
)
def test_every_family_decodes_alike(tmp_path, monkeypatch, replays, variant, base):
    model = built(tmp_path, variant, base)

    def all_logits():
        seen, engine = [], Engine(model, 301)
        requests = [Completion(list(range(n + 1, 4 * n + 3)), 2 + n, (), Sampler()) for n in range(11)]
        real = engine._logits
        engine._logits = lambda *lines: seen.append(real(*lines)) or seen[-1]
        engine.run(requests)
        return seen

    replayed = all_logits()
    without_replay(monkeypatch)
    torch.testing.assert_close(replayed, all_logits(), rtol=0, atol=0)
    assert replays == list(range(11, 0, -1)) or variant not in REPLAYED_IF_FROZEN


def test_gradients_add_up_over_passes_that_wait_together_and_replay_different_blocks(tmp_path, monkeypatch, replays):
    model, rows = built(tmp_path, "llama"), torch.randint(301, (4, 20))
    groups = [Group.of(example(row, scored)) for row, scored in zip(rows, (3, None, 5, None), strict=True)]

    def gradients():
        trainer = trainer_for(copy.deepcopy(model), 20)
        trainer.kept_tokens = 1000
        for some in (groups[:1], groups):
            trainer.forward_backward(trainer.prepare(some)._replace(loss=lambda rows: {"loss": -torch.cat(rows).sum()}))
        return [parameter.grad for parameter in trainer.parameters.values()]

    replayed = gradients()
    without_replay(monkeypatch)
    torch.testing.assert_close(replayed, gradients())
    assert len(replays) == 5


def test_an_engine_sees_a_frozen_weight_that_has_changed(tmp_path):
    model, prompt = built(tmp_path, "gemma3", "float"), [1, 2, 3]

    def answer(model):
        Engine(model, 301).run([request := Completion(prompt, 12, (), Sampler())])
        return request.tokens

    before = answer(model)
    model.blocks[0].mlp_norm.weight.normal_(std=3)
    assert before != answer(model) == answer(copy.deepcopy(model))


@pytest.mark.parametrize(
    "change", [lambda x: x * 2, lambda x: x.mul_(2), lambda x: x[: len(x) // 2]], ids=["new", "in place", "some rows"]
)
def test_what_torch_computes_from_the_inputs_is_refused(change):
    def function(inputs):
        return [ops.activate(change(ops.activate(inputs[0], "gelu")), "gelu")]

    with torch.no_grad(), pytest.raises(Untraceable):
        recording.Recording(function, [torch.ones(5, 4)], (), (), {}, 9)
