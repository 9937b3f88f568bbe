"""LoRA steps of 16 rows with and without shared prefixes. Two real runs take turns, a step at a time."""

import argparse
import functools
import json
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench import banking77, timing

# The other end of a Contestant: a run that waits after each step.
_WORKER = """
import json, sys, nanotrain
flags = json.loads(sys.argv[1])["flags"]
nanotrain.finetune(**flags, on_step=lambda step: (print({}, flush=True), sys.stdin.readline()))
print({})
"""


def compare(data: Path, model: str, precision: str, steps: int, scratch: Path) -> dict[str, float]:
    """The first step is not timed."""
    runs = {}
    for name, shares in (("shared", True), ("unshared", False)):
        flags = {"data": str(data), "model": model, "out": str(scratch / name), "share_starts": shares}
        flags |= {"lora": True, "steps": steps + 1, "batch_size": 16, "eval_fraction": 0, "device": "cpu"}
        runs[name] = timing.Contestant(name, {"flags": flags | {"precision": precision}}, {}, "-c", _WORKER)
    seconds = timing.functions_by_turns({name: functools.partial(run.ask, "step") for name, run in runs.items()}, steps)
    for run in runs.values():
        run.finish()
    summary = json.loads((scratch / "shared" / "summary.json").read_text())
    shared, unshared = map(statistics.mean, seconds.values())
    return {
        "seconds_a_step": shared,
        "without_sharing": unshared,
        "speed_up": unshared / shared,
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
