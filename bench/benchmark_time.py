"""Accuracies and seconds of `evaluate` on files of multiple-choice rows or sentence pairs, beside lm-eval's.

Both are timed as whole commands, one after the other, in fp32. It needs `pip install lm-eval accelerate`, in a virtual
environment kept for this, because lm-eval brings a chardet that is too old for reading files that are not UTF-8.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_CHOICES = {"doc_to_text": "{{query}}", "doc_to_choice": "choices", "doc_to_target": "gold"}
_PAIRS = {"doc_to_text": "", "doc_to_choice": "{{[sentence_good, sentence_bad]}}", "doc_to_target": 0}
_METRICS = {"accuracy": "acc", "accuracy_norm": "acc_norm"}


def _timed(threads: int, *words: object) -> tuple[str, float]:
    command, started = [sys.executable, "-m", *map(str, words)], time.monotonic()
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return printed, time.monotonic() - started


def _harness(model: str, path: Path, threads: int, batch_size: int) -> tuple[dict[str, float], float]:
    with path.open(encoding="utf-8") as lines:
        task = {"task": "local", "output_type": "multiple_choice", "dataset_path": "json", "test_split": "test"}
        fields = _CHOICES if "choices" in json.loads(next(lines)) else _PAIRS
    rows, metrics = {"data_files": {"test": str(path.resolve())}}, [{"metric": name} for name in _METRICS.values()]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "local.yaml").write_text(
            json.dumps(task | fields | {"dataset_kwargs": rows, "metric_list": metrics})
        )
        flags = "--include_path", scratch, "--output_path", scratch, "--tasks", "local", "--batch_size", batch_size
        _, seconds = _timed(
            threads, "lm_eval", *flags, "--device", "cpu", "--model_args", f"pretrained={model},dtype=float32"
        )
        found = json.loads(next(Path(scratch).rglob("results_*.json")).read_text())["results"]["local"]
    return {ours: found[f"{theirs},none"] for ours, theirs in _METRICS.items()}, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="JSON Lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=16, help="lm-eval's")
    given, ours, theirs = parser.parse_args(), 0.0, 0.0
    for path in given.files:
        flags = "--model", given.model, "--data", path, "--device", "cpu", "--precision", "fp32", "--json"
        printed, seconds = _timed(given.threads, "nanotrain.evaluate", *flags, "--threads", given.threads)
        own, (other, their_seconds) = json.loads(printed), _harness(given.model, path, given.threads, given.batch_size)
        scores = [f"{name} {own[name]:.2%} against {other[name]:.2%}" for name in _METRICS if name in own]
        print(f"{path.name}: {', '.join(scores)}, {seconds:.0f} s against {their_seconds:.0f} s", flush=True)
        ours, theirs = ours + seconds, theirs + their_seconds
    print(f"In all, {ours:.0f} s against {theirs:.0f} s: {theirs / ours:.2f} times the speed")


if __name__ == "__main__":
    main()
