"""The step and the schedule, against transformers and torch.optim."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny import example, load_ours, random_model, trainer_for

from nanotrain.data.datasets.example import Examples
from nanotrain.data.datasets.loader import Loader
from nanotrain.formats.hf.tensor_files import model_layout
from nanotrain.train.optimizer import OptimizerConfig
from nanotrain.train.plan import count_examples, make_plan


@pytest.mark.parametrize("variant", ["llama", "qwen2"])
def test_twenty_steps_match_transformers_with_torch_adamw(tmp_path, either_backend, variant):
    theirs = random_model(variant)
    theirs.save_pretrained(tmp_path)
    ours, spec = load_ours(tmp_path)
    trainer = trainer_for(ours, 80, OptimizerConfig(weight_decay=0.1, clip=1.0))
    groups = [
        {"params": [p for p in theirs.parameters() if (p.dim() > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95))
    start = {name: tensor.clone() for name, tensor in theirs.state_dict().items()}
    for windows in torch.randint(301, (20, 4, 41)):
        loss = F.cross_entropy(theirs(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected = {"loss": loss.item(), "grad_norm": norm.item()}
        assert trainer.take(list(map(example, windows)), 1e-3) == pytest.approx(expected, rel=1e-5)
    for name, place in model_layout(ours, spec.family).items():
        wanted = theirs.state_dict()[name]
        assert (place.get(trainer.parameters) - wanted).norm() < 1e-3 * (wanted - start[name]).norm(), name


@pytest.mark.parametrize("pass_tokens", [1, 1000], ids=["apart", "packed"])
def test_rows_with_1_and_9_scored_tokens_weigh_1_to_9(tmp_path, either_backend, pass_tokens):
    theirs, rows = random_model("llama"), torch.randint(301, (2, 12))
    theirs.save_pretrained(tmp_path)
    losses = F.cross_entropy(theirs(rows[:, :-1]).logits.mT, rows[:, 1:], reduction="none")
    expected = (1 * losses[0, -1:].mean() + 9 * losses[1, -9:].mean()) / 10
    expected.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in theirs.parameters()])
    outcome = trainer_for(load_ours(tmp_path)[0], pass_tokens).take([example(rows[0], 1), example(rows[1], 9)], 0)
    assert outcome == pytest.approx({"loss": expected.item(), "grad_norm": norm.item()}, rel=1e-5)


def test_a_gradient_below_the_clip_is_left_as_it_is(tmp_path):
    theirs, row = random_model("llama"), torch.randint(301, (12,))
    theirs.save_pretrained(tmp_path)
    F.cross_entropy(theirs(row[None, :-1]).logits[0], row[1:]).backward()
    assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 100) < 50
    trainer = trainer_for(load_ours(tmp_path)[0], 100, OptimizerConfig(clip=100, betas=(0.9, 0.95)))
    trainer.take([example(row)], 0)
    torch.testing.assert_close(trainer.optimizer.moments["mean"]["head.weight"], 0.1 * theirs.lm_head.weight.grad)


def test_dropout_does_not_depend_on_the_pass_size(tmp_path):
    random_model("phi", resid_pdrop=0.3).save_pretrained(tmp_path)
    rows = list(map(example, torch.randint(301, (4, 12))))
    trainers = [trainer_for(load_ours(tmp_path)[0], size) for size in (11, 44)]
    first, second = ([trainer.take(rows, 0) for _ in range(2)] for trainer in trainers)
    assert first[1] == pytest.approx(second[1], rel=1e-5)
    assert first[0]["loss"] != pytest.approx(first[1]["loss"], rel=1e-4)  # each step has its own masks


@pytest.mark.parametrize("rate,dtype", [(0.3, torch.float32), (0.0, torch.bfloat16)], ids=["dropout", "rounding"])
def test_the_seed_decides_dropout_and_the_rounding_of_bf16_state(tmp_path, rate, dtype):
    random_model("phi", resid_pdrop=rate).save_pretrained(tmp_path)
    rows, results = list(map(example, torch.randint(301, (2, 12)))), []
    for seed in (1, 1, 2):
        trainer = trainer_for(load_ours(tmp_path)[0].to(dtype), 100, OptimizerConfig(seed=seed))
        trainer.take(rows, 1e-3)
        results.append(trainer.model.blocks[0].mlp.up.weight)
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


def test_fp16_lowers_its_loss_scale_until_the_gradient_is_finite(tmp_path, reference_ops):
    random_model("llama").save_pretrained(tmp_path)
    rows = list(map(example, torch.randint(301, (2, 12))))
    expected = trainer_for(load_ours(tmp_path)[0], 100).take(rows, 0)
    trainer = trainer_for(load_ours(tmp_path)[0], 100, precision="fp16")
    trainer.state.loss_scale = 2.0**24
    outcomes = [trainer.take(rows, 0) for _ in range(14)]
    assert 0 < trainer.state.updates < 14 and trainer.state.skipped_in_a_row == 0
    assert outcomes[-1] == pytest.approx(expected, rel=0.01)


def plan_for(steps=None, tokens=None, epochs=None, schedule="cosine", warmup=0.05):
    loader = Loader([Examples("", 100, 1000, None)], [1], [], 0)
    return make_plan(loader, count_examples(loader, 16, steps, tokens, epochs), 16, 1.0, schedule, warmup, None)


@pytest.mark.parametrize("name", ["cosine", "linear", "constant"])
def test_schedules_match_transformers_after_the_warm_up(name):
    plan = plan_for(steps=40, warmup=0.1, schedule=name)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = transformers.get_scheduler(name.replace("constant", "constant_with_warmup"), optimizer, 4, 40).lr_lambdas[
        0
    ]
    assert [plan.lr(step) for step in range(1, 41)] == pytest.approx([0.25, 0.5, 0.75, 1, *map(theirs, range(4, 40))])


def test_lengths_in_each_unit_and_a_warm_up_longer_than_the_run(capsys):
    assert (plan_for(epochs=2.5).steps, plan_for(epochs=2.5).examples) == (16, 250)
    assert plan_for(tokens=1601).steps == 11
    assert plan_for().steps == 7
    assert plan_for(steps=20, warmup=100).warmup == 2
    assert "outlast the run" in capsys.readouterr().err
