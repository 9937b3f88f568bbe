"""LoRA trains the rows of tokens that the model never learned, and no others."""

import json
import shutil
import tracemalloc
from array import array
from types import SimpleNamespace

import pytest
import torch
import transformers
from commands import assert_same_run, refused, run, write_rows
from shared_data import real_model
from tiny import load_theirs

from nanotrain.formats.hf import untrained_tokens
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.train import machine

ROWS = [{"prompt": "The cat sat", "completion": "<yes>"}, {"prompt": "A dog ran", "completion": "<no>"}]


def with_tokens(base, folder, mean_resizing=True, special=False, end=None):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(base), load_theirs(base)
    tokenizer.add_tokens(["<yes>", "<no>", "<unused>"], special_tokens=special)
    if end:  # as TRL's setup_chat_format does, which leaves no trace but in the weights
        tokenizer.add_special_tokens({"eos_token": end})
        tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
        tokenizer.chat_template += "{{ 'assistant:' if add_generation_prompt }}"
        model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.resize_token_embeddings(len(tokenizer), mean_resizing=mean_resizing)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def flags_for(tmp_path, steps):
    data = write_rows(tmp_path / "a.jsonl", ROWS)
    return ["--model", tmp_path / "model", "--data", data, "--lora", "--lr", 0.01, "--batch-size", 2, "--steps", steps]


def trained_rows(out):
    return json.loads((out / "final/adapter_config.json").read_text()).get("trainable_token_indices")


@pytest.mark.parametrize(
    "mean_resizing,special,end", [(False, True, None), (True, False, "<e>"), (False, False, "<e>")]
)
def test_added_tokens_are_produced(tmp_path, base_model, capsys, mean_resizing, special, end):
    tokenizer, out = with_tokens(base_model, tmp_path / "model", mean_resizing, special, end), tmp_path / "out"
    flags = [*flags_for(tmp_path, 120), "--lr", 3e-3]  # at 0.01, one seed in four never tells the two prompts apart
    run("finetune", *flags, *["--parse-special-tokens"] * special, "--out", out)
    ids = tokenizer.convert_tokens_to_ids(["<yes>", "<no>", *[end] * bool(end)])
    assert trained_rows(out) == {"embed_tokens": ids, "lm_head": ids}
    for row in ROWS:
        capsys.readouterr()
        run("generate", "--model", out, "--prompt", row["prompt"])
        assert capsys.readouterr().out == row["completion"] + "\n"


def test_finding_the_used_tokens_takes_less_than_a_byte_for_each():
    tokens = array("I", [7]) * 20_000_000 + array("I", [299])
    tracemalloc.start()
    try:
        used = untrained_tokens.used_in([SimpleNamespace(tokens=tokens), SimpleNamespace(tokens=array("I"))], 300)
        assert used == {7, 299} and tracemalloc.get_traced_memory()[1] < len(tokens)
    finally:
        tracemalloc.stop()


def test_a_dry_run_and_a_model_that_cannot_fit_need_no_weights(tmp_path, base_model, capsys, monkeypatch):
    with_tokens(base_model, tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    run("finetune", *flags_for(tmp_path, 1), "--dry-run")
    assert "<yes> <no>" in capsys.readouterr().err
    monkeypatch.setattr(machine, "free_memory", lambda device: 1000)
    assert "of memory" in refused(capsys, "finetune", *flags_for(tmp_path, 1), "--out", tmp_path / "out")


@pytest.mark.parametrize("began_frozen", [False, True])
def test_a_run_resumes_with_the_rows_that_it_began_with(tmp_path, base_model, capsys, monkeypatch, began_frozen):
    with_tokens(base_model, tmp_path / "model", end="<e>")
    flags, whole, out = flags_for(tmp_path, 3), tmp_path / "whole", tmp_path / "out"
    with monkeypatch.context() as patch:
        for witness in ("by_rows", "by_tokenizer") if began_frozen else ():  # as release 0.3 decided here
            patch.setattr(untrained_tokens, witness, lambda *arguments: set())
        run("finetune", *flags, "--out", whole)
        run("finetune", *flags, "--out", out, "--stop-after-minutes", 1e-9)
    run("finetune", *flags, "--out", out)
    assert ("frozen" in capsys.readouterr().err) == began_frozen == (not trained_rows(out))
    assert_same_run(out, whole)


@pytest.mark.parametrize(
    "name,used,expected",
    [
        ("HuggingFaceTB/SmolLM2-135M", [*range(3), *range(17, 49152)], {1, 2}),  # it never saw ChatML's tokens
        ("HuggingFaceTB/SmolLM2-135M-Instruct", [*range(3), *range(17, 49152)], set()),
        ("EleutherAI/pythia-70m", [0, *range(2, 50277)], set()),  # its added tokens are runs of spaces
    ],
)
def test_real_models_know_their_ordinary_tokens(name, used, expected):
    start = Pretrained(str(real_model(name)))
    table, init_std = start.stored_table("embedding"), start.spec.config.init_std
    assert untrained_tokens.by_rows(table, start.tokenizer, set(used), init_std) == expected
    assert untrained_tokens.by_tokenizer(start, start.template("auto"), set(used), expected) == expected


@pytest.mark.parametrize("rows", ["spare", "mean", "random"])
def test_a_new_row_of_a_real_model_is_told_by_its_values(tmp_path, rows):
    path = real_model("EleutherAI/pythia-70m")
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.add_special_tokens({"eos_token": "<e>"})
    tokenizer.save_pretrained(tmp_path)
    shutil.copy(path / "config.json", tmp_path)
    table, new = Pretrained(str(path)).stored_table("embedding").clone(), tokenizer.eos_token_id
    if rows != "spare":
        table = table[: new + 1]
        table[new] = table[:new].float().mean(0) if rows == "mean" else torch.randn(512) * 0.02
    assert untrained_tokens.by_rows(table, Pretrained(str(tmp_path)).tokenizer, set(range(2, new + 1)), 0.02) == {new}
