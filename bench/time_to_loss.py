"""Held-out bits a byte of `pretrain --minutes`, beside nanochat with the same text and twice the minutes.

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


def _python(*words: object) -> str:
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a text file")
    parser.add_argument("held_out", type=Path, help="another")
    parser.add_argument("--minutes", type=float, default=5, help="nanochat's")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--peer", nargs="+", default=[""], help="for each try of nanochat, its flags as one text")
    parser.add_argument("--peer-vocab-size", type=int, help="of a tokenizer of its own, instead of ours")
    given = parser.parse_args()
    data, held_out, threads = given.data.resolve(), given.held_out.resolve(), ("--threads", given.threads)
    with tempfile.TemporaryDirectory() as scratch:
        ours, started = Path(scratch, "ours"), time.monotonic()
        _python("nanotrain.pretrain", "--data", data, "--minutes", given.minutes / 2, "--out", ours, *threads)
        seconds = time.monotonic() - started
        bits = json.loads(_python("nanotrain.evaluate", "--model", ours, "--data", held_out, "--json"))["bits_per_byte"]
        print(f"{bits:.3f} bits a byte in {seconds:.0f} s: nanotrain")
        folder = Path(scratch, "tokens") if given.peer_vocab_size else ours / "final"
        if given.peer_vocab_size:
            _python("nanotrain.prepare", "--data", data, "--vocab-size", given.peer_vocab_size, "--out", folder)
        inputs = "--data", data, "--held-out", held_out, "--tokenizer", folder / "tokenizer.json"
        for flags in given.peer:
            found = _python("bench.nanochat", *inputs, "--minutes", given.minutes, *threads, *shlex.split(flags))
            print(
                f"{json.loads(found)['bits_per_byte']:.3f} bits a byte in {60 * given.minutes:.0f} s: nanochat {flags}"
            )


if __name__ == "__main__":
    main()
