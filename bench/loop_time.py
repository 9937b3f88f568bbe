"""A loop of one's own through `Trainer` beside `finetune`, a step of each by turns, on the same rows."""

import argparse
import csv
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import nanotrain

_TICKETS = Path(__file__).resolve().parents[1] / "examples" / "tickets.csv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    with _TICKETS.open(newline="", encoding="utf-8") as file:
        rows = [{"prompt": row["text"], "response": row["category"]} for row in csv.DictReader(file)][:8]
    trainer, marks = nanotrain.Trainer(options.model, lora=True), list[tuple[float, float]]()

    def own_step(step: nanotrain.Step) -> None:
        started = time.perf_counter()
        trainer.forward_backward(rows)
        trainer.step()
        marks.append((started, time.perf_counter()))

    with tempfile.TemporaryDirectory() as out:
        nanotrain.finetune(
            rows, model=options.model, lora=True, lora_dropout=0, steps=options.steps, out=out, on_step=own_step
        )
    ratios = [(start - earlier) / (end - start) for (_, earlier), (start, end) in itertools.pairwise(marks)]
    print(json.dumps({"speed_of_trainer_beside_finetune": round(statistics.median(ratios), 3)}))


if __name__ == "__main__":
    main()
