"""finetune, with generate, evaluate and export."""

import json
import math
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from commands import SAMPLES, metrics, refused, run, sentences, summary, weights, write_rows, write_text
from shared_data import real_model, shared
from stock_templates import STOCK
from tiny import load_theirs

EIGHT = list(
    zip(
        sentences(8, 3),
        ["The cat", "A dog ran", "Red", "Old hill", "A mat", "The dog", "Under", "A cat sat"],
        strict=True,
    )
)


def printed(capsys, command, *arguments):
    capsys.readouterr()
    run(command, *arguments)
    return capsys.readouterr().out


def evaluated(capsys, *arguments):
    return json.loads(printed(capsys, "evaluate", *arguments, "--json"))


def their_response_loss(model, tokenizer, path):
    losses = []
    for row in map(json.loads, path.read_text().splitlines()):
        prompt = tokenizer(f"### Instruction:\n{row['instruction']}\n\n### Response:\n").input_ids
        response = [*tokenizer(row["response"]).input_ids, tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        losses += F.cross_entropy(logits, torch.tensor(response), reduction="none").tolist()
    return sum(losses) / len(losses), len(losses)


@pytest.mark.parametrize("lora", ["--lora", "--no-lora"])
def test_the_result_has_the_same_loss_in_peft_here_and_merged(tmp_path, base_model, finetuning, capsys, lora):
    out, data = tmp_path / "out", finetuning[3]
    run("finetune", *[flag for flag in finetuning if flag != "--lora"], lora, "--lr", 3e-3, "--out", out)
    theirs = (
        peft.AutoPeftModelForCausalLM.from_pretrained(out / "final") if lora == "--lora" else load_theirs(out / "final")
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "final")
    loss, tokens = their_response_loss(theirs, tokenizer, data)
    assert loss < their_response_loss(load_theirs(base_model), tokenizer, data)[0] - 0.05
    result = evaluated(capsys, "--model", out, "--data", data, "--precision", "fp32")
    assert (result["loss"], result["tokens"]) == (pytest.approx(loss, abs=1e-4), tokens)
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-3) and "bits_per_byte" not in result
    run("export", "--model", out, "--merge")
    assert their_response_loss(load_theirs(out / "merged"), tokenizer, data)[0] == pytest.approx(loss, abs=1e-4)
    assert "exists already" in refused(capsys, "export", "--model", out, "--merge")


@pytest.mark.parametrize("template", ["instruction", STOCK / "smollm2.jinja"], ids=["end is pad", "end never seen"])
def test_a_model_overfitted_on_eight_rows_stops(tmp_path, base_model, capsys, template):
    data, out = write_rows(tmp_path / "a.jsonl", [{"prompt": p, "completion": c} for p, c in EIGHT]), tmp_path / "out"
    flags = ["--lora", "--lora-dropout", 0, "--steps", 250, "--lr", 5e-3, "--template", template]
    run("finetune", "--model", base_model, "--data", data, *flags, "--out", out)
    assert any("trainable_tokens" in name for name in weights(out / "final")) == (template != "instruction")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "final")
    theirs = peft.PeftModel.from_pretrained(load_theirs(base_model), out / "final")
    assert tokenizer.pad_token == tokenizer.eos_token
    end = "<|endoftext|>" if template == "instruction" else "<|im_end|>"
    for prompt, response in EIGHT:
        assert (
            printed(capsys, "generate", "--model", out, "--prompt", prompt, "--max-new-tokens", 50) == response + "\n"
        )
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        config = transformers.GenerationConfig.from_pretrained(out / "final", max_new_tokens=50)
        assert (
            tokenizer.decode(theirs.generate(**inputs, generation_config=config)[0, inputs.input_ids.shape[1] :])
            == response + end
        )


def test_the_best_checkpoint_is_the_result_and_is_never_pruned(tmp_path, finetuning):
    out = tmp_path / "out"
    flags = ["--steps", 120, "--eval-fraction", 0.3, "--eval-every", 10, "--save-every", 10, "--keep", 2]
    run("finetune", *finetuning, *flags, "--out", out)
    best = min((line for line in metrics(out) if line["eval_loss"]), key=lambda line: line["eval_loss"])
    assert best["step"] < 110 and best["eval_loss"] < summary(out)["initial_eval_loss"]
    assert {path.name for path in (out / "checkpoints").iterdir()} == {f"step-{n}" for n in (best["step"], 110, 120)}
    torch.testing.assert_close(
        weights(out / "final"), weights(out / f"checkpoints/step-{best['step']}"), atol=0, rtol=0
    )
    assert (summary(out)["result_step"], summary(out)["train_rows"], summary(out)["eval_rows"]) == (best["step"], 17, 7)
    assert f"- Step of these weights: {best['step']}\n" in (out / "final/README.md").read_text()


def test_training_goes_on_from_an_adapter(tmp_path, finetuning, capsys):
    first, second, both = tmp_path / "first", tmp_path / "second", ["--eval-data", finetuning[3]]
    run("finetune", *finetuning, *both, "--lora-rank", 4, "--lora-targets", "q_proj", "down_proj", "--out", first)
    run("finetune", *finetuning, *both, "--model", first, "--out", second)
    assert summary(second)["initial_eval_loss"] == pytest.approx(summary(first)["best_eval_loss"], abs=1e-6)
    assert weights(second / "final").keys() == weights(first / "final").keys()
    message = refused(capsys, "finetune", *finetuning, "--model", first, "--lora-rank", 8, "--out", tmp_path / "third")
    assert "--lora-rank 4" in message
    assert "Add --merge" in refused(capsys, "export", "--model", first)


def test_an_adapter_goes_on_with_the_dropout_that_is_given(tmp_path, finetuning):
    run("finetune", *finetuning, "--lora-dropout", 0.5, "--out", tmp_path / "first")
    every_row = ["--eval-data", finetuning[3], "--batch-size", 24, "--steps", 1, "--lr", 1e-6, "--precision", "fp32"]
    out = tmp_path / "second"
    run("finetune", *finetuning, *every_row, "--model", tmp_path / "first", "--lora-dropout", 0, "--out", out)
    assert metrics(out)[0]["loss"] == pytest.approx(summary(out)["initial_eval_loss"], rel=1e-5)


def test_the_seed_decides_the_held_out_rows_and_the_adapters_start(tmp_path, finetuning):
    outs = [tmp_path / "0", tmp_path / "1"]
    for out in outs:
        run("finetune", *finetuning, "--steps", 1, "--eval-fraction", 0.3, "--seed", out.name, "--out", out)
    assert summary(outs[0])["initial_eval_loss"] != pytest.approx(summary(outs[1])["initial_eval_loss"], rel=1e-4)
    first, second = (weights(out / "final") for out in outs)  # B starts at 0, so the first step gives A no gradient
    assert not any(torch.allclose(first[name], second[name]) for name in first if "lora_A" in name)


@pytest.mark.parametrize(
    "flags,message",
    [
        (
            "--lora --lora-targets q_proj c_attn",
            "c_attn matches no linear layer in this model's blocks. They are: q_proj",
        ),
        ("--lora-rank 8", "Add --lora"),
        ("--seq-len 257", "more than the 256 positions"),
        ("--template missing.jinja", "no template missing.jinja"),
        ("--template chat", "has no chat template"),
        ("--response-column reply", "columns found are: instruction, response"),
        ("--model ./nowhere/at/all", "no folder"),
        ("--recipe qwen2-19m", "one for nanotrain.pretrain"),
    ],
)
def test_mistakes_get_one_message(tmp_path, finetuning, capsys, flags, message):
    assert message in refused(capsys, "finetune", *finetuning[:4], *flags.split(), "--out", tmp_path / "out")


def test_a_dry_run_needs_no_weights_and_marks_what_is_scored(tmp_path, base_model, capsys):
    for path in base_model.glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    rows = [{"prompt": "Hi", "completion": "Yes"}] * 2 + [{"prompt": None, "completion": ""}]
    run("finetune", "--model", tmp_path, "--data", write_rows(tmp_path / "a.jsonl", rows), "--dry-run")
    report = capsys.readouterr().err
    for part in (
        "3 rows of prompt/completion",
        "1 row(s) dropped",
        "1 row(s) repeat",
        "1 row(s) have an empty prompt",
        "Response:\n[[Yes<|endoftext|>]]",
    ):
        assert part in report


def test_text_is_scored_whole_in_windows(tmp_path, base_model, capsys):
    text = "The café " + " ".join(sentences(40, 7))
    (tmp_path / "a.txt").write_text(text)
    result = evaluated(
        capsys, "--model", base_model, "--data", tmp_path / "a.txt", "--seq-len", 50, "--precision", "fp32"
    )
    model, tokenizer = load_theirs(base_model), transformers.AutoTokenizer.from_pretrained(base_model)
    ids = torch.tensor([*tokenizer(text).input_ids, tokenizer.eos_token_id])
    logits = torch.cat([model(window[None]).logits[0] for window in ids[:-1].split(50)])
    bits = F.cross_entropy(logits, ids[1:], reduction="sum").item() / math.log(2)
    assert result["tokens"] == len(ids) - 1
    assert result["bits_per_byte"] == pytest.approx(bits / len(tokenizer.decode(ids[1:-1]).encode()), rel=1e-4)


def test_generate_continues_text_as_transformers_does_and_samples_by_seed(base_model, capsys):
    tokenizer, flags = (
        transformers.AutoTokenizer.from_pretrained(base_model),
        ["--model", base_model, "--max-new-tokens", 20],
    )
    inputs = tokenizer("The cat", return_tensors="pt")
    expected = tokenizer.decode(load_theirs(base_model).generate(**inputs, max_new_tokens=20)[0])
    assert (
        "The cat" + printed(capsys, "generate", *flags, "--prompt", "The cat", "--precision", "fp32") == expected + "\n"
    )
    texts = [printed(capsys, "generate", *flags, "--prompt", "", "--temperature", 1, "--seed", n) for n in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert "Shorten it" in refused(capsys, "generate", *flags, "--prompt", "x" * 300)


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
def test_every_sample_trains(tmp_path, base_model, name):
    model, out = shutil.copytree(base_model, tmp_path / "model"), tmp_path / "run"
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1024}))  # for tool lists
    template = ["--template", STOCK / "qwen2_5.jinja"] if name == "tool_calls.jsonl" else []
    run("finetune", "--model", model, "--data", SAMPLES / name, *template, "--out", out)
    assert summary(out)["rows_dropped"] == 0 and summary(out)["final_loss"] > 0


@pytest.mark.parametrize(
    "name", ["EleutherAI/pythia-70m", pytest.param("EleutherAI/pythia-410m", marks=pytest.mark.slow)]
)
def test_pythia_is_as_good_in_bf16_as_in_fp32(tmp_path, capsys, name):
    real_model(name)
    rows = shared("finetune/databricks-dolly-15k.jsonl").read_text().split("\n")[:12]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    exact, rounded = (
        evaluated(capsys, "--model", name, "--data", tmp_path / "a.jsonl", "--precision", p) for p in ("fp32", "bf16")
    )
    assert 0 < abs(exact["loss"] - rounded["loss"]) < 0.01


@pytest.mark.slow
def test_lora_alone_teaches_the_built_in_format(tmp_path, capsys):
    real_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    run("finetune", "--lora", "--out", tmp_path)
    before, after = capsys.readouterr().err.split("After training:")
    assert "Short answer:" not in before and "Short answer:" in after and "Reason:" in after


def test_a_text_file_is_trained_on_whole(tmp_path, base_model):
    text, out = write_text(tmp_path / "a.txt", 30), tmp_path / "out"
    run("finetune", "--model", base_model, "--data", text, "--seq-len", 32, "--eval-fraction", 0, "--out", out)
    assert summary(out)["tokens"] == len(
        transformers.AutoTokenizer.from_pretrained(base_model).encode(text.read_text())
    )


def test_columns_that_are_not_used_are_named(tmp_path, base_model, capsys):
    rows = write_rows(tmp_path / "a.jsonl", [{"question": "Which?", "author": "A", "answer": 1, "hint": ""}])
    run("finetune", "--model", base_model, "--data", rows, "--prompt-column", "question", "--dry-run")
    assert "question/answer; not used: author\n" in capsys.readouterr().err
    flags = ["--model", base_model, "--prompt-column", "answer", "--dry-run", "--data"]
    assert "both prompt and response" in refused(capsys, "finetune", *flags, rows)
    assert "read as plain text" in refused(capsys, "finetune", *flags, SAMPLES / "sample.txt")
