import random

import pytest
import torch
import transformers
from tiny import generate, load_ours, random_model
from tokenizer_kinds import byte_level, sentencepiece_like

from nanotrain.inference.sampling import Sampler


@pytest.mark.parametrize("variant", ["llama3", "qwen3", "gpt_neox", "phi"])
def test_greedy_generation_matches_transformers(tmp_path, variant):
    theirs, prompt = random_model(variant, eos_token_id=None), [5, 9, 200, 17]
    theirs.save_pretrained(tmp_path)
    model = load_ours(tmp_path)[0]
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=25, do_sample=False)[0, 4:].tolist()
    assert list(generate(model, prompt, 25, (), Sampler(), 301)) == expected
    stop = {expected[20], expected[7]}
    assert list(generate(model, prompt, 25, stop, Sampler(), 301)) == expected[: min(map(expected.index, stop))]


def test_rows_that_only_pad_the_head_are_never_chosen(tmp_path):
    theirs, prompt = random_model("llama", eos_token_id=None), [5, 9, 17]
    theirs.save_pretrained(tmp_path)
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=12, suppress_tokens=list(range(50, 301)))
    assert list(generate(load_ours(tmp_path)[0], prompt, 12, (), Sampler(), 50)) == expected[0, 3:].tolist()


def test_sampling_filters_match_transformers():
    logits = torch.randn(1, 200) * 3
    filters = [
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(30),
        transformers.TopPLogitsWarper(0.8),
    ]
    expected = transformers.LogitsProcessorList(filters)(None, logits).softmax(1)[0]
    torch.testing.assert_close(Sampler(0.7, 30, 0.8).probabilities(logits[0]).float(), expected)


@pytest.mark.parametrize("kind", ["byte level", "prepend", "metaspace"])
def test_streamed_text_comes_in_whole_characters_and_adds_up_to_the_decoded_text(kind):
    tokenizer = byte_level() if kind == "byte level" else sentencepiece_like(kind)
    for prompt in ("The cat", "", "\u4e2d", "a \ufffd"):
        for text in (" sat on a mat", " \u4e2d\u6587 caf\u00e9 \U0001f600!"):
            opening, added = tokenizer.encode([prompt or "A", text], [True, False])
            pieces = list(tokenizer.decode_stream(opening, added))
            assert "".join(pieces) == text and len(pieces) > 3


@pytest.mark.parametrize("kind", ["byte level", "prepend"])
def test_stray_bytes_cost_a_stream_none_of_its_other_text(kind):
    tokenizer, draw = byte_level() if kind == "byte level" else sentencepiece_like(kind), random.Random(0)
    prompt, word = tokenizer.encode(["The", " cat"], [True, False])
    for _ in range(200):
        noise = [draw.randrange(tokenizer.size) for _ in range(5)]
        text = "".join(tokenizer.decode_stream(prompt, [*word, *noise, *word]))
        assert text.startswith(" cat") and text.endswith(" cat")
    unfinished = tokenizer.encode([" \u4e2d"], [False])[0][:-1]
    assert "".join(tokenizer.decode_stream(prompt, unfinished)).endswith("\ufffd")
