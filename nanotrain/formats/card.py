"""The model card, README.md. Only Hub ids enter its YAML header; all other text of the user's is shown as code."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nanotrain.common import console
from nanotrain.formats.hub import CARD_FILE

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(:[^:/]*){0,2}", re.ASCII)
_SETTINGS = (
    *("recipe", "size", "seq_len", "batch_size", "grad_accum", "optimizer", "lr", "embedding_lr", "schedule", "warmup"),
    *("betas", "weight_decay", "clip", "seed", "precision", "state_precision", "template"),
)
_LORA_SETTINGS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "rslora", "base_precision")
_RESULTS = {
    "parameters": "Parameters",
    "trained_parameters": "Trained parameters",
    "steps": "Steps",
    "result_step": "Step of these weights",
    "tokens": "Tokens",
    "seconds": "Seconds",
    "final_loss": "Last training loss",
    "initial_eval_loss": "Held-out loss before training",
    "final_eval_loss": "Last held-out loss",
    "best_eval_loss": "Best held-out loss",
}


def _hub_id(name: str) -> str | None:
    match = _HUB_ID.fullmatch(name)
    return match[1] if match and not os.path.exists(name.partition("/")[0]) else None


def _code(text: str) -> str:
    """Of a path, only the last part: a card may be published."""
    text = " ".join(console.printable(text if _hub_id(text) else Path(text).name or text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return f"{fence}{space}{text}{space}{fence}"


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4f}".rstrip("0").rstrip(".")


def _write(folder: Path, base: str | None, data: Iterable[str], is_adapter: bool, body: list[str]) -> None:
    from huggingface_hub import ModelCardData

    header = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["nanotrain", "lora"] if is_adapter else ["nanotrain"],
        base_model=_hub_id(base) if base else None,
        datasets=list(dict.fromkeys(filter(None, map(_hub_id, data)))) or None,
    )
    lines = ["---", header.to_yaml(), "---", "", *body, ""]
    (folder / CARD_FILE).write_text("\n".join(lines), encoding="utf-8", errors="backslashreplace")


def write(folder: Path, summary: dict[str, Any], base: str | None) -> None:
    """`base` names the weights that the run started from."""
    settings, names = summary["settings"], [source["name"] for source in summary["sources"]]
    is_adapter = bool(settings.get("lora"))
    what = "A model trained from scratch"
    if base:
        what = f"{'A LoRA adapter for' if is_adapter else 'A model trained onwards from'} {_code(base)}, made"
    body = [f"{what} with nanotrain {summary['versions']['nanotrain']}.", "", "## Data", ""]
    body += [f"- {_code(source['name'])}: {source['tokens']:,} tokens" for source in summary["sources"]]
    body += ["", "## Settings", ""]
    for name in _SETTINGS + _LORA_SETTINGS if is_adapter else _SETTINGS:
        if (value := settings.get(name)) is not None:
            body.append(f"- {name}: {_code(value if isinstance(value, str) else json.dumps(value))}")
    body += ["", "## Results", "", "Losses are nats for each scored token.", ""]
    body += [f"- {title}: {_number(summary[key])}" for key, title in _RESULTS.items() if summary[key] is not None]
    _write(folder, base, names, is_adapter, body)


def write_exported(folder: Path, card: Path | None, name: str, merged_into: str | None) -> None:
    """Keeps the card of the source, which may hold its licence."""
    if not card:
        return _write(folder, merged_into or name, [], False, [f"Exported from {_code(name)} with nanotrain."])
    text = card.read_bytes()
    if merged_into:
        text = re.sub(rb'(?m)^library_name: "?peft"?', b'library_name: "transformers"', text, count=1)
        text += b"\nIn these files, the adapter is merged into its base model.\n"
    (folder / CARD_FILE).write_bytes(text)
    return None
