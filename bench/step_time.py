"""Times the real training step, alone or beside transformers. docs/performance.md has the method and the figures."""

import argparse
import importlib.util
import itertools
import json
import os
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.timing import Contestant

LARGE_SHAPES = ("llama2-7b", "llama2-7b-lora", "llama3-8b")
SHAPES = (
    "qwen2-19m",
    "llama-465k",
    "smollm2-lora",
    "pythia-lora",
    "gemma3-270m-lora",
    "lfm2-350m-lora",
    "qwen3.5-0.8b-lora",
    *LARGE_SHAPES,
)
WORKER = ("-m", "bench.worker")
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
PEERS = {"stock": {}, "compiled": {}, "tuned": KEEP_MEMORY, "litgpt": KEEP_MEMORY}  # each with its environment
VARIANTS = {  # of our own step
    "te-bf16": {"precision": "bf16", "fp8_backend": "te"},
    "te-fp8": {"precision": "fp8", "fp8_backend": "te"},
    "torch-fp8": {"precision": "fp8", "fp8_backend": "torch"},
    "int8": {"base_precision": "int8"},
    "int4": {"base_precision": "int4"},
    "muon": {"optimizer": "muon"},
}

Result = dict[str, Any]


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is no whole number above 0")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Times the real training step, alone or beside transformers.")
    add = parser.add_argument
    add("--shape", choices=SHAPES, default=SHAPES[0])
    add("--precision", choices=["auto", "fp32", "bf16", "fp16", "fp8"], default="auto")
    add("--fp8-backend", choices=["torch", "te"])
    add("--state-precision", choices=["fp32", "bf16"], help="instead of the shape's")
    add("--base-precision", choices=["float", "int8", "int4"], default="float")
    add("--optimizer", choices=["adamw", "muon"], default="adamw")
    add("--no-compile", dest="compile", action="store_false")
    add("--variants", nargs="+", choices=VARIANTS, default=[], help="also time our step in these ways")
    add("--peers", nargs="*", choices=PEERS, help="also time transformers and litgpt: all, or those named")
    add("--profile", action="store_true", help="show where the time goes, op by op")
    add("--json", action="store_true", help="print one JSON object")
    add(
        "--rounds", type=_positive, help="processes for each contestant (default: 3 with --peers or --variants, else 1)"
    )
    add("--seconds", type=_positive, default=10, help="of timed steps in each process; three steps at least")
    add("--steps", type=_positive, help="timed steps in each process, instead of --seconds")
    add("--device", default="auto")
    add("--threads", type=_positive)
    add("--batch-size", type=_positive, help="instead of the shape's")
    add("--seq-len", type=_positive, help="instead of the shape's")
    add("--layers", type=_positive, help="instead of the shape's")
    add("--weights", help="a model folder or Hub id, instead of the shape's model with random weights")
    add("--pass-tokens", type=_positive, help="as for the trainers")
    arguments = parser.parse_args()
    if arguments.peers is not None and not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        parser.error("--peers needs transformers and peft: pip install '.[test]'")
    has_litgpt = importlib.util.find_spec("litgpt")
    if "litgpt" in (arguments.peers or []) and not has_litgpt:
        parser.error("--peers litgpt needs litgpt: pip install litgpt")
    if arguments.peers == []:
        arguments.peers = [peer for peer in PEERS if peer != "litgpt" or (has_litgpt and not arguments.weights)]
    if arguments.weights and arguments.layers:
        parser.error("--layers shrinks a model with random weights, not one from --weights")
    if arguments.weights and os.path.exists(arguments.weights):
        arguments.weights = os.path.abspath(arguments.weights)
    return arguments


def _rivals(arguments: argparse.Namespace, precision: str) -> Iterator[Contestant]:
    """Each starts when it is asked for."""
    for variant in arguments.variants:
        yield Contestant(f"nanotrain {variant}", vars(arguments) | VARIANTS[variant], {}, *WORKER)
    ways = {"fp32": False} if precision == "fp32" else {f"{precision} weights": False, "autocast": True}
    if arguments.shape in LARGE_SHAPES:
        ways.pop("autocast", None)  # its fp32 state fits no card
    for peer, (way, autocast) in itertools.product(arguments.peers or [], ways.items()):
        name = f"litgpt, {way}" if peer == "litgpt" else f"transformers {peer}, {way}"
        task = vars(arguments) | {"precision": precision, "peer": {"name": peer, "autocast": autocast}}
        yield Contestant(name, task, PEERS[peer], *WORKER)


def _by_turns(arguments: argparse.Namespace, *contestants: Contestant) -> list[list[float]]:
    """The seconds of each one's steps."""
    rows: list[list[float]] = []
    while len(rows) < (arguments.steps or 3) or (not arguments.steps and sum(map(max, rows)) < arguments.seconds):
        rows.append([contestant.step(after_another=len(contestants) > 1) for contestant in contestants])
    return [list(column) for column in zip(*rows, strict=True)]


def _round(arguments: argparse.Namespace) -> dict[str, Result]:
    """A CPU's speed drifts within seconds, so our steps take turns with each rival's. A GPU holds one at a time."""
    ours, results = Contestant("nanotrain", vars(arguments), {}, *WORKER), {}
    has_rivals = arguments.peers or arguments.variants
    paired = has_rivals and ours.facts["on_cpu"] and arguments.shape not in LARGE_SHAPES
    if not paired:
        (beside,) = _by_turns(arguments, ours)
        results[ours.name] = ours.finish()
    for rival in _rivals(arguments, ours.facts["precision"].replace("fp8", "bf16")):
        if paired:
            beside, _ = _by_turns(arguments, ours, rival)
        else:
            _by_turns(arguments, rival)
        results[rival.name] = rival.finish() | {"lead": statistics.median(rival.seconds) / statistics.median(beside)}
    return results | {ours.name: ours.finish()} if paired else results


def _measure(arguments: argparse.Namespace) -> dict[str, list[Result]]:
    count = arguments.rounds or (3 if arguments.peers or arguments.variants else 1)
    rounds = [_round(arguments) for _ in range(count)]
    return {name: [results[name] for results in rounds] for name in rounds[0]}


def _summarised(runs: list[Result], full_rate: float) -> Result:
    """`full_rate` is the tokens a second at 100% MFU."""
    seconds = statistics.median(statistics.median(run["seconds"]) for run in runs)
    quartiles = statistics.quantiles([time for run in runs for time in run["seconds"] * 2], n=4)
    return {
        "tokens_per_s": runs[0]["step_tokens"] / seconds,
        "step_ms": 1e3 * seconds,
        "spread": (quartiles[2] - quartiles[0]) / seconds,
        "mfu": runs[0]["step_tokens"] / seconds / full_rate,
        "peak_mb": max(run["peak_mb"] for run in runs),
        "first_step_s": runs[0]["first_step_s"],
    } | ({"lead": statistics.median(run["lead"] for run in runs)} if "lead" in runs[0] else {})


def _report(shape: str, runs: dict[str, list[Result]]) -> Result:
    own = runs.pop("nanotrain")
    matmul_rate = max(run["matmul_rate"] for run in own)
    full_rate = matmul_rate / own[0]["flops_per_token"]
    facts = ("batch", "precision", "backend", "hardware", "estimated_mb", "profile")
    return {
        "shape": shape,
        **_summarised(own, full_rate),
        "matmul_gflops": matmul_rate / 1e9,
        **{key: own[-1][key] for key in facts if key in own[-1]},
        "peers": {name: _summarised(results, full_rate) for name, results in runs.items()},
    }


def _show(report: Result) -> None:
    machine, (windows, length) = report["hardware"], report["batch"]
    print(
        f"\n{report['shape']}, {windows} x {length}, {report['precision']}, {report['backend']} kernels, "
        f"{machine['name']}, {machine['threads']} threads, matmul at {report['matmul_gflops']:,.0f} GFLOP/s\n"
    )
    print(f"{'':36}{'tokens/s':>10}{'step ms':>10}{'spread':>8}{'MFU':>6}{'peak MB':>9}{'first step':>12}{'lead':>8}")
    for name, row in {"nanotrain": report, **report["peers"]}.items():
        lead = "" if row is report else f"{row['lead']:.2f}x"
        print(
            f"{name:36}{row['tokens_per_s']:10,.0f}{row['step_ms']:10,.1f}{row['spread']:8.1%}{row['mfu']:6.0%}"
            f"{row['peak_mb']:9,.0f}{row['first_step_s']:10.1f} s{lead:>8}"
        )
    if "profile" in report:
        total = sum(row["ms"] for row in report["profile"])
        width = max(22, *(len(row["op"]) for row in report["profile"]))
        print(f"\n{'':{width}}{'calls':>8}{'ms':>10}{'share':>8}{'limit ms':>10}")
        for row in report["profile"]:
            limit = f"{row['limit_ms']:10,.1f}" if row["limit_ms"] else ""
            print(f"{row['op']:{width}}{row['calls']:8,}{row['ms']:10,.2f}{row['ms'] / total:8.1%}{limit}")


def main() -> None:
    arguments = _arguments()
    report = _report(arguments.shape, _measure(arguments))
    print(json.dumps(report)) if arguments.json else _show(report)


if __name__ == "__main__":
    main()
