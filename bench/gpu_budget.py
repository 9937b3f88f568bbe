"""Counts what one steady training step asks of a GPU, on a stand-in for the card. internals/gpu-path.md has the method.

It fails if a case passes one of its limits, or if its memory is estimated more than 15% wrongly.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from bench import stand_in  # noqa: E402

_ESTIMATE_TOLERANCE = 0.15
_COLUMNS = ("peak_gb", "estimate_gb", "check_gb", "launches", "kernels", "waits", "pointwise_gb", "norm_gb")


class Case(NamedTuple):
    shape: str
    limits: dict[str, float]
    flags: dict[str, Any] | None = None
    card: str = "h100"
    rows: bool = False  # of varying length, with the flags' defaults, instead of the shape's windows


CASES = {
    "llama2-7b": Case("llama2-7b", {"pointwise_gb": 35}),
    "llama2-7b-fp8": Case("llama2-7b", {"pointwise_gb": 60}, {"precision": "fp8"}),
    "llama2-7b-lora": Case("llama2-7b-lora", {"launches": 2200, "pointwise_gb": 50}),
    "llama2-7b-int4": Case("llama2-7b-lora", {"peak_gb": 18}, {"base_precision": "int4"}),
    "smollm2-t4": Case("smollm2-lora", {"peak_gb": 6}, card="t4", rows=True),
    "qwen2-19m": Case("qwen2-19m", {"launches": 10, "waits": 0}),
}


def _measured(name: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "bench.gpu_budget_worker", name]
    environment = os.environ | stand_in.environment(CASES[name].card)
    done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"error: {name} ended with status {done.returncode}.")
    return json.loads(done.stdout)


def _misses(name: str, found: dict[str, Any]) -> list[str]:
    limits = CASES[name].limits
    misses = [f"{name}: {key} is {found[key]:,.1f}, over {most:,}" for key, most in limits.items() if found[key] > most]
    if abs(found["estimate_gb"] / found["peak_gb"] - 1) > _ESTIMATE_TOLERANCE:
        misses.append(f"{name}: {found['estimate_gb']:.2f} GB are estimated, and {found['peak_gb']:.2f} are used")
    if found["check_gb"] > max(found["peak_gb"], found["estimate_gb"]):
        misses.append(f"{name}: the self-check takes {found['check_gb']:.2f} GB, which is more than the run")
    return misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--json", action="store_true", help="print one JSON object, with the bytes of each kernel")
    arguments = parser.parse_args()
    results = {name: _measured(name) for name in arguments.cases}
    if arguments.json:
        print(json.dumps(results))
    else:
        print(f"{'':16}" + "".join(f"{column:>14}" for column in _COLUMNS))
        for name, found in results.items():
            print(f"{name:16}" + "".join(f"{round(found[column], 2):14,}" for column in _COLUMNS))
    misses = [miss for name, found in results.items() for miss in _misses(name, found)]
    print(*misses, sep="\n", file=sys.stderr)
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
