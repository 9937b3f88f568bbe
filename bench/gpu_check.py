"""Runs every GPU check and the benchmark, offline, and writes one report to attach to a bug report."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_PACKAGES = ("torch", "triton", "transformers", "transformer-engine", "tokenizers", "safetensors")


class Result(NamedTuple):
    name: str
    status: str  # passed, skipped, FAILED, or OUT OF TIME
    seconds: float
    output: str
    log: str


def _run(name: str, arguments: list[str], deadline: float) -> Result:
    started, environment = time.monotonic(), os.environ | {"HF_HUB_OFFLINE": "1"}
    if started > deadline - 5:
        return Result(name, "OUT OF TIME", 0, "", "not started")
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=pipe, stderr=pipe, start_new_session=True
    )
    try:
        output, log = process.communicate(timeout=deadline - started)
        status = {0: "passed", 3: "skipped"}.get(process.returncode, "FAILED")
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        (output, log), status = process.communicate(), "OUT OF TIME"
    print(f"{name}: {status}", file=sys.stderr)
    return Result(name, status, time.monotonic() - started, *(text.decode(errors="replace") for text in (output, log)))


def _benchmarks(device: str) -> list[str]:
    """Flags of step_time.py, the most telling first. A card under 80 GB gets two layers of the large shapes."""
    import torch

    if device != "cuda":
        return ["--shape llama-465k --batch-size 2"]
    card = torch.cuda.get_device_properties(0)
    peers = " --peers stock" * bool(importlib.util.find_spec("transformers"))
    fewer_layers = " --layers 2" * (card.total_memory < 80e9)
    llama2, lora, llama3 = (f"--shape {name}{fewer_layers}" for name in ("llama2-7b", "llama2-7b-lora", "llama3-8b"))
    with_fp8 = [f"{shape} --precision fp8" for shape in (llama2, llama3) if (card.major, card.minor) >= (8, 9)]
    te = [f"{shape} --fp8-backend te --precision {p}" for shape in (llama2, llama3) for p in ("fp8", "bf16")]
    has_te = with_fp8 and importlib.util.find_spec("transformer_engine")
    return [
        "--shape qwen2-19m" + peers,
        llama2 + peers,
        *with_fp8[:1],
        lora + peers,
        llama3 + peers,
        *with_fp8[1:],
        *te * bool(has_te),
    ]


def _machine(device: str) -> list[str]:
    import torch

    lines = [f"- Python {platform.python_version()} on {platform.platform()}, CUDA {torch.version.cuda}"]
    for index in range(torch.cuda.device_count() if device == "cuda" else 0):
        card = torch.cuda.get_device_properties(index)
        lines.append(f"- {card.name}, capability {card.major}.{card.minor}, {card.total_memory / 1e9:.0f} GB")
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            lines.append(f"- {package} {importlib.metadata.version(package)}")
    return lines


def _report(device: str, checks: list[Result], timings: list[Result]) -> str:
    lines = [f"# nanotrain on {device}", "", *_machine(device), "", "| Check | Result | Seconds |", "|---|---|---|"]
    for result in checks:
        reason = f": {result.output.strip()}" * (result.status == "skipped")
        lines.append(f"| {result.name} | {result.status}{reason} | {result.seconds:.0f} |")
    lines += ["", "| bench/step_time.py | | Step ms | Tokens/s | Peak MB |", "|---|---|---|---|---|"]
    for result in timings:
        if result.status != "passed":
            lines.append(f"| {result.name} | {result.status} | | | |")
            continue
        report = json.loads(result.output)
        for name, row in {f"nanotrain {report['precision']}": report, **report["peers"]}.items():
            figures = f"{row['step_ms']:,.1f} | {row['tokens_per_s']:,.0f} | {row['peak_mb']:,.0f}"
            lines.append(f"| {result.name} | {name} | {figures} |")
    for result in checks + timings:
        if result.status.isupper() or "warning: " in result.log:
            lines += ["", f"## {result.name}", "", "````", (result.output + result.log).strip()[-6000:], "````"]
    return "\n".join(lines).replace(str(Path.home()), "~") + "\n"


def main() -> int:
    sys.path.insert(0, str(ROOT))
    import torch

    from bench.gpu_checks import CHECKS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], default="cuda")
    parser.add_argument("--minutes", type=float, default=7.5, help="what has not finished by then is reported so")
    parser.add_argument("--only", nargs="+", choices=[*CHECKS, "benchmark"], default=[*CHECKS, "benchmark"])
    arguments, started = parser.parse_args(), time.monotonic()
    device, seconds = arguments.device, 60 * arguments.minutes
    if device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA GPU. Check the driver, and that it is a CUDA build")
    arguments.out.write_text(_report(device, [], []), encoding="utf-8")

    def check(name: str) -> Result:
        return _run(
            name, ["-m", "bench.gpu_checks", name, device], started + seconds / (1 + ("benchmark" in arguments.only))
        )

    with ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // 2)) as pool:  # compiling keeps them on the host
        checks = list(pool.map(check, [name for name in arguments.only if name in CHECKS]))
    timings: list[Result] = []
    for flags in _benchmarks(device) if "benchmark" in arguments.only else ():
        arguments.out.write_text(_report(device, checks, timings), encoding="utf-8")
        command = f"bench/step_time.py {flags} --device {device} --steps 10 --rounds 1 --json"
        timings.append(_run(flags, command.split(), started + seconds))
    arguments.out.write_text(report := _report(device, checks, timings), encoding="utf-8")
    print(report, f"Wrote {arguments.out}", sep="\n")
    return int(any(result.status.isupper() for result in checks + timings))


if __name__ == "__main__":
    sys.exit(main())
