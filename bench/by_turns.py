"""Runs whole commands in turns of a few seconds, so that a machine whose speed drifts treats them alike."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def by_turns(commands: dict[str, list[str]], turn_seconds: dict[str, int]) -> dict[str, dict[str, float]]:
    """Each command's running time and peak memory."""
    running: dict[str, subprocess.Popen[bytes]] = {}
    results = {name: {"seconds": 0.0} for name in commands}
    try:
        while waiting := [name for name in commands if "peak_mb" not in results[name]]:
            for name in waiting:
                started = time.perf_counter()
                if name not in running:
                    running[name] = subprocess.Popen(commands[name], cwd=ROOT, stdout=sys.stderr)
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
                results[name]["peak_mb"] = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    finally:
        for process in running.values():
            process.kill()
    return results
