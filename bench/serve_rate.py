"""The rate of `nanotrain serve` with many clients, by turns with answering the same prompts in one process, and its
memory over many requests with disconnects and bad bodies among them."""

import argparse
import contextlib
import http.client
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import nanotrain


@contextlib.contextmanager
def server(model: str) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "nanotrain.serve", "--model", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        ports = (re.search(r":(\d+)/v1", line) for line in process.stderr or ())
        try:
            yield int(next(filter(None, ports))[1]), psutil.Process(process.pid)
        finally:
            process.terminate()


def ask(port: int, prompts: list[str], clients: int, most: int, misbehaves: bool = False) -> None:
    """Every tenth request of a client that misbehaves is broken, and every fifth is left."""
    numbered = enumerate(prompts)

    def client(_: int) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for number, prompt in numbered:
            kind = number % 10 if misbehaves else 0
            body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": most, "stream": kind % 4 == 1}
            connection.request("POST", "/v1/chat/completions", json.dumps(body)[: -5 if kind == 3 else None].encode())
            if kind in (5, 6):
                connection.close()
                continue
            response = connection.getresponse()
            assert response.read() and response.status == (400 if kind == 3 else 200)

    list(ThreadPoolExecutor(clients).map(client, range(clients)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompts", type=Path, required=True, help="A text file with one on each line.")
    for name, default in {"clients": 32, "rounds": 3, "max-new-tokens": 200, "requests": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    flags = parser.parse_args()
    prompts, model, ratios = flags.prompts.read_text().splitlines(), nanotrain.load(flags.model), []
    with server(flags.model) as (port, process):
        for _ in range(flags.rounds):
            started = time.perf_counter()
            model.generate_all(prompts, max_new_tokens=flags.max_new_tokens)
            between = time.perf_counter()
            ask(port, prompts, flags.clients, flags.max_new_tokens)
            alone, served = len(prompts) / (between - started), len(prompts) / (time.perf_counter() - between)
            ratios.append(served / alone)
            print(f"{alone:.1f} rows/s in one process, {served:.1f} served; median {statistics.median(ratios):.0%}")
        for done in range(0, flags.requests, 1000):
            some = list(itertools.islice(itertools.cycle(prompts), done, done + 1000))
            ask(port, [f"{text} {done}" for text in some], flags.clients, flags.max_new_tokens, misbehaves=True)
            print(f"{done + 1000:,} requests: {process.memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
