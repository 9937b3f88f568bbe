"""Sampling a group of completions as a tree gives what sampling each by itself does."""

import numpy as np
import pytest
import torch
from tiny import load_ours, random_model

from nanotrain.inference import sampling


@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.0])
def test_a_draw_inverts_the_cumulative_probabilities(temperature):
    logits = 3 * torch.randn(1000)
    logits[-300:] = -1e4
    ends = (logits.double() / temperature).softmax(0).cumsum(0).numpy()
    uniforms = np.random.default_rng(0).random(3000)
    tokens = np.array(sampling.drawn(logits.numpy(), temperature, uniforms))
    assert (uniforms < ends[tokens] + 1e-6).all() and (uniforms > np.append(0, ends)[tokens] - 1e-6).all()
    assert max(sampling.drawn(logits.numpy(), temperature, [0.0, np.nextafter(1, 0)])) < 700


@pytest.mark.parametrize("variant", ["llama", "lfm2"])
@torch.no_grad()
def test_each_completion_is_what_transformers_gives_with_the_same_numbers(tmp_path, variant):
    theirs = random_model(variant)
    theirs.save_pretrained(tmp_path)
    prompts, stop, draws = [[5, 6, 7, 8], [5, 6, 9]], range(0, 300, 9), np.random.default_rng(0).random((2, 5, 7))
    draws[:, :3, :2] = draws[:, :1, :2]  # these agree at first
    found = sampling.sample(load_ours(tmp_path)[0], 290, prompts, 7, stop, 0.5, draws)

    def alone(prompt, uniforms):
        tokens = []
        while len(tokens) < 7 and not (tokens and tokens[-1] in stop):
            logits = theirs(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1, :290]
            tokens.append(int(((logits.double() / 0.5).softmax(0).cumsum(0) <= uniforms[len(tokens)]).sum()))
        return tokens

    assert found == [[alone(prompt, row) for row in own] for prompt, own in zip(prompts, draws, strict=True)]
    assert len({len(tokens) for group in found for tokens in group}) > 1
