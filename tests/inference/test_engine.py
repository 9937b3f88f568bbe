import math
import random

import numpy as np
import peft
import pytest
import torch
from tiny import CPU, VARIANTS, load_ours, packed, random_model, with_backends

from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.inference import kv_cache
from nanotrain.inference.answers import Choice
from nanotrain.inference.engine import Engine
from nanotrain.inference.guides import Choices
from nanotrain.inference.sampling import Completion, Sampler

VOCABULARY = 301


def uneven_prompts(count=9, seed=0):
    """Some share a start, one is another's start, two are equal, and one is a single token."""
    draw = random.Random(seed)

    def tokens(most):
        return [draw.randrange(1, VOCABULARY) for _ in range(draw.randint(1, most))]

    start = tokens(20) + tokens(20)
    prompts = [(start if number % 2 else []) + tokens(30) for number in range(count - 4)]
    return [*prompts, start, prompts[0], [7], start[:1] + tokens(5) + [3] * 40]


def completed(engine, prompts, most=12, stop=(), sampler=None):
    completions = [Completion(prompt, most, stop, sampler or Sampler()) for prompt in prompts]
    engine.run(completions)
    return [completion.tokens for completion in completions]


@pytest.fixture
def model(tmp_path):
    random_model("llama3").save_pretrained(tmp_path)
    return load_ours(tmp_path)[0]


@with_backends
@pytest.mark.one_in(3)
def test_greedy_answers_equal_those_of_transformers_and_peft_at_any_batch_size(tmp_path, variant, either_backend):
    base = random_model(variant, eos_token_id=None)
    base.save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    theirs.save_pretrained(tmp_path / "adapter")
    prompts, stop = uneven_prompts(), list(range(0, VOCABULARY, 12))
    expected = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": stop, "pad_token_id": 0}
        new = theirs.eval().generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()
        expected.append([token for token in new if token not in stop])
    ours = Pretrained(str(tmp_path / "adapter")).load(CPU, Storage())
    for most_sequences in (1, 2, 5, 128):
        assert completed(Engine(ours, VOCABULARY, most_sequences), prompts, 12, stop) == expected


class Recording(Completion):
    def advance(self, branch, logits):
        self.logits = [*getattr(self, "logits", []), logits]
        return super().advance(branch, logits)


@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_logits_are_those_of_the_whole_sequence(tmp_path, variant):
    random_model(variant).save_pretrained(tmp_path)
    model, start = load_ours(tmp_path)[0], list(range(1, 31))
    requests = [Recording(start + prompt[:20], 9, (), Sampler(1.0)) for prompt in uneven_prompts(5)]
    Engine(model, VOCABULARY, most_sequences=3).run(requests)
    for request in requests:  # each by itself, because LongRoPE goes by the length
        rows = [torch.tensor(request.prompt + request.tokens[: count + 1]) for count in range(9)]
        lasts = torch.tensor([len(row) - 1 for row in rows]).cumsum(0) - 1
        torch.testing.assert_close(torch.stack(request.logits), model.logits(packed(rows))[lasts], atol=1e-4, rtol=0)


def test_a_recurrent_model_shares_the_common_start_and_keeps_to_its_budget(tmp_path):
    random_model("qwen3_5").save_pretrained(tmp_path)
    model, prompts = load_ours(tmp_path)[0], [[*range(1, 41), 50 + number, 7] for number in range(30)]
    budget = 8 * kv_cache.bytes_per_state(model)
    engine = Engine(model, VOCABULARY, cache_bytes=budget)
    assert completed(engine, prompts, 3) == [completed(Engine(model, VOCABULARY), [each], 3)[0] for each in prompts]
    assert engine.computed_tokens == 40 + 30 * (2 + 2)
    assert budget / 2 < sum(table.nbytes for table in engine.cache._tables.values()) <= budget


@pytest.mark.parametrize("variant", ["llama3", "gemma4", "qwen3_5", "gpt2"])
@pytest.mark.parametrize("base_precision", ["int8", "int4"])
def test_a_quantised_base_decodes_as_it_scores(tmp_path, base_precision, variant):
    random_model(variant).save_pretrained(tmp_path)
    model, prompts = load_ours(tmp_path, torch.float32, base_precision)[0], uneven_prompts(12)
    for most_sequences in (1, 3, 7, 128):
        for prompt, new in zip(prompts, completed(Engine(model, VOCABULARY, most_sequences), prompts, 4), strict=True):
            logits = model.logits(packed([torch.tensor(prompt + new)]))[len(prompt) - 1 :]
            shortfall = logits.amax(1) - logits[range(4), new]
            assert shortfall.max() <= (0.05 if base_precision == "int8" else 1e-4)  # int8 rounds its inputs too


def test_a_sample_depends_on_the_seed_and_the_prompt_alone(model):
    prompts, sampler = uneven_prompts(20), Sampler(0.9, 50, 0.95, seed=3)
    together = completed(Engine(model, VOCABULARY), prompts, sampler=sampler)
    assert completed(Engine(model, VOCABULARY, 3), prompts[::-1], sampler=sampler) == together[::-1]
    assert completed(Engine(model, VOCABULARY), prompts[4:5], sampler=sampler) == together[4:5]
    other = completed(Engine(model, VOCABULARY), prompts, sampler=Sampler(0.9, 50, 0.95, seed=4))
    assert all(first != second for first, second in zip(together, other, strict=True))


def test_repeats_of_a_prompt_are_drawn_from_its_distribution_and_share_its_tokens(model):
    prompt, sampler, engine = [5, 9, 200, 17, 3], Sampler(0.5, top_k=4), Engine(model, VOCABULARY)
    completions = [Completion(prompt, 1, (), sampler, repeat) for repeat in range(2000)]
    engine.run(completions)
    counts = torch.bincount(torch.tensor([completion.tokens[0] for completion in completions]), minlength=VOCABULARY)
    wanted = sampler.probabilities(model.logits(packed([torch.tensor([*prompt, 0])]))[-1].detach())
    assert (counts / 2000 - wanted).abs().max() < 0.04  # 3.5 standard deviations
    assert engine.computed_tokens == 4 + 2000


def test_a_common_start_is_computed_once_and_a_finished_sequence_is_replaced_at_once(model):
    start, engine = list(range(1, 101)), Engine(model, VOCABULARY, most_sequences=2)
    completions = [Completion([*start, 200 + number], most, (), Sampler()) for number, most in enumerate([9, 3, 3, 3])]
    assert list(engine.passes(completions)) == [0, 0, 1, 0, 0, 1, 0, 0, 2]
    assert engine.computed_tokens == 100 + 18
    completed(engine, [[*start, 1], [*start, 2]], most=1)
    assert engine.computed_tokens == 100 + 18 + 2


def test_the_cache_keeps_to_its_budget_however_many_prompts_come(model):
    prompts = uneven_prompts(150)
    engine = Engine(model, VOCABULARY, cache_bytes=300 * kv_cache.bytes_per_slot(model))
    assert completed(engine, prompts, 5) == completed(Engine(model, VOCABULARY), prompts, 5)
    assert sum(table.nbytes for table in engine.cache._tables.values()) <= 300 * kv_cache.bytes_per_slot(model)
    assert engine.cache.shared_slots == 0 and len(set(engine.cache._free)) == engine.cache._size
    too_small = Engine(model, VOCABULARY, cache_bytes=1)
    assert completed(too_small, prompts[:5], 5) == completed(engine, prompts[:5], 5)


def test_it_generates_with_weights_that_are_being_trained(model):
    before = completed(Engine(model, VOCABULARY), [[5, 9]], 1)
    batch = packed([torch.tensor([5, 9, (before[0][0] + 1) % VOCABULARY])])
    for _ in range(20):
        model.lm_head.loss(model(batch), batch.targets.tokens, batch.targets.counts)[0].backward()
        torch.optim.SGD(model.parameters(), lr=0.02).step()
        model.zero_grad()
    assert completed(Engine(model, VOCABULARY), [[5, 9]], 1) == [[(before[0][0] + 1) % VOCABULARY]]


@pytest.mark.parametrize(
    "variant,sharpness", [("llama", 0.05), ("llama", 1), ("llama", 8), ("lfm2", 1), ("qwen3_5", 1)]
)
def test_the_choice_has_the_highest_summed_log_probability(tmp_path, variant, sharpness):
    theirs, draw = random_model(variant), random.Random(1)
    theirs.lm_head.weight.data *= sharpness
    theirs.save_pretrained(tmp_path)
    length = (3, 3) if sharpness < 8 else (1, 4)  # where all tokens are about as likely, the shortest would win
    tokens = sorted({(*draw.choices(range(1, 7), k=draw.randint(*length)), 0) for _ in range(40)})
    choices, prompts = Choices(list(map(str, tokens)), tokens), uneven_prompts(6)
    requests, engine = [Choice(prompt, choices) for prompt in prompts], Engine(load_ours(tmp_path)[0], VOCABULARY, 16)
    engine.run(requests)
    for prompt, request in zip(prompts, requests, strict=True):
        with torch.no_grad():
            logits = theirs(torch.tensor([[*prompt, *choice, *[0] * (5 - len(choice))] for choice in tokens])).logits
        log_probs = logits[:, len(prompt) - 1 :].double().log_softmax(2)
        sums = torch.stack(
            [own[range(len(choice)), choice].sum() for own, choice in zip(log_probs, tokens, strict=True)]
        )
        text, decision = request.winner
        assert text == str(tokens[sums.argmax()])
        assert math.exp(decision.log_prob) == pytest.approx(sums.softmax(0).max().item(), abs=2e-4)
    if sharpness == 8:
        assert engine.computed_tokens < sum(map(len, prompts)) + len(prompts) * len(choices.children) / 2


class Dictated:
    """A guide that leaves every fourth token to the model."""

    top, only = 0, torch.arange(1, VOCABULARY)

    def allowed(self):
        return np.arange(1, VOCABULARY)

    def take(self, token):
        return [5, token, 9], False


@with_backends
@pytest.mark.one_in(2)
def test_after_forced_tokens_the_logits_are_those_of_transformers(tmp_path, variant, either_backend):
    theirs = random_model(variant)
    theirs.save_pretrained(tmp_path)
    requests = [Completion(prompt, 14, (), Sampler(), guide=Dictated()) for prompt in uneven_prompts(6)]
    Engine(load_ours(tmp_path)[0], VOCABULARY, 4).run(requests)
    for request in requests:
        assert request.is_cut and len(request.tokens) == 14 and request.tokens[1::4] == [5] * 4
        for place in range(0, 14, 4):
            with torch.no_grad():
                logits = theirs(torch.tensor([request.prompt + request.tokens[:place]])).logits[0, -1, 1:]
            assert request.tokens[place] == logits.argmax() + 1
            assert request.decisions[place].log_prob == pytest.approx(logits.log_softmax(0).max().item(), abs=1e-3)


@pytest.mark.parametrize("variant", ["llama", "qwen3_5"])
def test_requests_join_and_leave_a_running_engine(tmp_path, variant):
    random_model(variant).save_pretrained(tmp_path)
    model, prompts = load_ours(tmp_path)[0], uneven_prompts()
    expected, engine = completed(Engine(model, VOCABULARY), prompts), Engine(model, VOCABULARY, 3)
    engine.hold_common_prefix([prompts[1], prompts[3]])
    held, requests = engine.cache.shared_slots, [Completion(prompt, 12, (), Sampler()) for prompt in prompts]
    for number, request in enumerate(requests):
        engine.submit(request)
        engine.step()
        if number in (2, 7):  # one runs, and one waits
            engine.cancel(request)
    while engine.is_busy:
        engine.step()
    engine.cancel(requests[0])
    assert [request.tokens for request in requests] == [*expected[:2], expected[2][:1], *expected[3:7], [], expected[8]]
    assert engine.cache._size - len(engine.cache._free) == engine.cache.shared_slots == held > 0
