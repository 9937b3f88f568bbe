"""Under templates that think, training, checking, generating and transformers agree on answers known by heart."""

import asyncio
import json

import pytest
import torch
import transformers
from stock_templates import SOURCES, tokenizer_for_all
from tiny import config_of

import nanotrain
from nanotrain.formats.hf.pretrained import Pretrained

TOKENIZER = tokenizer_for_all()
ANSWERS = {"The cat": "red", "The dog": "old 7"}


def by_heart(folder, name, reasoning=None):
    config = config_of("llama", vocab_size=TOKENIZER.size, eos_token_id=TOKENIZER.end, initializer_range=0.02)
    config.max_position_embeddings = 512
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "base")
    TOKENIZER.save(folder / "base", chat_template=SOURCES[name])
    rows = [{"prompt": prompt, "response": text, "reasoning_content": reasoning} for prompt, text in ANSWERS.items()]
    done = nanotrain.finetune(rows, eval_data=rows, model=folder / "base", steps=80, lr=5e-3, out=folder / "run")
    assert done.summary["best_eval_accuracy"] == 1
    return done, rows


@pytest.mark.parametrize(
    "name, reasoning",
    [
        ("qwen3_5_think", None),
        ("olmo3_think", None),
        ("gemma4_v10", None),
        ("gemma4_v10", "a mat"),
        ("qwen3_5_nothink", "a mat"),
    ],
)
def test_what_was_learned_is_found(tmp_path, name, reasoning):
    done, rows = by_heart(tmp_path, name, reasoning)
    assert nanotrain.evaluate(done, rows, answers=True)["accuracy"] == 1
    model = nanotrain.load(done)
    assert model.generate_all(ANSWERS.keys()) == list(map(model.generate, ANSWERS))
    if not reasoning:
        assert model.generate_all(ANSWERS.keys()) == list(ANSWERS.values())
        assert model.generate("The dog", choices=list(ANSWERS.values())) == "old 7"
    else:
        with pytest.raises(nanotrain.UserError, match="reason first"):
            model.generate("The dog", choices=list(ANSWERS.values()))

    tokenizer, start = transformers.AutoTokenizer.from_pretrained(done.final), Pretrained(str(done.final))
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "The dog"}], add_generation_prompt=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(done.final)
    written = theirs.generate(torch.tensor([ids["input_ids"]]), max_new_tokens=40)[0, len(ids["input_ids"]) : -1]
    text = start.tokenizer.decode(written.tolist())
    assert text.endswith("old 7") and (reasoning or "") in text and (reasoning or "olmo" in name or text == "old 7")


def first_rewards(done, rows, out, **settings):
    settings |= {"steps": 2, "group_size": 2, "temperature": 0.01, "lora": True, "lr": 1e-9}
    nanotrain.finetune(rows, model=done, out=out, **settings)
    return json.loads((out / "completions.jsonl").read_text().splitlines()[0])["rewards"]


def test_a_thought_that_the_prompt_opened_must_be_closed(tmp_path):
    done, _ = by_heart(tmp_path, "qwen3_5_think", "7 on a mat and a hill")
    pairs = [{"prompt": "The dog", "chosen": "old 7", "rejected": "red"}]
    done = nanotrain.finetune(pairs, model=done, steps=1, lr=1e-9, out=tmp_path / "dpo")  # which leaves it thinking
    rows = [{"prompt": "The dog", "answer": "7"}]
    assert first_rewards(done, rows, tmp_path / "a", reward="final_number", max_new_tokens=3) == {"final_number": 0}
    assert first_rewards(done, rows, tmp_path / "b", reward="final_number", max_new_tokens=40) == {"final_number": 1}


def test_an_async_reward_keeps_its_loop_and_sees_no_special_tokens(tmp_path):
    done, _ = by_heart(tmp_path, "gemma4_v10", "a mat")
    tokenizer, loops = transformers.AutoTokenizer.from_pretrained(done.final), []

    async def judge(completions, completion_ids):
        loops.append(asyncio.get_running_loop())
        assert completions == tokenizer.batch_decode(completion_ids, skip_special_tokens=True)  # as in TRL
        return [1] * len(completions)

    rows = [{"prompt": "The cat", "answer": "red"}]
    found = first_rewards(done, rows, tmp_path / "a", reward=[judge, "exact_match"], max_new_tokens=40)
    assert found == {"judge": 1, "exact_match": 1} and len(loops) == 2 and loops[0] is loops[1]
