"""run.json: what a run was started with. This is the one place that reads it, in every version (docs/formats.md)."""

import contextlib
import dataclasses
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, files, validation
from nanotrain.config.settings import LENGTHS, Settings, flag

FILE, VERSION = "run.json", 4
_FORMAT = "nanotrain run"

# Of the settings, these hold for one command only, and are not stored.
_PER_COMMAND = (
    *("out", "extend", "overwrite", "allow_new_data", "dry_run", "stop_after_minutes", "track", "push", "public"),
    *("device", "threads", "pass_tokens", "shard", "compile"),
)
# These are stored, and may change. The others change the maths: they make up the run's identity.
_MAY_CHANGE = (
    *("recipe", "recompute", "sample_prompt", "eval_every", "save_every", "save_minutes", "keep", "log_every"),
    *("data", "eval_data", "encoding", "allow_cuts", "model", "revision"),  # the identity holds their content
    *("tokenizer", "template", "size", "vocab_size", "vocab_may_grow", "batch_size", "grad_accum"),  # and their effect
    *("system", "prompt_format", "system_column", "reasoning_column", "ignore_columns", "reward"),
)
DATA = ("content.data", "content.eval_data", "content.examples", "content.tokens")  # of the identity
READING = 3  # in `chosen`: raised by each release that turns the same files into other tokens
_CONTENTS = {
    "content.examples": "content of --data, as --template and the tokenizer turn it into tokens,",
    "content.tokens": "tokenized data",
    "content.has_start": "starting point",
}
_SHAPES_OF_VERSION_1 = {  # the built-in ones, by family, layers and width
    ("llama", 4, 96): "llama-465k",
    ("llama", 4, 128): "python-stdlib",
    ("qwen2", 6, 384): "qwen2-19m",
    ("llama", 4, 256): "builtin:5m",
    ("llama", 6, 384): "builtin:20m",
    ("llama", 12, 512): "builtin:60m",
    ("llama", 16, 768): "builtin:125m",
    ("llama", 24, 1024): "builtin:350m",
}


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    command: str
    origin: str | None = None  # ties checkpoints to their run
    steps: int | None = None  # None until training begins
    identity: dict[str, Any] = field(default_factory=dict)  # what a resume must match
    settings: dict[str, Any] = field(default_factory=dict)  # what it takes over, and may change
    chosen: dict[str, Any] = field(default_factory=dict)  # automatic choices that it reuses

    @classmethod
    def from_json(cls, raw: dict[str, Any], file: Path) -> "RunRecord":
        if raw.get("format") != _FORMAT:
            raise UserError(f"{file} was not written by nanotrain. Choose another --out.")
        files.check_version(file, raw.get("version"), VERSION)
        if not files.is_intact(raw):
            raise UserError(f"{file} is damaged or was edited. Restore it, or choose another --out.")
        record = validation.parsed(raw, cls, file, "Restore it, or choose another --out.")
        record = _from_version_1(record) if raw["version"] == 1 else record
        record = _from_version_2(record) if raw["version"] <= 2 else record
        return _from_version_3(record) if raw["version"] <= 3 else record

    def to_json(self) -> dict[str, Any]:
        return files.with_checksum({"format": _FORMAT, "version": VERSION, **dataclasses.asdict(self)})

    @property
    def shape(self) -> dict[str, Any]:
        """The config.json keys of a pretrained model."""
        return {key.removeprefix("model."): value for key, value in self.identity.items() if key.startswith("model.")}

    def values_for(self, kind: type[Settings]) -> dict[str, Any]:
        stored = (self.identity | self.settings).items()
        return {name: tuple(v) if isinstance(v, list) else v for name, v in stored if name in kind.__dataclass_fields__}

    def differing(self, identity: dict[str, Any]) -> list[str]:
        identity = json.loads(json.dumps(identity))  # tuples become lists
        return [name for name, value in identity.items() if self.identity.get(name) != value]

    def check_matches(self, identity: dict[str, Any], out: Path, extend: bool) -> None:
        differing = self.differing(identity)
        if not differing or (extend and set(differing) <= set(LENGTHS)):
            return
        lines = "\n".join(_difference(name, self.identity.get(name), identity[name]) for name in differing)
        cure = "Go back to those to resume it, choose another --out, or add --overwrite to start again."
        if set(differing) & set(LENGTHS) and not extend:
            cure += " To make the run longer, add --extend."
        if set(differing) & set(DATA):
            if self.chosen.get("reading") != READING:
                cure += " If the files are the same, an earlier release read them in a way that has been corrected."
            cure += " To go on from its checkpoint with the data as it is read now, add --allow-new-data."
        if not self.settings:
            cure += " An earlier release began it, so its --data, --model, --template and --grad-accum must be given."
        raise UserError(f"{out} holds a different run:\n{lines}\n{cure}")


def _difference(name: str, was: Any, now: Any) -> str:
    kind, _, key = name.rpartition(".")
    if kind == "content":
        return f"  the {_CONTENTS.get(name, f'content of {flag(key)}')} differs"
    what = f"the model's {key}" if kind else flag(key).replace("--step-size", "--batch-size times --grad-accum")
    what = what.replace("--reward-names", "--reward")
    return f"  {what} was {json.dumps(was)}, and is now {json.dumps(now)}".replace("null", "not given")


def identity_in(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _PER_COMMAND + _MAY_CHANGE}


def changeable_in(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in _MAY_CHANGE}


def _from_version_1(record: RunRecord) -> RunRecord:
    """It left out, or stored as null, what meant the behaviour of release 0.1, and it had no `settings`."""
    implied = {"state_precision": "fp32"}
    if record.command == "finetune":
        implied["base_precision"] = "auto"
    if record.identity.get("precision") == "fp8":
        implied |= {"fp8_backend": "torch", "fp8_scaling": "current"}
    identity = record.identity | {name: record.identity.get(name) or value for name, value in implied.items()}
    chosen = {name.replace("pace", "throughput"): value for name, value in record.chosen.items()}
    outline = tuple(record.shape.get(key) for key in ("model_type", "num_hidden_layers", "hidden_size"))
    if outline in _SHAPES_OF_VERSION_1:
        chosen["shape"] = _SHAPES_OF_VERSION_1[outline]
    return dataclasses.replace(record, identity=identity, chosen=chosen)


def _from_version_2(record: RunRecord) -> RunRecord:
    """Every row was computed whole, with dropout masks of its own."""
    if record.command != "finetune" or not record.identity:
        return record
    return dataclasses.replace(record, identity=record.identity | {"share_starts": False})


def _from_version_3(record: RunRecord) -> RunRecord:
    """There was one objective."""
    if record.command != "finetune" or not record.identity:
        return record
    return dataclasses.replace(record, identity=record.identity | {"objective": "sft"})


def holding(model: Path) -> Path | None:
    """The run in whose folder a model lies, as final/, a checkpoint or an export does."""
    return next((run for run in model.resolve().parents[:2] if (run / FILE).is_file()), None)


def saved_steps(out: Path) -> list[int]:
    names = os.listdir(out / "checkpoints") if os.path.isdir(out / "checkpoints") else []
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-[1-9][0-9]*", name))


def checkpoint_path(out: Path, step: int) -> Path:
    return out / "checkpoints" / f"step-{step}"


def has_saved(out: Path) -> bool:
    return bool(saved_steps(out)) or os.path.exists(out / "final") or os.path.exists(out / "summary.json")


def is_whole(file: Path) -> bool:
    with contextlib.suppress(UserError):
        return files.is_intact(files.read_json(file))
    return False


def read(out: Path) -> RunRecord | None:
    """From run.json or, where that is lost or damaged, from the copy in the newest checkpoint."""
    if not is_whole(out / FILE):
        for step in reversed(saved_steps(out)):
            state_file = checkpoint_path(out, step) / "state.json"
            copy = files.read_json(state_file).get("run") if is_whole(state_file) else None
            if isinstance(copy, dict) and files.is_intact(copy):
                return RunRecord.from_json(copy, state_file)
    return RunRecord.from_json(files.read_json(out / FILE), out / FILE) if os.path.exists(out / FILE) else None
