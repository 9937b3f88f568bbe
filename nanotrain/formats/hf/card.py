"""The model card, README.md. Only Hub ids enter its YAML header; all other text of the user's is shown as code."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from nanotrain.common import console, files, statistics
from nanotrain.formats.hf import adapter, tensor_files
from nanotrain.formats.hf.hub import ADAPTER_CONFIG_FILE, ADAPTER_FILE, CARD_FILE
from nanotrain.formats.hf.pretrained import TrainingInfo
from nanotrain.model.families import DECODER, FAMILIES
from nanotrain.model.families.base import HEAD

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(:[^:/]*){0,2}", re.ASCII)
_SOURCE_OPTIONS = re.compile(r"#[\w-]+=.*", re.DOTALL)
_USAGE = re.compile(rb"(?m)^## Use\s+```python\s+(?:from .*\s+)+name = [^`]*```\r?\n")


def _hub_id(name: str) -> str | None:
    match = _HUB_ID.fullmatch(name)
    return match[1] if match and not os.path.exists(name.partition("/")[0]) else None


def _quoted(text: str) -> str:
    text = " ".join(console.printable(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * ("`" in text)
    return f"{fence}{space}{text}{space}{fence}"


def _code(value: Any) -> str:
    """Of a path, only the last part: a card may be published."""
    text = value if isinstance(value, str) else json.dumps(value)
    return _quoted(text if _hub_id(text) else Path(text).name or text)


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4f}".rstrip("0").rstrip(".")


def _render(template: str, **values: Any) -> str:
    source = Path(__file__).with_name(template).read_text(encoding="utf-8")
    return jinja2.Template(source, trim_blocks=True, keep_trailing_newline=True).render(values)


def _stored_vocab_size(folder: Path) -> int | None:
    """That of an adapter's own embedding or head, if it has one."""
    if not (folder / ADAPTER_CONFIG_FILE).is_file():
        return None
    tables = {HEAD, *(family.modules["embedding"].rpartition(".")[2] for family in FAMILIES.values())}
    endings = tuple(f".{table}.weight" for table in tables)
    entries = adapter.read_entries(folder, str(folder), FAMILIES["llama"])  # which renames nothing
    return next((entry.shape[0] for name, entry in entries.items() if name.endswith(endings) and entry.shape), None)


def _is_multimodal(folder: Path) -> bool:
    if (folder / ADAPTER_CONFIG_FILE).is_file():
        return any(DECODER in name for name in tensor_files.read_headers(folder / ADAPTER_FILE))
    return (folder / "config.json").is_file() and "text_config" in files.read_json(folder / "config.json")


def _usage(folder: Path, repository: str | None) -> str:
    """Lines that load the files in `folder`, and prompt the model as it was trained."""
    return _render(
        "usage.md.jinja",
        name=repository if repository and _HUB_ID.fullmatch(repository) else None,
        is_adapter=(folder / ADAPTER_CONFIG_FILE).is_file(),
        auto_model="AutoModelForImageTextToText" if _is_multimodal(folder) else "AutoModelForCausalLM",
        vocab_size=_stored_vocab_size(folder),
        is_chat=(folder / "chat_template.jinja").is_file() and TrainingInfo.read(folder).template != "none",
    )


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
    (folder / CARD_FILE).write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def write(folder: Path, summary: dict[str, Any], base: str | None) -> None:
    """`base` names the weights that the run started from."""
    usage = _usage(folder, summary["settings"].get("push"))
    sources = [source | {"name": _SOURCE_OPTIONS.sub("", source["name"])} for source in summary["sources"]]
    values = summary | {"sources": sources, "base": base, "usage": usage, "info": TrainingInfo.read(folder)}
    body = _render(
        "card.md.jinja", **values, code=_code, quoted=_quoted, number=_number, described=statistics.described
    )
    _write(folder, base, [source["name"] for source in sources], (folder / ADAPTER_FILE).is_file(), body)


def write_exported(folder: Path, card: Path | None, name: str, merged_into: str | None, repository: str | None) -> None:
    """Keeps the card of the source, which may hold its licence, but not our lines for loading the source."""
    usage = _usage(folder, repository)
    if not card:
        body = f"Exported from {_code(name)} with nanotrain.\n\n{usage}"
        return _write(folder, merged_into or name, [], False, body)
    text, has_usage = _USAGE.subn(lambda _: usage.encode(), card.read_bytes(), count=1)
    if merged_into:
        text = re.sub(rb'(?m)^library_name: "?peft"?', b'library_name: "transformers"', text, count=1)
        text += b"\nIn these files, the adapter is merged into its base model.\n"
        text += b"" if has_usage else f"\n{usage}".encode()
    (folder / CARD_FILE).write_bytes(text)
    return None
