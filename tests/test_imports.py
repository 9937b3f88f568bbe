"""Slow imports wait until they are needed."""

import re
import subprocess
import sys

import pytest
from shared_data import ROOT


@pytest.mark.parametrize("command", ["pretrain", "finetune", "prepare", "generate", "evaluate", "export"])
def test_help_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", f"nanotrain.{command}", "--help"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--model" in done.stdout and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_training_on_a_cpu_does_not_import_the_compiler(tmp_path, pretraining):
    arguments = [*map(str, pretraining), "--device", "cpu", "--out", tmp_path / "run"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "nanotrain.pretrain", *arguments],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    assert re.search(r"\| +torch$", done.stderr, re.MULTILINE) and "torch._dynamo" not in done.stderr
