"""Public data that is never committed, and real checkpoints. Tests skip where they are absent."""

import os
from pathlib import Path

import pytest

from nanotrain.common import UserError
from nanotrain.formats.hf import hub

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("NANOTRAIN_TEST_DATA", ROOT.parent / "shared" / "data"))


def shared(name):
    if not (DATA / name).exists():
        pytest.skip(f"needs {name} in NANOTRAIN_TEST_DATA")
    return DATA / name


def real_model(name, weights=True):
    try:
        return hub.fetch(name, weights=weights)
    except UserError as error:
        pytest.skip(f"cannot download: {error}")
