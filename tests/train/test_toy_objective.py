"""A second objective is one class. This one prefers a response to the same tokens backwards."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from commands import assert_close_metrics, assert_same_run, metrics, summary, write_examples
from tiny import CPU, example, load_ours, random_model

from nanotrain.common import Stopped
from nanotrain.config.resolve import resolve
from nanotrain.config.settings import Finetune
from nanotrain.data.datasets.example import Example, Group
from nanotrain.jobs import finetune
from nanotrain.train.engine import Engine, Machine, StepShape
from nanotrain.train.objectives import Objective
from nanotrain.train.optimizer import OptimizerConfig
from nanotrain.train.step import Trainer


class PreferForwards(Objective):
    rows_per_group, reads_groups = 2, True

    def group(self, example):
        backwards = example.tokens.copy()
        backwards[example.scored] = backwards[example.scored][::-1]
        return Group([example, Example(backwards, example.scored)], weight=1)

    def metrics(self, head, hidden, batch, groups):
        by_row = batch.targets.sum_by_row(head.log_probs(hidden, batch.targets.tokens), 2 * len(groups))
        forwards, backwards = by_row.view(-1, 2).unbind(1)
        margins = (forwards - backwards) / 20
        return {"loss": (-F.logsigmoid(margins) - 1).sum(), "margin": margins.sum()}  # this loss falls below 0


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_its_loss_and_gradient_are_those_of_transformers(tmp_path, reference_ops, monkeypatch, compiles, shares):
    theirs, rows, objective = random_model("llama"), torch.randint(301, (3, 12)), PreferForwards()
    theirs.save_pretrained(tmp_path)

    def log_prob(row):
        ids = torch.from_numpy(row.tokens.astype(np.int64))
        return -F.cross_entropy(theirs(ids[None, :-1]).logits[0], ids[1:], reduction="none")[row.scored[1:]].sum()

    examples = [example(row, scored) for row, scored in zip(rows, (2, 9, 5), strict=True)]
    pairs = [objective.group(item).rows for item in examples]
    margins = torch.stack([log_prob(forwards) - log_prob(backwards) for forwards, backwards in pairs]) / 20
    loss = (-F.logsigmoid(margins) - 1).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in theirs.parameters()])

    monkeypatch.setattr("nanotrain.train.engine.compiled", lambda function, on_failure, **options: function)
    machine, step = Machine(device=CPU, compiles=compiles), StepShape(examples=3, max_length=16, uniform=False)
    engine = Engine(load_ours(tmp_path)[0], objective, machine, 50, step, shares)
    found = Trainer(engine, OptimizerConfig()).step(examples, 0)
    assert found == pytest.approx(
        {"loss": loss.item(), "margin": margins.mean().item(), "grad_norm": norm.item()}, 1e-4
    )


@pytest.fixture
def train(tmp_path, base_model):
    data = write_examples(tmp_path / "examples.jsonl")
    flags = {"model": str(base_model), "data": (str(data),), "lora": True, "steps": 8, "batch_size": 4, "lr": 3e-3}

    def run(name, **more):
        more |= {"eval_fraction": 0.2, "eval_every": 4, "precision": "fp32", "out": str(tmp_path / name)}
        finetune.run(resolve(Finetune, flags | more), objective=PreferForwards())
        return tmp_path / name

    return run


def test_a_run_learns_it_reports_its_metrics_and_resumes_exactly(train):
    whole = train("whole")
    lines, result = metrics(whole), summary(whole)
    assert result["final_margin"] == lines[-1]["margin"] and result["final_eval_margin"] == lines[-1]["eval_margin"]
    assert result["best_eval_margin"] > result["initial_eval_margin"]
    assert result["best_eval_loss"] < result["initial_eval_loss"] < 0
    with pytest.raises(Stopped):
        train("resumed", stop_after_minutes=1e-9)
    assert_same_run(train("resumed"), whole)


def test_no_pass_splits_a_pair(train):
    assert_close_metrics(train("a pair a pass", pass_tokens=1), train("one pass", pass_tokens=10_000), 1e-4)
