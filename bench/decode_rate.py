"""Times greedy decoding by turns: a batch of prompts beside transformers, and a single one also beside llama.cpp.

    python bench/decode_rate.py [MODEL]

Each prompt gets exactly --new-tokens, and a rate is those tokens over all the time, the prompts' included.
llama.cpp takes part if llama-bench is on the path, with as many threads and about as many bits. It times itself, and
picks no tokens. Build it for the processor: conda-forge's uses no AVX.
"""

import argparse
import functools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import nanotrain
from bench import op_profile, timing
from nanotrain.config.settings import Generate
from nanotrain.data.chat.fields import Conversation
from nanotrain.inference.engine import Engine
from nanotrain.inference.sampling import Completion, Sampler
from nanotrain.jobs.generate import generator_for
from nanotrain.model import Decoder

# Prompts are pairs of these, so that they differ in length, and begin with different words.
_THINGS = "Bicycles Volcanoes Libraries Glaciers Violins Bridges Bees Maps Clocks Rivers Telescopes Markets Mushrooms"
_OPENINGS = (
    "have a history that begins",
    "are best explained by",
    "were first described in detail by a traveller who",
    "matter to us today, as every school book says, because",
    "differ in",
)

_GGUF_TYPES: dict[str, Any] = {"float": "f16", "int8": "q8_0", "int4": "q4_1"}

Prompts = list[list[int]]


def ours(model: Decoder, prompts: Prompts, new_tokens: int) -> None:
    completions = [Completion(prompt, new_tokens, (), Sampler()) for prompt in prompts]
    Engine(model, model.config.vocab_size).run(completions)
    assert all(len(completion.tokens) == new_tokens for completion in completions)


def theirs(model: Any, prompts: Prompts, new_tokens: int) -> None:
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)


def rates(contestants: dict[str, Any], prompts: Prompts, new_tokens: int, rounds: int) -> dict[str, float]:
    """A precision in which transformers runs at under half of its best rate is timed on a few tokens only."""

    def median_rates(names: Iterable[str], tokens: int, rounds: int) -> dict[str, float]:
        decoders = {name: functools.partial(contestants[name], prompts, tokens) for name in names}
        seconds = timing.functions_by_turns(decoders, rounds)
        return {name: statistics.median(len(prompts) * tokens / each for each in seconds[name]) for name in seconds}

    medians = median_rates(contestants, min(4, new_tokens), 1)
    best = max(rate for name, rate in medians.items() if name != "nanotrain")
    serious = [name for name, rate in medians.items() if name == "nanotrain" or rate > best / 2]
    medians |= median_rates(serious, new_tokens, rounds)
    return medians | {"lead": medians["nanotrain"] / max(medians[name] for name in medians if name != "nanotrain")}


def beside_llama_cpp(model: Decoder, gguf: str, prompt: list[int], new_tokens: int, rounds: int) -> dict[str, float]:
    flags = f"-t {torch.get_num_threads()} -p 0 -n 0 -pg {len(prompt)},{new_tokens - 1} -r 1 -o json"
    pairs = []
    for _ in range(rounds):
        (found,) = json.loads(subprocess.check_output(["llama-bench", "-m", gguf, *flags.split()]))
        pairs.append((found["avg_ns"] / 1e9, timing.seconds_of(lambda: ours(model, [prompt], new_tokens))))
    lead = statistics.median(other / own for other, own in pairs)
    return {"llama.cpp": new_tokens / statistics.median(other for other, _ in pairs), "lead over llama.cpp": lead}


def share_outside_kernels(model: Decoder, prompts: Prompts, new_tokens: int) -> float:
    """Of the passes after the prompts'."""
    passes = Engine(model, model.config.vocab_size).passes([Completion(p, new_tokens, (), Sampler()) for p in prompts])
    next(passes)
    outside, seconds = op_profile.outside_kernels(lambda: list(passes))
    return outside / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--base-precision", choices=_GGUF_TYPES, default="float", help="Ours, and llama.cpp's.")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()

    settings = Generate(model=flags.model, template="none", device="cpu", base_precision=flags.base_precision)
    generator, things = generator_for(settings), _THINGS.split()
    texts = [f"{things[n % len(things)]} {_OPENINGS[n % len(_OPENINGS)]}" for n in range(flags.prompts)]
    prompts = [generator.ids(Conversation([{"role": "user", "content": text}])) for text in texts]
    contestants = {"nanotrain": functools.partial(ours, generator.load())}
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=dtype)
        contestants[f"transformers, {name}"] = functools.partial(theirs, model)

    cases = {"batch": prompts, "single": prompts[:1]}
    results = {case: rates(contestants, some, flags.new_tokens, flags.rounds) for case, some in cases.items()}
    for case, some in cases.items():
        results[case]["share outside kernels"] = share_outside_kernels(generator.load(), some, flags.new_tokens)
    if shutil.which("llama-bench"):
        with tempfile.TemporaryDirectory() as folder:
            nanotrain.export(flags.model, gguf=True, dtype=_GGUF_TYPES[flags.base_precision], out=f"{folder}/m.gguf")
            results["single"] |= beside_llama_cpp(
                generator.load(), f"{folder}/m.gguf", prompts[0], flags.new_tokens, flags.rounds
            )
    if flags.json:
        print(json.dumps(results))
        return
    print(f"{'tokens/s':22}{f'{flags.prompts} prompts':>12}{'1 prompt':>12}")
    for name, single in results["single"].items():
        print(f"{name:22}{format(results['batch'][name], '.2f') if name in results['batch'] else '':>12}{single:12.2f}")


if __name__ == "__main__":
    main()
