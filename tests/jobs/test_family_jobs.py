"""The commands, from an empty shape to answers, on each kind of layer."""

import json

import pytest
import torch
import transformers
from commands import assert_same_run, metrics, refused, run, summary, write_examples, write_rows, write_text
from tiny import CPU, config_of, load_theirs, packed, random_documents, their_logits

from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained


def pretraining_of(folder, variant, **changes):
    config_of(variant, **changes).to_json_file(folder / "shape.json")
    text = write_text(folder / "text.txt")
    return ["--data", text, "--model", folder / "shape.json", "--seq-len", 64, "--batch-size", 4, "--precision", "fp32"]


@pytest.mark.parametrize("variant", ["gemma4", "olmo3", "gpt2", "lfm2", "qwen3_5"])
@pytest.mark.one_in(4)
def test_it_pretrains_resumes_exactly_takes_lora_on_int8_and_merges(tmp_path, variant):
    arguments = [*pretraining_of(tmp_path, variant), "--steps", 20, "--optimizer", "muon"]
    run("pretrain", *arguments, "--out", tmp_path / "whole")
    run("pretrain", *arguments, "--stop-after-minutes", 1e-9, "--out", tmp_path / "base")
    run("pretrain", *arguments, "--recompute", "--out", tmp_path / "base")
    assert_same_run(tmp_path / "base", tmp_path / "whole")
    assert metrics(tmp_path / "base")[-1]["loss"] < metrics(tmp_path / "base")[0]["loss"] - 1

    data, tuned = write_examples(tmp_path / "examples.jsonl"), tmp_path / "tuned"
    flags = ["--lora", "--base-precision", "int8", "--lr", 0.003, "--steps", 6, "--eval-fraction", 0.2]
    run("finetune", "--model", tmp_path / "base", "--data", data, *flags, "--out", tuned)
    assert summary(tuned)["best_eval_loss"] < summary(tuned)["initial_eval_loss"]
    run("export", "--model", tuned, "--merge")
    ours, documents = Pretrained(str(tuned)).load(CPU, Storage()), random_documents()
    documents = [document % ours.config.vocab_size for document in documents]
    expected = their_logits(load_theirs(tuned / "merged"), documents)
    torch.testing.assert_close(ours.logits(packed(documents)), expected, atol=1e-4, rtol=0)


def test_a_run_does_not_resume_with_another_window(tmp_path, capsys):
    flags = ["--steps", 3, "--out", tmp_path / "out"]
    run("pretrain", *pretraining_of(tmp_path, "mistral"), *flags, "--stop-after-minutes", 1e-9)
    assert "sliding_window" in refused(
        capsys, "pretrain", *pretraining_of(tmp_path, "mistral", sliding_window=9), *flags
    )


@pytest.mark.parametrize("length,shares", [(48, True), (128, False)])
def test_longrope_shares_starts_only_among_short_rows(tmp_path, capsys, length, shares):
    run("pretrain", *pretraining_of(tmp_path, "phi3"), "--steps", 1, "--out", tmp_path / "base")
    flags = ["--data", write_examples(tmp_path / "rows.jsonl"), "--template", "none", "--seq-len", length, "--dry-run"]
    run("finetune", "--model", tmp_path / "base", *flags, "--allow-cuts", "--out", tmp_path / "out")
    assert ("do not share" not in capsys.readouterr().err) == shares


def test_gemmas_image_token_may_lack_a_row(tmp_path, capsys):
    run("pretrain", *pretraining_of(tmp_path, "gemma3"), "--steps", 1, "--out", tmp_path / "base")
    base = tmp_path / "base/final"
    definition = json.loads((base / "tokenizer.json").read_text())
    beyond = {"id": Pretrained(str(base)).spec.config.vocab_size, "content": "<image_soft_token>"}
    definition["model"]["vocab"] |= {
        f"<unused{id_}>": id_ for id_ in range(len(definition["model"]["vocab"]), beyond["id"])
    }
    definition["added_tokens"].append(definition["added_tokens"][0] | beyond)
    (base / "tokenizer.json").write_text(json.dumps(definition))
    data = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"{n} <image_soft_token>", "response": "a"} for n in range(9)]
    )
    flags = ["--lora", "--data", data, "--template", "none", "--parse-special-tokens", "--steps", 1]
    run("finetune", "--model", base, *flags, "--out", tmp_path / "out")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "out/final")
    assert saved.convert_tokens_to_ids("<image_soft_token>") == beyond["id"]


def test_a_template_without_a_system_role_blames_the_flag(tmp_path, finetuning, capsys):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No such role') }}{% endif %}"
        "{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    flags = ["--template", template, "--system", "Be brief.", "--out", tmp_path / "out"]
    assert "--system" in refused(capsys, "finetune", *finetuning, *flags)
