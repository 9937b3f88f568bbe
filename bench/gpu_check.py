"""Runs every GPU check and the benchmark, offline, and writes one report to attach to a bug report.

It needs only torch: `--fetch`, on any machine with a network, puts the wheels of all else into the clone.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
_PACKAGES = ("torch", "triton", "transformers", "transformer-engine", "tokenizers", "safetensors")
WHEELS = ROOT / "build" / "carried"
_NOT_CARRIED = (
    "torch",
    "datasets",
    "pyarrow",
    "python-calamine",
    "openpyxl",
    "ssf",
    "math-verify",
    "gguf",
)  # unused here


class Result(NamedTuple):
    name: str
    status: str  # passed, skipped, FAILED, or OUT OF TIME
    seconds: float
    output: str
    log: str


def _fetch(python_version: str) -> int:
    """For Linux on this kind of processor. transformers is the benchmark's peer."""
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    names = [line for line in needed if re.split(r"[<>=;]", line)[0] not in _NOT_CARRIED]
    machine = platform.machine().lower().replace("amd64", "x86_64").replace("arm64", "aarch64")
    target = [f"--platform=manylinux{tag}_{machine}" for tag in ("2014", *(f"_2_{n}" for n in range(17, 32)))]
    command = ["download", "--only-binary=:all:", f"--python-version={python_version}", *target, f"--dest={WHEELS}"]
    parts = [*names, "transformers>=5"], ["--no-deps", "peft", "accelerate"]  # these two would bring torch
    return max(subprocess.run([sys.executable, "-m", "pip", *command, *part]).returncode for part in parts)


def _unpack(folder: str) -> None:
    """A wheel is a zip file, so this needs no pip and installs nothing. They come before the image's own packages."""
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    sys.path[:0] = [str(ROOT), folder]
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), folder, *filter(None, [os.environ.get("PYTHONPATH")])])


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


def _benchmarks(device: str) -> dict[str, str | None]:
    """Flags of step_time.py, the most telling first, each with the reason why it cannot run here, if there is one.
    A card under 80 GB gets two layers of the large shapes."""
    import torch

    if device != "cuda":
        return {"--shape llama-465k --batch-size 2": None}
    card = torch.cuda.get_device_properties(0)
    peers = " --peers stock" * bool(importlib.util.find_spec("transformers"))
    fewer_layers = " --layers 2" * (card.total_memory < 80e9)
    llama2, lora, llama3 = (f"--shape {name}{fewer_layers}" for name in ("llama2-7b", "llama2-7b-lora", "llama3-8b"))
    no_fp8 = "needs compute capability 8.9" if (card.major, card.minor) < (8, 9) else None
    no_te = no_fp8 or (
        None if importlib.util.find_spec("transformer_engine") else "Transformer Engine is not installed"
    )

    def in_each_precision(shape: str) -> dict[str, str | None]:
        with_te = {f"{shape} --fp8-backend te --precision {precision}": no_te for precision in ("bf16", "fp8")}
        return {shape + peers: None, f"{shape} --precision fp8": no_fp8, **with_te}

    return (
        in_each_precision(llama2) | {"--shape qwen2-19m" + peers: None, lora + peers: None} | in_each_precision(llama3)
    )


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
    for result in checks + timings:
        if result.status.isupper() or "warning: " in result.log:
            lines += ["", f"## {result.name}", "", "````", (result.output + result.log).strip()[-6000:], "````"]
    lines += ["", "## Timings", "", "| bench/step_time.py | | Step ms | Tokens/s | Peak MB |", "|---|---|---|---|---|"]
    for result in timings:
        if result.status != "passed":
            reason = f": {result.output}" * (result.status == "skipped")
            lines.append(f"| {result.name} | {result.status}{reason} | | | |")
            continue
        report = json.loads(result.output)
        for name, row in {f"nanotrain {report['precision']}": report, **report["peers"]}.items():
            figures = f"{row['step_ms']:,.1f} | {row['tokens_per_s']:,.0f} | {row['peak_mb']:,.0f}"
            lines.append(f"| {result.name} | {name} | {figures} |")
    return "\n".join(lines).replace(str(Path.home()), "~") + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fetch", metavar="PYTHON_VERSION", help="that of the card's machine, such as 3.12")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], default="cuda")
    parser.add_argument("--minutes", type=float, default=9, help="what has not finished by then is reported so")
    parser.add_argument("--only", nargs="+", help="names of checks, and benchmark")
    arguments, started = parser.parse_args(), time.monotonic()
    if arguments.fetch:
        return _fetch(arguments.fetch)
    with tempfile.TemporaryDirectory() as folder:
        _unpack(folder)
        return _check_all(parser, arguments, started)


def _check_all(parser: argparse.ArgumentParser, arguments: argparse.Namespace, started: float) -> int:
    try:
        import torch

        from bench.gpu_checks import CHECKS
    except ImportError as error:
        version = ".".join(platform.python_version_tuple()[:2])
        parser.error(f"{error}. Install nanotrain, or copy the clone after running this with --fetch {version}")
    device, seconds, known = arguments.device, 60 * arguments.minutes, [*CHECKS, "benchmark"]
    arguments.only = arguments.only or known
    if unknown := set(arguments.only) - set(known):
        parser.error(f"there is no check {min(unknown)}. Choose among {', '.join(known)}")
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
    for flags, obstacle in _benchmarks(device).items() if "benchmark" in arguments.only else ():
        arguments.out.write_text(_report(device, checks, timings), encoding="utf-8")
        command = f"bench/step_time.py {flags} --device {device} --steps 10 --rounds 1 --json"
        timings.append(
            Result(flags, "skipped", 0, obstacle, "") if obstacle else _run(flags, command.split(), started + seconds)
        )
    arguments.out.write_text(report := _report(device, checks, timings), encoding="utf-8")
    print(report, f"Wrote {arguments.out}", sep="\n")
    return int(any(result.status.isupper() for result in checks + timings))


if __name__ == "__main__":
    sys.exit(main())
