"""Starts worker.py and asks it for one step at a time."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[1]


class Contestant:
    def __init__(self, name: str, task: dict[str, Any], environment: dict[str, str]) -> None:
        print(f"Timing {name}", file=sys.stderr)
        self.name = name
        self.seconds: list[float] = []
        command = [sys.executable, "-m", "bench.worker", json.dumps({"peer": None, "started": time.time()} | task)]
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

    def _ask(self, request: str) -> Any:
        print(request, file=self._process.stdin, flush=True)
        return self._answer()

    def step(self, after_another: bool) -> float:
        if after_another:
            time.sleep(0.02)  # its threads spin for a moment
        self.seconds.append(self._ask("step"))
        return self.seconds[-1]

    def finish(self) -> dict[str, Any]:
        result = self.facts | self._ask("finish") | {"seconds": self.seconds}
        self._process.communicate()
        return result
