"""LoRA steps of 16 rows with and without shared starts. Two real runs take turns, a step at a time."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from bench import banking77  # noqa: E402

_WORKER = """
import json, sys, nanotrain
nanotrain.finetune(**json.loads(sys.argv[1]), on_step=lambda step: (print(flush=True), sys.stdin.readline()))
"""


def _wait_for_step(run: subprocess.Popen[bytes]) -> None:
    assert run.stdout
    if not run.stdout.readline():
        sys.exit("error: a run ended early.")


def _step_seconds(run: subprocess.Popen[bytes]) -> float:
    assert run.stdin
    started = time.perf_counter()
    run.stdin.write(b"\n")
    _wait_for_step(run)
    return time.perf_counter() - started


def compare(data: Path, model: str, precision: str, steps: int, scratch: Path) -> dict[str, float]:
    """The first step is not timed."""
    runs, seconds = {}, {True: 0.0, False: 0.0}
    for shares in seconds:
        flags = {"data": str(data), "model": model, "out": str(scratch / str(shares)), "share_starts": shares}
        flags |= {"lora": True, "steps": steps + 1, "batch_size": 16, "eval_fraction": 0, "device": "cpu"}
        flags["precision"] = precision
        command = [sys.executable, "-c", _WORKER, json.dumps(flags)]
        run = runs[shares] = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT)
        _wait_for_step(run)
    for _ in range(steps):
        for shares, run in runs.items():
            seconds[shares] += _step_seconds(run) / steps
    for run in runs.values():
        run.communicate()
    summary = json.loads((scratch / "True" / "summary.json").read_text())
    return {
        "seconds_a_step": seconds[True],
        "without_sharing": seconds[False],
        "speed_up": seconds[False] / seconds[True],
        "fewer_tokens": summary["tokens"] / summary["computed_tokens"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="BANKING77's train.csv, or any file that finetune reads")
    parser.add_argument("--banking77", choices=["labels", "plain"], help="with its labels as system message, or not")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = arguments.data.resolve()
        if arguments.banking77:
            rows = banking77.chats(data, lists_labels=arguments.banking77 == "labels")
            (data := Path(scratch, "rows.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        print(json.dumps(compare(data, arguments.model, arguments.precision, arguments.steps, Path(scratch))))


if __name__ == "__main__":
    main()
