"""DPO, KTO and GRPO as whole commands."""

import json
import math
import shutil

import pytest
from commands import (
    assert_close_metrics,
    assert_same_run,
    metrics,
    refused,
    run,
    sentences,
    status_of,
    summary,
    write_rows,
)
from gloo_ranks import FP32, started, together

import nanotrain

REWARDS = """
from pathlib import Path

Path(__file__).with_name("ran").touch()

def animals(completions, animal, **others):
    if Path(__file__).with_name("broken").exists() and "dog" in animal:
        raise ValueError("no dogs")
    return [text.count("at") for text in completions]

def same(completions):
    return [1] * len(completions)
"""
SIDES = "chosen", "rejected"
STOP = ["--stop-after-minutes", 1e-9]


@pytest.fixture
def jobs(tmp_path, base_model):
    texts = list(dict.fromkeys(sentences(30, 1)))[:24]
    pairs = [{"prompt": t, "chosen": f"The cat {t[:9]}", "rejected": f"The dog {t[:9]}"} for t in texts]
    prompts = [{"prompt": text, "animal": "dog" if text == texts[0] else "cat"} for text in texts]
    rated = [
        {"prompt": p["prompt"], "completion": p[side], "label": side == "chosen"} for p in pairs[:12] for side in SIDES
    ]
    (tmp_path / "rewards.py").write_text(REWARDS)
    common = ["finetune", "--model", base_model, "--template", "none", "--steps", 6, "--lr", 1e-3, *FP32]
    common += ["--batch-size", 4, "--eval-fraction", 0.25, "--eval-every", 3, "--data"]
    sampling = ["--group-size", 4, "--max-new-tokens", 10, "--reward", f"{tmp_path}/rewards.py:animals"]
    return {
        "dpo": [*common, write_rows(tmp_path / "pairs.jsonl", pairs)],
        "kto": [*common, write_rows(tmp_path / "rated.jsonl", rated), "--objective", "kto"],
        "grpo": [*common, write_rows(tmp_path / "prompts.jsonl", prompts), *sampling],
    }


@pytest.mark.parametrize(
    "kind,flags",
    [
        ("dpo", []),
        ("dpo", ["--lora", "--base-precision", "int8"]),
        ("kto", ["--lora"]),
        ("grpo", ["--kl-weight", 0.1]),
        ("grpo", ["--lora", "--base-precision", "int4"]),
    ],
    ids=str,
)
def test_a_stopped_run_goes_on_bit_for_bit(tmp_path, jobs, capsys, kind, flags):
    whole, out = tmp_path / "whole", tmp_path / "out"
    run(*jobs[kind], *flags, "--out", whole)
    for _ in range(2):
        run(*jobs[kind], *flags, *STOP, "--out", out)
    capsys.readouterr()
    run(*jobs[kind], *flags, "--out", out)
    printed = capsys.readouterr().err
    assert "Resuming" in printed and "Scoring" not in printed
    assert_same_run(out, whole)
    if kind == "grpo":
        assert (out / "completions.jsonl").read_text() == (whole / "completions.jsonl").read_text()


@pytest.mark.usefixtures("plots")
def test_dpo_learns_and_evaluate_judges_against_the_adapter_that_it_started_from(tmp_path, jobs, finetuning, capsys):
    sft, out, pairs = tmp_path / "sft", tmp_path / "out", jobs["dpo"][-1]
    run("finetune", *finetuning, "--lora-dropout", 0.3, "--template", "none", "--out", sft)
    flags = ["--model", sft, "--lora", "--dpo-beta", 0.2, "--lr", 3e-3, "--steps", 18]
    flags += ["--eval-fraction", 0, "--eval-data", pairs]
    run(*jobs["dpo"], *flags, "--track", "tensorboard", "--out", out)
    result, card = summary(out), (out / "final" / "README.md").read_text()
    assert metrics(out)[0]["loss"] == pytest.approx(result["initial_eval_loss"], abs=1e-5)
    assert result["best_eval_pair_accuracy"] == 1 and "pair accuracy of these weights: 1" in card
    found = nanotrain.evaluate(out, pairs, precision="fp32")
    for name in ("loss", "pair_accuracy", "margin", "chosen_reward", "rejected_reward"):
        assert found[name] == pytest.approx(result[f"best_eval_{name}"], abs=1e-4)
    merged = nanotrain.evaluate(nanotrain.export(out, merge=True), pairs, precision="fp32")
    assert merged["loss"] == pytest.approx(found["loss"], abs=1e-4)
    plain = nanotrain.evaluate(jobs["dpo"][2], pairs, template="none")
    assert plain["reference"] == "none" and plain["pair_accuracy"] == plain["chosen_is_likelier"]
    shutil.rmtree(sft)
    assert "which the run in" in refused(capsys, "evaluate", "--model", out, "--data", pairs)


@pytest.mark.usefixtures("plots")
def test_kto_learns_from_the_last_answer_of_rated_chats(tmp_path, jobs, capsys):
    def chat(text, answer):
        turns = ("user", "Hello"), ("assistant", "A mat"), ("user", text), ("assistant", answer)
        return [{"role": role, "content": content} for role, content in turns]

    votes = {"The cat": "👍", "The dog": "👎", "The hill": ""}
    rows = [{"messages": chat(text, answer), "Vote": votes[answer]} for text in sentences(12) for answer in votes]
    job = [
        *jobs["dpo"][:-1],
        f"{write_rows(tmp_path / 'chats.jsonl', rows)}#marks=vote",
        "--objective",
        "kto",
        "--lora",
    ]
    run(*job, "--dry-run")
    printed = capsys.readouterr().err
    assert "12 good and 12 bad" in printed and "[[The cat" in printed and "[[A mat" not in printed
    run(*job, "--lr", 3e-3, "--steps", 12, "--out", tmp_path / "out")
    result = summary(tmp_path / "out")
    assert result["initial_eval_loss"] == pytest.approx(0.5, abs=1e-5) and result["rows_dropped"] == 12
    assert result["best_eval_loss"] < 0.45 and result["best_eval_chosen_reward"] > result["best_eval_rejected_reward"]


def test_a_damaged_reference_is_computed_again_but_never_from_trained_weights(tmp_path, jobs, base_model, capsys):
    own = shutil.copytree(base_model, tmp_path / "base")
    job, out = [*jobs["dpo"], "--model", own, "--out"], tmp_path / "out"
    run(*job, tmp_path / "whole")
    run(*job, out, *STOP)
    damaged = bytearray((out / "reference.safetensors").read_bytes())
    damaged[-3] ^= 1
    (out / "reference.safetensors").write_bytes(damaged)
    own.rename(tmp_path / "away")
    assert "lacks" in refused(capsys, *job, out)
    (tmp_path / "away").rename(own)
    run(*job, out)
    assert_same_run(out, tmp_path / "whole")


@pytest.mark.parametrize(
    "kind,flags", [("dpo", ["--lora"]), ("dpo", ["--shard"]), ("kto", []), ("grpo", ["--kl-weight", 0.1])], ids=str
)
def test_two_processes_match_one(tmp_path, jobs, kind, flags):
    """The last step has one example, so one rank has none."""
    job = [*jobs[kind], *flags, "--steps", "None", "--epochs", 0.5, "--lr", 1e-4, "--warmup", 0]
    run(*job, "--out", tmp_path / "one")
    together(tmp_path, *job, "--batch-size", 2, "--out", tmp_path / "two")
    assert len(metrics(tmp_path / "one")) == 3
    for line, other in zip(metrics(tmp_path / "one"), metrics(tmp_path / "two"), strict=True):
        noisy = {"tokens_per_s": 0} | ({"pair_accuracy": 0} if line["step"] == 1 else {})  # every margin is still 0
        expected = {name: value for name, value in (line | noisy).items() if value is not None}
        assert {name: (other | noisy)[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_a_reward_that_raises_loses_no_step(tmp_path, jobs, capsys):
    job, out = [*jobs["grpo"], "--lora", "--eval-fraction", 0], tmp_path / "out"
    run(*job, "--out", tmp_path / "whole")
    (tmp_path / "broken").touch()
    message = refused(capsys, *job, "--out", out)
    assert "animals failed on" in message and "prompts.jsonl, line 1, with ValueError: no dogs" in message
    assert f"saved at step {len(metrics(out))}" in message
    ranks = started(tmp_path, *job, "--batch-size", 2, "--out", tmp_path / "two")
    assert [rank.wait() for rank in ranks] == [2, 2] and f"saved at step {len(metrics(out))}" in ranks[0].printed
    (tmp_path / "broken").unlink()
    run(*job, "--out", out)
    assert_same_run(out, tmp_path / "whole")


def test_a_changed_reward_is_not_compared_with_its_old_values(tmp_path, jobs):
    job = [*jobs["grpo"], "--lora", "--eval-every", 1, "--out", tmp_path / "out"]
    run(*job, *STOP)
    (tmp_path / "rewards.py").write_text(REWARDS.replace('text.count("at")', 'text.count("at") - 100'))
    run(*job)
    assert summary(tmp_path / "out")["result_step"] > 1


def test_a_built_in_reward_says_what_it_compares_with(tmp_path, jobs, capsys):
    rows = [{"prompt": f"Q{n}", "response": "It is 5", "ground_truth": "four" if n else 4} for n in range(3)]
    job = [*jobs["dpo"][:-1], write_rows(tmp_path / "a.jsonl", rows), "--reward", "final_number", "--dry-run"]
    run(*job)
    printed = capsys.readouterr().err
    assert "1 row(s) have their answer for final_number from ground_truth" in printed
    assert "2 row(s) have no answer that" in printed and "whose own answer is 'four'" in printed
    assert "no row of" in refused(capsys, *job, "--eval-fraction", 0, "--eval-data", tmp_path / "prompts.jsonl")


def test_only_a_file_on_the_command_line_is_run(tmp_path, jobs, capsys):
    *without, _, spec = jobs["grpo"]
    run(*jobs["grpo"], *STOP, "--out", tmp_path / "out")
    (tmp_path / "ran").unlink()
    (tmp_path / "recipe.toml").write_text(f'reward = ["valid_json", "{spec}"]')
    assert "give it with --reward" in refused(capsys, *without, "--out", tmp_path / "out")
    assert "give it with" in refused(capsys, *without, "--recipe", tmp_path / "recipe.toml", "--out", tmp_path / "new")
    assert not (tmp_path / "ran").exists()
    assert "--reward was" in refused(capsys, *without, "--reward", "valid_json", "--out", tmp_path / "out")


@pytest.mark.usefixtures("plots")
def test_grpo_raises_rewards_that_are_given_as_functions(tmp_path, base_model):
    def cats(completions, prompts, Level):
        assert prompts[0][0]["role"] == "user" and Level == [1] * len(prompts)
        return [turns[0]["content"].count("cat") for turns in completions]

    rows, steps = [{"prompt": [{"role": "user", "content": text}], "Level": 1} for text in sentences(40)], []
    settings = {"model": base_model, "lora": True, "template": "none", "max_new_tokens": 12, "eval_fraction": 0.2}
    reward = [cats, lambda completions: [None] * len(completions), "valid-json"]
    found = nanotrain.finetune(rows, reward=reward, steps=15, lr=2e-3, on_step=steps.append, out=tmp_path, **settings)
    result, last = found.summary, metrics(tmp_path)[-1]
    assert result["best_eval_reward"] > result["initial_eval_reward"] + 1 and steps[-1].reward > steps[0].reward
    assert last["reward"] == last["reward_cats"] and last["reward_lambda"] is None and last["reward_valid_json"] == 0
    assert "reward: `cats`" in (found.final / "README.md").read_text() and not result["warnings"]
    best, worst = map(json.loads, (tmp_path / "completions.jsonl").read_text().splitlines()[-2:])
    assert best["completion"].count("cat") == best["rewards"]["cats"] >= worst["rewards"]["cats"]


def test_ten_steps_without_signal_fail_the_run(tmp_path, jobs, capsys):
    assert status_of(*jobs["grpo"][:-1], f"{tmp_path}/rewards.py:same", "--steps", 11, "--out", tmp_path / "out") == 2
    assert capsys.readouterr().err.count("for 10 steps, no group has had any signal") == 1
    assert "nothing was learned" in summary(tmp_path / "out")["failure"]


@pytest.mark.parametrize("kind,shown", [("dpo", "[[The dog"), ("grpo", "4 completions of up to 10 tokens")])
def test_a_dry_run_shows_the_objective(tmp_path, jobs, capsys, kind, shown):
    run(*jobs[kind], "--dry-run", "--out", tmp_path / "out")
    assert shown in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_a_run_can_be_planned_by_time_and_overwritten(tmp_path, jobs, kind):
    out = tmp_path / "out"
    run(*jobs[kind], "--steps", "None", "--minutes", 0.005, "--out", out)
    assert kind == "grpo" or metrics(out)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    run(*jobs["dpo"], "--response-column", "chosen", "--overwrite", "--out", out)
    assert summary(out)["settings"]["objective"] == "sft"
    assert not (out / "completions.jsonl").exists() and not (out / "reference.safetensors").exists()


def test_passes_of_one_pair_give_the_same_run(tmp_path, jobs):
    for size in (1, 5000):
        run(*jobs["dpo"], "--lora", "--pass-tokens", size, "--log-every", 2, "--out", tmp_path / str(size))
    assert_close_metrics(tmp_path / "1", tmp_path / "5000", 1e-3)


@pytest.mark.parametrize(
    "kind,flags,cause",
    [
        ("dpo", ["--group-size", 4], "--group-size is for --objective grpo"),
        ("dpo", ["--lora", "--lora-dropout", 0.1], "does not go with --lora-dropout"),
        ("dpo", ["--objective", "sft"], "#response=chosen"),
        ("dpo", ["--objective", "grpo"], "needs a --reward"),
        ("dpo", ["--reward", "exact_match"], "pairs.jsonl has one"),
        ("dpo", ["--reward", "exact"], "Did you mean exact_match"),
        ("dpo", ["--reward", "missing.py:f"], "there is no file missing.py"),
        ("dpo", ["--objective", "kto", "--response-column", "chosen"], "has the column label"),
        ("kto", ["--batch-size", 1], "--batch-size"),
        ("grpo", ["--dpo-beta", 0.2], "--dpo-beta is for --objective dpo"),
        ("grpo", ["--max-new-tokens", 250], "leave no room for their answer"),
        ("grpo", ["--response-column", "nothing"], "has the column nothing"),
        ("grpo", ["--shard"], "needs each weight whole"),
    ],
)
def test_a_mistake_is_named(tmp_path, jobs, capsys, kind, flags, cause):
    assert cause in refused(capsys, *jobs[kind], *flags, "--out", tmp_path / "out")
