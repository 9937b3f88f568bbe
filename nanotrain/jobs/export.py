"""Writes a model, or an adapter merged into its base, as a plain transformers folder."""

import os
from pathlib import Path

import torch

from nanotrain import console
from nanotrain.errors import UserError
from nanotrain.files import atomic
from nanotrain.jobs.pretrained import Pretrained, write_notes
from nanotrain.model import folder, lora
from nanotrain.settings import Export
from nanotrain.train.hardware import DTYPES


def _out(settings: Export) -> Path:
    if settings.out:
        return Path(os.path.abspath(Path(settings.out).expanduser()))
    model, label = Path(settings.model).expanduser(), "merged" if settings.merge else settings.dtype
    if (model / "run.json").is_file():
        return model / label
    return Path(f"{model.resolve()}-{label}") if model.is_dir() else Path("runs", f"{model.name}-{label}")


def run(settings: Export) -> None:
    start, out, dtype = Pretrained(settings.model, settings.revision), _out(settings), DTYPES[settings.dtype]
    if start.adapter and not settings.merge:
        raise UserError(f"{settings.model} is an adapter, which peft loads as it is. Add --merge for a plain model.")
    if settings.merge and not start.adapter:
        console.note(f"{settings.model} is no adapter, so there is nothing to merge")
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already, and nothing is overwritten. Remove it, or choose another --out.")
    tokenizer, model = start.tokenizer, start.load(torch.device("cpu"), torch.float32)
    lora.merge(model, dtype)
    if not all(parameter.to(dtype).isfinite().all() for parameter in model.parameters()):
        raise UserError(f"some weights of {settings.model} are not finite in {settings.dtype}. Try --dtype fp32.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic(out) as partial:
        partial.mkdir()
        folder.ModelWriter(model, start.spec, start.generation, dtype).save(partial)
        tokenizer.save(partial, start.spec.max_length)
        write_notes(partial, start.notes.get("template"), start.notes.get("seq_len"))
    console.say(f"Wrote {out}")
