"""A worker in a process of its own, which takes a step whenever it is asked to. Both ends are here."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[1]


class Contestant:
    def __init__(self, name: str, task: dict[str, Any], environment: dict[str, str], module: str = "worker") -> None:
        print(f"Timing {name}", file=sys.stderr)
        self.name = name
        self.seconds: list[float] = []
        command = [sys.executable, "-m", f"bench.{module}", json.dumps({"peer": None, "started": time.time()} | task)]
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
