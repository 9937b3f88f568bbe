"""BANKING77 as chats: a customer's question, and its label as the answer."""

import csv
import random
from pathlib import Path
from typing import Any


def chats(path: Path, lists_labels: bool = True) -> list[dict[str, Any]]:
    """Shuffled, because the file is sorted by label."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    labels = ", ".join(sorted({row["category"] for row in rows}))
    system = [{"role": "system", "content": f"Answer with one of these intents: {labels}."}] * lists_labels
    return [
        {
            "prompt": [*system, {"role": "user", "content": row["text"].strip()}],
            "completion": [{"role": "assistant", "content": row["category"]}],
        }
        for row in rows
    ]
