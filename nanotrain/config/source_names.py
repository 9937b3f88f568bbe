"""What the text of --data says, before any data is read."""

import contextlib
import math
import os
from pathlib import Path

from nanotrain.common import UserError
from nanotrain.common.files import read_json

PREPARED = "prepared.json"


def split_weight(text: str) -> tuple[str, float | None]:
    name, at, weight = text.rpartition("@")
    if not at or os.path.exists(text):
        return text, None
    try:
        value = float(weight.removesuffix("%"))
    except ValueError:
        return text, None
    if not (math.isfinite(value) and 1e-9 <= value <= 1e15):
        raise UserError(f"the weight in {text} must be a positive number. To leave a source out, remove it.")
    return name, value


def stem(text: str) -> str:
    """A source's short name. A prepared folder goes by that of the first source that it was made from."""
    name = split_weight(text)[0]
    with contextlib.suppress(UserError, LookupError, TypeError):
        name = str(read_json(Path(name, PREPARED))["sources"][0]["name"])
    return Path(name).stem
