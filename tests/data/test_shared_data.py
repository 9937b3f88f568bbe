"""Real public files, as they come."""

import pytest
from commands import run, summary, write_shape
from shared_data import real_model, shared
from stock_templates import STOCK

PRETRAINING = {  # documents
    "books": 7,
    "c4_demo.jsonl": 290,
    "frankenstein.txt": 1,
    "ntrex_urd.txt": 1,
    "ntrex_zho-CN.txt": 1,
    "tinystories_sample.txt": 2316,
    "wiki.test.raw": 1,
}
FINE_TUNING = {  # rows
    "alpaca_identity.json": 91,
    "databricks-dolly-15k.jsonl": 15011,
    "guanaco_style_oasst1.jsonl": 792,
    "openai_drone_training.jsonl": 103,
    "openai_toy_chat_fine_tuning.jsonl": 5,
    "prompt_completion_valid.jsonl": 144,
    "sharegpt_dummy_conversation.json": 500,
    "truthfulqa.csv": 817,
}
FLAGS = {
    "guanaco_style_oasst1.jsonl": ["--seq-len", 2240],
    "truthfulqa.csv": ["--response-column", "Best Answer"],
    "openai_drone_training.jsonl": ["--template", STOCK / "qwen2_5.jinja", "--seq-len", 2048],
}


@pytest.mark.parametrize("name", PRETRAINING)
@pytest.mark.one_in(3)
def test_pretraining(tmp_path, name):
    flags = ["--data", shared(f"pretrain/{name}"), "--steps", 1, "--eval-fraction", 0, "--out", tmp_path / "run"]
    if name != "c4_demo.jsonl":  # the default model's step takes seconds, whatever its text
        flags += ["--model", write_shape(tmp_path / "shape.json"), "--seq-len", 32, "--batch-size", 4]
    run("pretrain", *flags)
    found = summary(tmp_path / "run")
    assert found["sources"][0]["documents"] == PRETRAINING[name] and found["final_loss"] > 0


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * ("dolly" in n)) for n in FINE_TUNING])
def test_fine_tuning(capsys, name):
    model = real_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    run("finetune", "--lora", "--model", model, "--data", shared(f"finetune/{name}"), *FLAGS.get(name, []), "--dry-run")
    printed = capsys.readouterr().err
    assert (
        f"{name}: {FINE_TUNING[name]:,} rows of" in printed and "<|im_end|>]]" in printed and "dropped" not in printed
    )
