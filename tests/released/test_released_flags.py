"""Every flag that a release had is still taken, and so is every way to spell it."""

import re
import runpy
import sys
import tomllib
from pathlib import Path

import pytest
from commands import metrics, summary
from released.surface import COMMANDS, ROOT, attempt, call, copy_here, python, refusal, run

import nanotrain

FLAGS = tomllib.loads(Path(__file__).with_name("flags.toml").read_text())
BENCHMARKS = ("step_time", "time_to_loss", "finetune_time", "sharing_time", "decode_rate")
BENCHMARKS += ("objective_time", "reward_runs", "library_time", "gguf_accuracy")
# These are refused once the flags have been read, because a file is missing. Nothing is trained or uploaded.
DOOMED = {
    "pretrain": "--recipe absent.toml",
    "finetune": "--recipe absent.toml",
    "prepare": "--recipe absent.toml",
    "generate": "--model ./absent",
    "evaluate": "--model ./absent",
    "export": "--model ./absent",
    "compare": "absent",
}
# What a flag is refused without.
COMPANIONS = {
    "--public": "--push owner/name",
    "--dtype q8_0": "--gguf",
    "--dtype q4_1": "--gguf",
    "--top-k 2": "--temperature 0.5",
    "--top-p 0.9": "--temperature 0.5",
}
_WITH_ROWS = "--data text.txt --out a.csv"
OWN_COMPANIONS = {
    "evaluate": {"--max-new-tokens 2": "--answers"},
    "export": dict.fromkeys(FLAGS["0.8"]["commands"]["export"][1:], "--data text.txt"),
    "generate": {
        "--data text.txt": "--out a.csv",
        "--out a.csv": "--data text.txt",
        **dict.fromkeys(["--encoding cp1252", "--overwrite", "--prompt-column text"], _WITH_ROWS),
    },
}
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


def released(table, name):
    """Each flag with each of its values, from all releases."""
    found = set()
    for release in FLAGS.values():
        for entry in release[table].get(name, []):
            flag, _, values = entry.partition(" ")
            found |= {f"{flag} {value}".strip() for value in values.split("|")}
    return sorted(found)


def words_in(text):
    return set(re.findall(r"[\w-]+", text))


def doomed(command, flags=""):
    data = "--data text.txt" if command == "evaluate" and "--data" not in flags else ""
    return f"{command} {flags} {data} {DOOMED[command]}"


def assert_settings(line, **expected):
    run(line)
    settings = summary(Path("run"))["settings"]
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize("command", COMMANDS)
def test_every_released_flag_is_taken(command):
    usual = refusal(doomed(command))
    assert "absent" in usual
    # A wrong flag is found first, so the usual message shows that a flag was right.
    assert refusal(doomed(command, "--no-such-flag")) != usual

    flags = released("commands", command)
    nones = [flag for flag in flags if flag.endswith(" None")]
    not_taken, companions = {}, COMPANIONS | OWN_COMPANIONS.get(command, {})
    for flag in [*sorted(set(flags) - set(nones)), " ".join(nones)]:
        message = refusal(doomed(command, f"{flag} {companions.get(flag, '')}"))
        is_for_a_gpu = flag == "--precision fp16" and "GPU" in message
        if message != usual and not is_for_a_gpu:
            not_taken[flag] = message
    assert not_taken == {}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_released_flag(command):
    shown = run(f"{command} --help").out
    flags = {flag.split()[0] for flag in released("commands", command) if not flag.startswith("--no-")}
    assert flags <= words_in(shown)
    assert run(f"{command} -h").out == shown
    assert run(f"help {command}").out == shown
    assert run(f"{command} --model absent --help").out == shown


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


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_lists_every_released_flag(name, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # a script adds to it
    script = str(ROOT / "bench" / f"{name}.py")
    helped = call(lambda: runpy.run_path(script, run_name="__main__"), [script, "--help"])
    assert helped.status == 0
    assert words_in(" ".join(released("benchmarks", name))) <= words_in(helped.out)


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
    assert flag.split()[0] in refusal(doomed("finetune", f"{flag} {flag}"))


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
    assert refusal(doomed("pretrain", "--track tensorboard wandb")) == refusal(doomed("pretrain"))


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
        lr=1e-3,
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
