"""The losses and gradients of DPO, KTO and GRPO against TRL's, and the same on the paths of a GPU."""

import datasets
import peft
import pytest
import torch
import transformers
import trl
from commands import sentences, weights, write_rows
from test_graphs import Recording, on_a_card
from tiny import CPU, load_ours, load_theirs, random_model

from nanotrain import ops
from nanotrain.config.defaults import DataSize
from nanotrain.config.settings import Finetune
from nanotrain.data import Tally
from nanotrain.data.chat.fields import Columns
from nanotrain.data.datasets.dataset import Dataset, examples_of
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.data.datasets.pair_rows import encode_pairs
from nanotrain.data.datasets.prompt_rows import Prompt
from nanotrain.data.sources import find_sources
from nanotrain.formats.hf import adapter, model_folder
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.train.machine import Machine, StepShape
from nanotrain.train.objectives import dpo, grpo, kto
from nanotrain.train.optimizer import OptimizerConfig
from nanotrain.train.trainer import Trainer

ONE_STEP = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "disable_tqdm": True}
ONE_STEP |= {"max_steps": 1, "learning_rate": 0.0, "max_grad_norm": 0, "save_strategy": "no", "logging_steps": 1}
PROMPTS = [text + "\n" for text in sentences(4, 1)]
both_ways = pytest.mark.parametrize("lora", [True, False], ids=["adapter", "all weights"])


@torch.no_grad()
def move(parameters, size):
    for parameter in parameters:
        parameter.add_(torch.randn_like(parameter) * size * parameter.requires_grad)


class Beside:
    """Both begin at one model, which is their reference, and are then moved to one policy."""

    def __init__(self, folder, base_model, lora):
        self.folder, self.lora, self.theirs = folder, lora, load_theirs(base_model)
        self.tokenizer, start = transformers.AutoTokenizer.from_pretrained(base_model), base_model
        if lora:  # an earlier adapter, whose dropout must be off
            config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.3)
            self.theirs, start = peft.get_peft_model(self.theirs, config), folder / "start"
            move(self.theirs.parameters(), 0.05)
            self.theirs.save_pretrained(start)
        self.start = Pretrained(str(start))
        self.ours = self.load(self.start)

    def load(self, start):
        return start.load(CPU, model_folder.Storage(torch.float32, frozen=self.lora))

    def save_theirs(self, name):
        self.theirs.save_pretrained(self.folder / name, **{"selected_adapters": ["default"]} if self.lora else {})
        return self.folder / name

    def move_both(self):
        move([p for name, p in self.theirs.named_parameters() if ".ref." not in name], 0.01)
        self.ours.load_state_dict(self.load(Pretrained(str(self.save_theirs("policy")))).state_dict())

    def their_step(self, trainer):
        """Returns the metrics, and leaves the gradients in place of the weights."""
        gradients = {}

        class Keep(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *arguments, model, **keywords):
                gradients.update({p: p.grad.clone() for p in model.parameters() if p.grad is not None})

        trainer.add_callback(Keep())
        trainer.train()
        for parameter, gradient in gradients.items():
            parameter.data = gradient
        return trainer.state.log_history[0] | {"loss": trainer.state.log_history[-1]["train_loss"]}

    def assert_same_gradients(self, trainer, batch):
        """Returns our metrics."""
        trainer.forward_backward(batch)
        weight = 1 if batch.loss else batch.weight
        start, folder = self.start, self.folder / "ours"
        if self.lora:
            writer = adapter.writer(self.ours, start.spec.family, start.adapter, {})
        else:
            writer = model_folder.writer(self.ours, start.spec, {}, torch.float32)
        folder.mkdir()
        writer.save(folder, {name: parameter.grad / weight for name, parameter in trainer.parameters.items()})
        ours, theirs = weights(folder), weights(self.save_theirs("theirs"))
        assert ours.keys() == theirs.keys() and all(gradient.norm() > 1e-4 for gradient in theirs.values())
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
        return trainer.result(batch)[0]


def encoder_for(start):
    return RowEncoder(start.tokenizer, lambda: start.template("none"), Columns(), 200, False)


def encoded_pairs(folder, start):
    texts = zip([*PROMPTS, PROMPTS[0]], sentences(5, 2), sentences(5, 3), strict=True)
    rows = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in texts]
    (source,) = find_sources([str(write_rows(folder / "pairs.jsonl", rows))], None, Columns())
    table = encode_pairs(encoder_for(start), source, Tally())
    return rows, [table.at(index) for index in range(len(table))]


def begun(model, objective, pass_tokens, shares=False, shape=None, compiles=False):
    machine = Machine(device=CPU, compiles=compiles)
    trainer = Trainer(model, objective, machine, pass_tokens, OptimizerConfig(), shape, shares)
    objective.begin(trainer, None)
    return trainer


def take_step(trainer, objective, examples, lr):
    trainer.forward_backward(objective.prepare(trainer, examples))
    trainer.step(lr)
    return trainer.read()


@both_ways
@pytest.mark.parametrize("pass_tokens,shares", [(1, False), (1000, True)])
def test_dpo_has_the_loss_metrics_and_gradients_of_trl(tmp_path, base_model, lora, pass_tokens, shares):
    both = Beside(tmp_path, base_model, lora)
    rows, pairs = encoded_pairs(tmp_path, both.start)
    ours = begun(both.ours, objective := dpo.DPO(Finetune(dpo_beta=0.3)), pass_tokens, shares)
    config = trl.DPOConfig(tmp_path / "trl", beta=0.3, per_device_train_batch_size=len(rows), **ONE_STEP)
    data = datasets.Dataset.from_list(rows)
    theirs = trl.DPOTrainer(both.theirs, args=config, train_dataset=data, processing_class=both.tokenizer)
    both.move_both()
    expected = both.their_step(theirs)
    found = both.assert_same_gradients(ours, objective.prepare(ours, pairs))
    names = {"loss": "loss", "margin": "rewards/margins", "pair_accuracy": "rewards/accuracies"}
    names |= {"chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}
    assert abs(found["margin"]) > 1e-3
    assert {name: found[name] for name in names} == pytest.approx({n: expected[names[n]] for n in names}, abs=1e-5)


@both_ways
@pytest.mark.parametrize("pass_tokens,shares,bad_weight", [(1, False, 1.0), (1000, True, 1.7)])
def test_kto_has_the_loss_metrics_and_gradients_of_trl(tmp_path, base_model, lora, pass_tokens, shares, bad_weight):
    both = Beside(tmp_path, base_model, lora)
    texts = zip([*PROMPTS, PROMPTS[0]], sentences(5, 2), (True, False, True, True, False), strict=True)
    data = datasets.Dataset.from_list([{"prompt": p, "completion": c, "label": label} for p, c, label in texts])
    objective = kto.KTO(Finetune(kto_beta=0.3, kto_bad_weight=bad_weight))
    ours = begun(both.ours, objective, pass_tokens, shares)
    weights = {"beta": 0.3, "undesirable_weight": bad_weight}
    config = trl.KTOConfig(tmp_path / "trl", per_device_train_batch_size=len(data), **weights, **ONE_STEP)
    theirs = trl.KTOTrainer(both.theirs, args=config, train_dataset=data, processing_class=both.tokenizer)
    path = write_rows(tmp_path / "rows.jsonl", data.shuffle(seed=config.seed))  # TRL's order, on which the KL rests
    (source,) = find_sources([str(path)], None, Columns())
    examples = list(examples_of([objective.read(encoder_for(both.start), source, Tally())]))
    trained = [parameter for parameter in both.theirs.parameters() if parameter.requires_grad]
    descent = torch.optim.SGD(trained, 0.1 if lora else 0.01)  # so that the KL is not 0
    for text in data["completion"]:
        ids = both.tokenizer(PROMPTS[1] + text, return_tensors="pt").input_ids
        both.theirs(input_ids=ids, labels=ids).loss.backward()
    descent.step()
    descent.zero_grad()
    both.move_both()
    expected = both.their_step(theirs)
    found = both.assert_same_gradients(ours, objective.prepare(ours, examples))
    names = {"loss": "loss", "kl": "kl", "chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}
    assert found["kl"] > 0.01
    assert found == pytest.approx({name: expected[names[name]] for name in names}, abs=1e-5)


def vowels(completions, weight, **columns):
    """A row of weight 0 is a useless group."""
    return [text.count("a") * factor for text, factor in zip(completions, weight, strict=True)]


def short(completion_ids, weight, **columns):
    return [float(len(ids) < 8) if factor == 2 else None for ids, factor in zip(completion_ids, weight, strict=True)]


def neither_for_some(completions, **columns):
    return [None if index % 4 == 1 else float(len(text)) for index, text in enumerate(completions)]


def grpo_for(start, functions, **changes):
    given, rows = {f"python:{function.__name__}": function for function in functions}, Dataset("prompts")
    flags = {"group_size": 4, "max_new_tokens": 12, "temperature": 1.0, "kl_weight": 0.0} | changes
    for text, weight in zip(PROMPTS, (1, 0, 2, 1), strict=True):
        ids = [*start.tokenizer.encode([text], [True])[0], 0]
        rows.add([(ids, [False] * len(ids))], b"", Prompt(text, {"weight": weight}, None, "", text))
    objective = grpo.GRPO(Finetune(reward=tuple(given), **flags), given)
    stop = [start.tokenizer.end, *start.tokenizer.encode([" cat dog"], [True])[0]]
    objective.fit([rows], DataSize(), start.tokenizer, stop)
    return objective, list(examples_of([rows]))


@both_ways
@pytest.mark.parametrize(
    "functions,changes",
    [
        ([vowels, short], {}),
        ([neither_for_some], {"temperature": 0.7}),
        ([vowels], {"kl_weight": 0.5, "temperature": 1.3}),
    ],
    ids=["summed", "cold", "kl"],
)
def test_grpo_has_the_loss_and_gradients_of_trl(tmp_path, base_model, monkeypatch, lora, functions, changes):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    both = Beside(tmp_path, base_model, lora)
    objective, prompts = grpo_for(both.start, functions, **changes)
    ours = begun(both.ours, objective, 60, shares=True)

    def the_same_completions(texts, trainer):
        completions = objective.latest.completions
        assert texts == [completion.prompt.given for completion in completions]
        ids = [completion.prompt_tokens.tolist() for completion in completions]
        return {"prompt_ids": ids, "completion_ids": [c.tokens for c in completions], "logprobs": None}

    def on_our_texts(function):  # TRL knows one stop token, and would give the reward the other's text
        return lambda completions, **rest: function(completions=[c.text for c in objective.latest.completions], **rest)

    sampling = {"num_generations": 4, "temperature": objective.temperature, "beta": objective.kl_weight}
    batches = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "shuffle_dataset": False}
    theirs = trl.GRPOTrainer(
        both.theirs,
        list(map(on_our_texts, functions)),
        trl.GRPOConfig(tmp_path / "trl", disable_dropout=True, **sampling, **batches, **ONE_STEP),
        datasets.Dataset.from_list([{"prompt": row.details.given, **row.details.columns} for row in prompts]),
        processing_class=both.tokenizer,
        rollout_func=the_same_completions,
    )
    both.move_both()
    step = objective.prepare(ours, prompts)
    expected = both.their_step(theirs)
    found = both.assert_same_gradients(ours, step)
    names = {"loss": "loss", "reward": "reward", "reward_std": "reward_std", "useless_groups": "frac_reward_zero_std"}
    names |= {"completion_length": "completions/mean_length"}
    assert {name: found[name] for name in names} == pytest.approx({n: expected[names[n]] for n in names}, abs=1e-5)
    assert 0 < found["cut_off"] < 1 and abs(found["loss"]) > 1e-3
    learned = sum(len(groups) for _, groups in step.micro_batches)
    assert learned == 16 if objective.kl_weight else learned <= 16 * (1 - found["useless_groups"])


def test_a_step_of_useless_groups_has_no_pass_but_a_token(base_model):
    start = Pretrained(str(base_model))
    objective, prompts = grpo_for(start, [vowels])
    trainer = begun(load_ours(base_model)[0], objective, 60)
    assert [len(batch.tokens) for batch, _ in objective.prepare(trainer, prompts[1:2]).micro_batches] == [1]
    found = take_step(trainer, objective, prompts[1:2], 0.1)
    assert (found["loss"], found["grad_norm"], found["useless_groups"]) == (0, 0, 1)


@pytest.mark.parametrize("variant", ["phi", "gemma2"])
def test_a_temperature_divides_the_logits_after_their_bias_and_cap(tmp_path, either_backend, variant):
    random_model(variant).save_pretrained(tmp_path)
    head = load_ours(tmp_path)[0].lm_head
    assert head.cap or head.bias is not None
    hidden, targets = 5 * torch.randn(7, head.weight.shape[1]), torch.arange(7)
    expected = (head.logits(hidden).double() / 0.6).log_softmax(1)[targets, targets].float()
    torch.testing.assert_close(head.log_probs(hidden, targets, 0.6), expected)
    torch.testing.assert_close(
        head.loss(hidden, targets, targets - 3.0, 0.6), (-(expected * (targets - 3)).sum(), expected)
    )


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("kind", ["dpo", "grpo", "grpo with kl"])
def test_the_fixed_shapes_and_graphs_of_a_gpu_give_the_same_steps(tmp_path, base_model, monkeypatch, kind, shares):
    """Dynamo traces the objective whole and once, and a stand-in for CUDA graphs replays it."""
    start, traces = Pretrained(str(base_model)), []

    def train(compiles):
        if kind == "dpo":
            objective, examples, size = dpo.DPO(Finetune()), encoded_pairs(tmp_path, start)[1], 5
        else:
            (objective, examples), size = grpo_for(start, [vowels], kl_weight=0.5 * (kind != "grpo")), 16
        model, shape = load_ours(base_model)[0], StepShape(examples=size, max_length=80, uniform=False)
        trainer = begun(model, objective, 200 if kind == "dpo" else 150, shares, shape, compiles)
        move(model.parameters(), 0.01)
        return [take_step(trainer, objective, examples[:count], 1e-4) for count in (4, 3, 4, 2)]

    def traced(function, on_failure, **options):
        if function.__name__ != "sums" or not shares:
            return function
        torch._dynamo.reset()
        return torch.compile(function, backend=lambda graph, inputs: traces.append(graph) or graph, **options)

    expected = train(compiles=False)
    torch.manual_seed(0)
    monkeypatch.setattr("nanotrain.train.compiling.compiled", traced)
    monkeypatch.setattr(ops, "_replacements", lambda tensor: ops.cuda.OPS)
    with on_a_card(monkeypatch, 1e9, peak_bytes=1e12 * shares):  # Dynamo does not run under the stand-in
        found = train(compiles=True)
        assert len(traces) == 1 if shares else Recording.replays > 4
    for step, wanted in zip(found, expected, strict=True):
        assert step == pytest.approx(wanted, rel=1e-4, abs=1e-5)
