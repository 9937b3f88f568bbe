"""Held-out bits a byte of `pretrain --minutes`, beside other sizes in the same minutes and nanochat in twice as many.

They run one after the other. Our time is that of the whole command, and nanochat's that of its steps alone.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_WITH_ONE_SIZE = (
    "from nanotrain.__main__ import main; from nanotrain.jobs import sizing; sizing._LADDER = [({})]; exit(main())"
)


def _python(*words: object) -> str:
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def _show(bits: list[float], seconds: float, name: str) -> None:
    print(f"{' '.join(f'{value:.3f}' for value in bits)} bits a byte in {seconds:.0f} s: {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a text file")
    parser.add_argument("held_out", type=Path, nargs="+", help="others: one to choose on, and one to report")
    parser.add_argument("--minutes", type=float, default=2.5, help="ours")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--sizes", nargs="+", default=["auto"], help="auto, or a width and layers such as 96,3")
    parser.add_argument("--peer", nargs="*", default=[""], help="for each try of nanochat, its flags as one text")
    parser.add_argument("--peer-minutes", type=float, help="by default, twice ours")
    parser.add_argument("--peer-vocab-size", type=int, help="of a tokenizer of its own, instead of ours")
    given = parser.parse_args()
    held_out, threads = [path.resolve() for path in given.held_out], ("--threads", given.threads)
    data = "--data", given.data.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        for size in given.sizes:
            program = ("-m", "nanotrain") if size == "auto" else ("-c", _WITH_ONE_SIZE.format(size))
            ours, started = Path(scratch, size), time.monotonic()
            _python(*program, "pretrain", *data, "--minutes", given.minutes, "--out", ours, *threads)
            seconds, config = time.monotonic() - started, json.loads((ours / "final/config.json").read_text())
            scoring = "-m", "nanotrain.evaluate", "--model", ours, *threads, "--json"
            bits = [json.loads(_python(*scoring, "--data", path))["bits_per_byte"] for path in held_out]
            _show(bits, seconds, "{size}: width {hidden_size}, {num_hidden_layers} layers".format(size=size, **config))
        folder = Path(scratch, "tokens") if given.peer_vocab_size else ours / "final"
        if given.peer_vocab_size:
            _python("-m", "nanotrain.prepare", *data, "--vocab-size", given.peer_vocab_size, "--out", folder)
        inputs = *data, "--held-out", *held_out, "--tokenizer", folder / "tokenizer.json", *threads
        minutes = given.peer_minutes or 2 * given.minutes
        for flags in given.peer:
            found = _python("-m", "bench.nanochat", *inputs, "--minutes", minutes, *shlex.split(flags))
            _show(json.loads(found)["bits_per_byte"], 60 * minutes, f"nanochat {flags}")


if __name__ == "__main__":
    main()
