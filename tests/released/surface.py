"""What the tests in this folder share. They use nanotrain only as a user can, so no change inside may touch them."""

import contextlib
import io
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from commands import metrics

from nanotrain.__main__ import main

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests" / "stored"
RELEASES = sorted(path.name for path in STORED.glob("[0-9]*"))
COMMANDS = ("pretrain", "finetune", "prepare", "generate", "evaluate", "export", "compare")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def call(program, arguments):
    """Calls a program's main function in this process. It may return its status, or exit with it."""
    out, err = io.StringIO(), io.StringIO()
    with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = program()
        except SystemExit as end:
            status = end.code
    return Outcome(status or 0, out.getvalue(), err.getvalue())


def attempt(line):
    """`line` is what follows `nanotrain` in a shell."""
    return call(main, ["nanotrain", *shlex.split(line)])


def run(line):
    outcome = attempt(line)
    assert outcome.status == 0, f"{line}\n{outcome.err}"
    return outcome


def refusal(line):
    outcome = attempt(line)
    assert outcome.status == 2, f"{line}\n{outcome.err}"
    return outcome.err


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=False)
    return Outcome(done.returncode, done.stdout, done.stderr)


def read_json(path):
    return json.loads(Path(path).read_text())


def copy_here(name):
    """Stored runs name their data and models by relative paths."""
    shutil.copytree(STORED / name, Path.cwd(), dirs_exist_ok=True)


def assert_metrics(out, expected, tolerances, near_zero=None):
    """`tolerances` are relative. A key that has none must be equal."""
    lines = metrics(Path(out))
    assert len(lines) == len(expected), f"{len(lines)} steps instead of {len(expected)}"
    for line, wanted in zip(lines, expected, strict=True):
        for key, value in wanted.items():
            if value is not None and key in tolerances:
                value = pytest.approx(value, rel=tolerances[key], abs=near_zero)
            assert line[key] == value, f"{key} at step {line['step']} is {line[key]} instead of {value}"
