"""The model card, README.md. Only Hub ids enter its YAML header; all other text of the user's is shown as code."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from nanotrain.common import console
from nanotrain.formats.hub import CARD_FILE

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(:[^:/]*){0,2}", re.ASCII)


def _hub_id(name: str) -> str | None:
    match = _HUB_ID.fullmatch(name)
    return match[1] if match and not os.path.exists(name.partition("/")[0]) else None


def _code(value: Any) -> str:
    """Of a path, only the last part: a card may be published."""
    text = value if isinstance(value, str) else json.dumps(value)
    text = " ".join(console.printable(text if _hub_id(text) else Path(text).name or text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return f"{fence}{space}{text}{space}{fence}"


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4f}".rstrip("0").rstrip(".")


def _write(folder: Path, base: str | None, data: Iterable[str], is_adapter: bool, body: str) -> None:
    from huggingface_hub import ModelCardData

    header = ModelCardData(
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["nanotrain", "lora"] if is_adapter else ["nanotrain"],
        base_model=_hub_id(base) if base else None,
        datasets=list(dict.fromkeys(filter(None, map(_hub_id, data)))) or None,
    )
    text = f"---\n{header.to_yaml()}\n---\n\n{body}"
    (folder / CARD_FILE).write_text(text, encoding="utf-8", errors="backslashreplace")


def write(folder: Path, summary: dict[str, Any], base: str | None) -> None:
    """`base` names the weights that the run started from."""
    template = jinja2.Template(Path(__file__).with_name("card.md.jinja").read_text(), trim_blocks=True)
    body = template.render(summary, base=base, code=_code, number=_number)
    names = [source["name"] for source in summary["sources"]]
    _write(folder, base, names, bool(summary["settings"].get("lora")), body)


def write_exported(folder: Path, card: Path | None, name: str, merged_into: str | None) -> None:
    """Keeps the card of the source, which may hold its licence."""
    if not card:
        return _write(folder, merged_into or name, [], False, f"Exported from {_code(name)} with nanotrain.\n")
    text = card.read_bytes()
    if merged_into:
        text = re.sub(rb'(?m)^library_name: "?peft"?', b'library_name: "transformers"', text, count=1)
        text += b"\nIn these files, the adapter is merged into its base model.\n"
    (folder / CARD_FILE).write_bytes(text)
    return None
