"""BANKING77 with five labelled rows a label and 5,000 unlabelled ones: a teacher, its student, and no teacher."""

import argparse
import csv
import random
import time
from pathlib import Path
from typing import Any

import nanotrain


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()
    rows, test = read(flags.train), read(flags.test)
    random.Random(flags.seed).shuffle(rows)
    labels = sorted({row["category"] for row in rows})
    labelled = [row for label in labels for row in [row for row in rows if row["category"] == label][:5]]
    unlabelled = [{"text": row["text"]} for row in rows if row not in labelled][:5000]
    common: dict[str, Any] = {"classify": True, "prompt_column": "text", "response_column": "category"}
    runs: dict[str, dict[str, Any]] = {
        "teacher": {"data": labelled, "model": flags.teacher},
        "student": {"data": labelled + unlabelled, "teacher": flags.out / "teacher"},
        "alone": {"data": labelled},
    }
    for name, own in runs.items():
        started = time.perf_counter()
        run = nanotrain.finetune(**common, **own, seed=flags.seed, threads=flags.threads, out=flags.out / name)
        seconds = time.perf_counter() - started
        answers = nanotrain.load(run, threads=flags.threads).generate_all([row["text"] for row in test])
        right = sum(answer == row["category"] for answer, row in zip(answers, test, strict=True))
        print(f"seed {flags.seed}, {name}: {right / len(test):.1%} after {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
