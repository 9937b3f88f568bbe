"""Times contestants by turns, so that a machine whose speed drifts treats them alike.

They are functions in this process, workers that take a step when they are asked to, or whole commands.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[1]


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_mb(usage: Any) -> float:
    """Of what `resource.getrusage` or `os.wait4` gives."""
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def functions_by_turns(functions: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """The seconds of each call."""
    seconds = {name: list[float]() for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            seconds[name].append(seconds_of(function))
    return seconds


def commands_by_turns(commands: dict[str, list[str]], turn_seconds: dict[str, int]) -> dict[str, dict[str, float]]:
    """Each command's running time and peak memory. Each is paused while another has its turn."""
    running: dict[str, subprocess.Popen[bytes]] = {}
    results = {name: {"seconds": 0.0} for name in commands}
    try:
        while waiting := [name for name in commands if "peak_mb" not in results[name]]:
            for name in waiting:
                started = time.perf_counter()
                if name not in running:
                    running[name] = subprocess.Popen(commands[name], cwd=_ROOT, stdout=sys.stderr)
                pid, ended = running[name].pid, 0
                os.kill(pid, signal.SIGCONT)
                while not ended and time.perf_counter() < started + turn_seconds[name]:
                    time.sleep(0.05)
                    ended, status, usage = os.wait4(pid, os.WNOHANG)
                results[name]["seconds"] += time.perf_counter() - started
                if not ended:
                    os.kill(pid, signal.SIGSTOP)
                    continue
                running[name].returncode = os.waitstatus_to_exitcode(status)
                if status:
                    sys.exit(f"error: {name} ended with status {running[name].returncode}.")
                results[name]["peak_mb"] = peak_mb(usage)
    finally:
        for process in running.values():
            process.kill()
    return results


class Contestant:
    """A worker in a process of its own, which answers each line of its standard input with one of JSON."""

    def __init__(self, name: str, task: dict[str, Any], environment: dict[str, str], *program: str) -> None:
        """`program` is what Python is told to run."""
        print(f"Timing {name}", file=sys.stderr)
        self.name = name
        self.seconds: list[float] = []
        command = [sys.executable, *program, json.dumps({"peer": None, "started": time.time()} | task)]
        self._process = subprocess.Popen(
            command, cwd=_ROOT, env=os.environ | environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.facts: dict[str, Any] = self._answer()  # it comes after the warm-up

    def _answer(self) -> Any:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        sys.exit(2 if status == 2 else f"error: {self.name} ended with status {status}.")

    def ask(self, request: str) -> Any:
        print(request, file=self._process.stdin, flush=True)
        return self._answer()

    def step(self, after_another: bool) -> float:
        if after_another:
            time.sleep(0.02)  # its threads spin for a moment
        self.seconds.append(self.ask("step"))
        return self.seconds[-1]

    def finish(self) -> dict[str, Any]:
        result = self.facts | self.ask("finish") | {"seconds": self.seconds}
        self._process.communicate()
        return result


def serve(answers: Callable[[dict[str, Any]], Iterator[Any]]) -> None:
    """A worker's main. `answers` gets the task, yields its facts, and then answers each line of standard input."""
    from nanotrain import UserError

    with open(os.dup(1), "w") as channel:
        os.dup2(2, 1)  # what libraries print must not pass for an answer
        try:
            for answer in answers(json.loads(sys.argv[1])):
                print(json.dumps(answer), file=channel, flush=True)
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
