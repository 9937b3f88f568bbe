"""Times greedy decoding beside transformers, by turns: python bench/decode_rate.py [MODEL]."""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nanotrain.config.settings import Generate
from nanotrain.inference.sampling import Sampler, generate
from nanotrain.jobs.generate import generator_for

NEW_TOKENS, ROUNDS = 64, 5


def main(name: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    generator = generator_for(Generate(model=name, template="none", device="cpu"))
    ours, ids = generator.load(), generator.ids([{"role": "user", "content": "The history of the bicycle begins"}])

    def theirs(dtype: torch.dtype) -> Callable[[], object]:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
        return lambda: model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), **options)

    contestants: dict[str, Callable[[], object]] = {
        "nanotrain": lambda: list(generate(ours, ids, NEW_TOKENS, [], Sampler(), ours.config.vocab_size)),
        "transformers, fp32": theirs(torch.float32),
        "transformers, bf16": theirs(torch.bfloat16),
    }
    rates: dict[str, list[float]] = {label: [] for label in contestants}
    for _ in range(ROUNDS):
        for label, decode in contestants.items():
            started = time.perf_counter()
            decode()
            rates[label].append(NEW_TOKENS / (time.perf_counter() - started))
    for label, found in rates.items():
        print(f"{label:22}{statistics.median(found):6.1f} tokens/s")


if __name__ == "__main__":
    main(*sys.argv[1:2])
