"""The ways to spell a command line."""

import re
from pathlib import Path

import pytest
from commands import metrics, summary
from released.surface import COMMANDS, attempt, copy_here, python, refusal, run

import nanotrain

PRETRAIN = "pretrain --model shape.json --seq-len 16 --out run"
LORA_RECIPE = """
model = "finished/pretrain/final"
data = "examples.jsonl"
eval-data = "examples.jsonl"
lora = true
lora-rank = 2
lora-targets = ["q_proj"]
track = ["tensorboard"]
steps = 1
batch-size = 4
lr = 0.125
seq-len = 100
sample-prompt = "The cat"
"""


@pytest.fixture(autouse=True)
def among_small_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_here("0.1")
    Path("lora.toml").write_text(LORA_RECIPE)
    Path("more.txt").write_text(Path("text.txt").read_text().upper())


def words_in(text):
    return set(re.findall(r"[\w-]+", text))


def assert_settings(line, **expected):
    run(line)
    settings = summary(Path("run"))["settings"]
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize("line", ["", "help", "-h", "--help"])
def test_the_commands_are_listed(line):
    assert set(COMMANDS) <= words_in(run(line).out)


def test_an_unknown_command_is_refused():
    assert "pretrain" in refusal("pretrian")


def test_the_version_is_printed():
    assert run("--version").out == f"nanotrain {nanotrain.__version__}\n"
    assert python("-m", "nanotrain", "--version").out == f"nanotrain {nanotrain.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_is_a_module_too(command):
    helped = python("-m", f"nanotrain.{command}", "--help")
    assert helped.status == 0 and words_in(helped.out) >= {command, "--out" if command == "compare" else "--model"}
    assert python("-m", f"nanotrain.{command}", "--no-such-flag").status == 2


def test_the_package_exits_with_the_commands_status():
    refused = python("-m", "nanotrain", "pretrain", "--recipe", "absent.toml")
    assert refused.status == 2 and "absent.toml" in refused.err


def test_underscores_and_equals_signs():
    assert_settings(
        f"{PRETRAIN} --data=text.txt --steps=1 --batch_size 3 --grad_accum=2 --stop_after-minutes 9 "
        "--parse_special_tokens --no_compile --sample_prompt=a_b=c",
        data=["text.txt"],
        steps=1,
        batch_size=3,
        grad_accum=2,
        stop_after_minutes=9,
        parse_special_tokens=True,
        compile=False,
        sample_prompt="a_b=c",
    )


def test_the_last_of_a_repeated_flag_wins():
    assert_settings(
        f"{PRETRAIN} --data text.txt --steps 3 --steps 1 --lr 0.5 --lr=.25 --betas 0.1 0.2 --betas 0.3 0.4 "
        "--dry-run --no-dry-run --no-recompute --recompute --pass-tokens 64 --pass_tokens 32",
        steps=1,
        lr=0.25,
        betas=[0.3, 0.4],
        recompute=True,
        pass_tokens=32,
    )


@pytest.mark.parametrize("flag", ["--data text.txt", "--eval-data text.txt", "--lora-targets q_proj", "--track wandb"])
def test_a_repeated_list_is_not_cut_short_in_silence(flag):
    assert flag.split()[0] in refusal(f"finetune {flag} {flag}")


@pytest.mark.parametrize(
    "flags, tokens, data_tokens",
    [
        ("--tokens 1k --data-tokens 2M", 1000, 2_000_000),
        ("--tokens 1e3 --data_tokens=1.5B", 1000, 1_500_000_000),
        ("--tokens=0.5K --data-tokens 1_000_000", 500, 1_000_000),
    ],
)
def test_counts_of_tokens_may_be_short(flags, tokens, data_tokens):
    assert_settings(f"{PRETRAIN} --data text.txt {flags}", tokens=tokens, data_tokens=data_tokens)


def test_several_values_follow_one_flag():
    assert_settings(
        f"{PRETRAIN} --data text.txt@3 more.txt@1 --eval-data=text.txt more.txt --betas=0.5 0.75 --steps 1",
        data=["text.txt@3", "more.txt@1"],
        eval_data=["text.txt", "more.txt"],
        betas=[0.5, 0.75],
    )


def test_lora_targets_are_split_at_spaces_and_commas():
    assert_settings(
        "finetune --recipe lora.toml --track --lora-targets v_proj k_proj,o_proj --out run",
        lora_targets=["k_proj", "o_proj", "v_proj"],
    )


def test_an_empty_list_clears_the_recipes():
    assert_settings(
        "finetune --recipe lora.toml --eval-data --lora-targets --out run --track",
        eval_data=[],
        lora_targets=["down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj"],
        track=[],
    )


def test_no_lora_sets_the_recipes_lora_aside():
    assert_settings("finetune --recipe lora.toml --track --no_lora --out run", lora=False, lora_rank=None)
    assert Path("run/final/model.safetensors").is_file()


def test_none_undoes_what_the_recipe_says():
    assert_settings(
        "finetune --recipe lora.toml --track --out run --sample-prompt None --lr None --lora-rank=None --seq-len None "
        "--steps None",
        sample_prompt=None,
        optimizer="muon",
        lr=2e-3,
        lora_rank=16,
        seq_len=128,
        steps=None,
    )
    assert len(metrics(Path("run"))) == 2  # without a length, it is one epoch


def test_none_is_a_name_where_a_flag_is_not_optional():
    assert "None" in refusal("evaluate --model finished/lora --data None")
    assert "None" in refusal("evaluate --model finished/lora --data examples.jsonl --template None")


@pytest.mark.parametrize(
    "flag, value",
    [
        ("--sample-prompt '- a list'", "- a list"),
        ("--sample-prompt -5", "-5"),
        ("--sample-prompt=--help", "--help"),
    ],
)
def test_a_value_may_start_with_a_hyphen(flag, value):
    assert_settings(f"{PRETRAIN} --data text.txt {flag} --steps 1", sample_prompt=value)


@pytest.mark.parametrize("flag", ["--prompt -", "--prompt '--- a rule'", "--prompt=-x", "--prompt=--top-k"])
def test_a_prompt_may_start_with_a_hyphen(flag):
    prompt = flag[len("--prompt ") :].strip("'")
    expected = nanotrain.generate("finished/pretrain", prompt, max_new_tokens=4)
    assert run(f"generate --model finished/pretrain {flag} --max-new-tokens 4").out == expected + "\n"


@pytest.mark.parametrize("flags", ["--ste 1", "--steps", "--steps many", "--betas 0.9", "--schedule other", "stray"])
def test_a_wrong_line_has_status_2(flags):
    outcome = attempt(f"{PRETRAIN} {flags} --data text.txt")
    assert outcome.status == 2 and outcome.err
    assert not Path("run").exists()
