"""GRPO with LoRA and default settings on two small tasks: the held-out reward before and after, for each seed."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import nanotrain

MAX_NEW_TOKENS, HELD_OUT = 48, 100
Row = dict[str, Any]


def sums() -> list[Row]:
    pairs = [(first, second) for first in range(2, 50) for second in range(first, 50)]
    random.Random(0).shuffle(pairs)
    return [{"prompt": f"What is {first} plus {second}?", "answer": first + second} for first, second in pairs]


def questions(dolly: Path) -> list[Row]:
    rows = map(json.loads, dolly.read_bytes().splitlines())
    short = sorted(
        {row["instruction"] for row in rows if row["category"] == "general_qa" and len(row["instruction"]) < 50}
    )
    random.Random(0).shuffle(short)
    return [{"prompt": text + ' Reply with only a JSON object such as {"answer": "..."}.'} for text in short]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dolly", type=Path, help="databricks-dolly-15k.jsonl, for questions to answer in JSON")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", type=Path, help="a folder that keeps the runs")
    arguments = parser.parse_args()
    tasks = {"final_number": sums(), "valid_json": questions(arguments.dolly)}
    with tempfile.TemporaryDirectory() as scratch:
        for seed, (reward, rows) in ((seed, task) for seed in arguments.seeds for task in tasks.items()):
            run = nanotrain.finetune(
                rows[HELD_OUT:],
                eval_data=rows[:HELD_OUT],
                model=arguments.model,
                lora=True,
                reward=reward,
                max_new_tokens=MAX_NEW_TOKENS,
                steps=arguments.steps,
                eval_every=arguments.steps,
                seed=seed,
                out=Path(arguments.out or scratch, f"{reward}-{seed}"),
            )
            assert run.summary
            shown = [f"{when}_eval_{name}" for name in ("reward", "cut_off") for when in ("initial", "final")]
            print(
                json.dumps({"reward": reward, "seed": seed} | {name: run.summary[name] for name in shown}), flush=True
            )


if __name__ == "__main__":
    main()
