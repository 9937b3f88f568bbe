"""run.json: what a run was started with. This is the one place that reads it (internals/formats.md)."""

import contextlib
import dataclasses
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nanotrain.common import UserError, console, files, validation
from nanotrain.config import migrations
from nanotrain.config.settings import LENGTHS, Settings, flag

FILE, VERSION = "run.json", 5
_FORMAT = "nanotrain run"

# Of the settings, these hold for one command only, and are not stored.
_PER_COMMAND = (
    *("out", "extend", "overwrite", "allow_new_data", "dry_run", "stop_after_minutes", "track", "push", "public"),
    *("device", "threads", "pass_tokens", "shard", "compile", "cuda_graphs", "self_check", "names_data", "classify"),
)
# These decide how sources become tokens. They may change where their effect does not.
READING = (
    *("encoding", "tokenizer", "template", "size", "vocab_size"),
    *("system", "prompt_format", "system_column", "reasoning_column", "ignore_columns"),
)
# These are stored, and may change. The others change the maths: they make up the run's identity.
_MAY_CHANGE = (
    *("recipe", "recompute", "sample_prompt", "eval_every", "save_every", "save_minutes", "keep", "log_every"),
    *("data", "eval_data", "model", "revision", "reward", "loss", "teacher"),  # the identity has their content or names
    *(*READING, "allow_cuts", "vocab_may_grow", "batch_size", "grad_accum"),  # and their effect
)
DATA = ("content.data", "content.eval_data", "content.examples", "content.tokens")  # of the identity
_CONTENTS = {
    "content.examples": "content of --data, as --template and the tokenizer turn it into tokens,",
    "content.tokens": "tokenized data",
    "content.has_start": "starting point",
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
        migrations.run_json(vars(record), raw["version"])
        return record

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
            if "inputs" in self.chosen:
                cure += f" To go on with the data that it has stored, give --out {console.quoted(out)} without --data."
            else:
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
    what = re.sub("-names?$", "", what)
    return f"  {what} was {json.dumps(was)}, and is now {json.dumps(now)}".replace("null", "not given")


def identity_in(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _PER_COMMAND + _MAY_CHANGE}


def changeable_in(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in _MAY_CHANGE}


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
