"""Writes a model, or an adapter merged into its base, as a transformers folder or a GGUF file, and uploads it."""

import dataclasses
import os
from pathlib import Path

import torch

from nanotrain.common import UserError, console, files
from nanotrain.config.settings import Export
from nanotrain.formats.gguf.file import is_gguf
from nanotrain.formats.hf import card, hub, model_folder, pretrained, tensor_files, upload
from nanotrain.inference.confidence import Confidence
from nanotrain.jobs.export_gguf import GgufExport
from nanotrain.model import Decoder, lora
from nanotrain.ops.hardware import DTYPES


def _dtype(settings: Export) -> str:
    name = "fp16" if settings.dtype == "f16" else settings.dtype or ("fp16" if settings.gguf else "fp32")
    if name.startswith("q") and not settings.gguf:
        raise UserError(f"--dtype {name} is a format of GGUF. Add --gguf, or choose fp32, bf16 or fp16.")
    if settings.data and not name.startswith("q"):
        needed = "--dtype q4_1 or q8_0" if settings.gguf else "--gguf with --dtype q4_1 or q8_0"
        raise UserError(f"--data shows what a quantised GGUF file loses. Add {needed}.")
    return name


def _out(settings: Export, dtype: str) -> Path:
    if settings.out:
        out = Path(os.path.abspath(settings.out))
    else:
        model, label = Path(settings.model), "merged" if settings.merge else dtype
        label = f"{dtype.replace('fp', 'f')}.gguf" if settings.gguf else label
        if (model / "run.json").is_file():
            out = model / (f"{model.resolve().name}-{label}" if settings.gguf else label)
        else:
            out = Path(f"{model.resolve()}-{label}") if model.is_dir() else Path("runs", f"{model.name}-{label}")
    if out.suffix == ".gguf" and not settings.gguf:
        raise UserError(f"{out} would be a transformers folder. Add --gguf, or choose another name.")
    if settings.gguf and out.is_dir():
        raise UserError(f"{out} is a folder, and --gguf writes one file. Name that file, such as {out / 'model.gguf'}.")
    files.check_is_free(out)
    return out


def _plain_model(start: pretrained.Pretrained, dtype: str) -> Decoder:
    model, rounded = start.load(torch.device("cpu"), model_folder.Storage()), DTYPES.get(dtype, torch.float16)
    lora.merge(model, rounded)
    if not all(parameter.to(rounded).isfinite().all() for parameter in model.parameters()):
        raise UserError(f"some weights of {start.name} are not finite in {dtype}. Try --dtype fp32.")
    return model


def _write_folder(path: Path, start: pretrained.Pretrained, dtype: str, repository: str | None) -> None:
    tokenizer, model = start.tokenizer, _plain_model(start, dtype)
    path.mkdir()
    generation = start.generation
    if start.adapter:  # peft saves no generation_config.json, so a new end token may be in the tokenizer alone
        ends = start.end_tokens
        generation = generation | {"eos_token_id": ends if len(ends) > 1 else ends[0]}
    writer = model_folder.writer(model, start.spec, generation, DTYPES[dtype], start.base_folder)
    writer.save(path, dict(model.named_parameters()))
    tokenizer.save(path, start.spec.max_length, system=start.info.system)
    dataclasses.replace(start.info, base=None, local_base=None).save(path)
    if fit := Confidence.read(start.folder):
        fit.save(path)
    merged_into = start.base_name if start.adapter else None
    card.write_exported(path, hub.fetch_card(start.name, start.folder), start.name, merged_into, repository)


def _write(settings: Export) -> Path:
    start, dtype = pretrained.Pretrained(settings.model, settings.revision), _dtype(settings)
    if start.adapter and not settings.merge and not settings.gguf:
        raise UserError(f"{settings.model} is an adapter, which peft loads as it is. Add --merge or --gguf.")
    if not settings.gguf:
        start.check_is_all_text()
    if settings.merge and not start.adapter:
        console.note(f"{settings.model} is no adapter, so there is nothing to merge")
    out, gguf = _out(settings, dtype), GgufExport(settings, start, dtype) if settings.gguf else None
    if settings.push:
        upload.check(settings.push, settings.public, "gguf" if gguf else "model")
    with files.writing_alone(out):
        if gguf:
            gguf.write(out, _plain_model(start, dtype))
        else:
            with files.atomic(out, replaces=False) as partial:
                _write_folder(partial, start, dtype, settings.push)
            console.say(f"Wrote {out}")
    if start.info.prompt_format:
        console.note(f"other programs must be given prompts in the run's format, {start.info.prompt_format!r:.200}")
    return out


def run(settings: Export) -> Path:
    """Returns what it wrote. With --push and nothing to convert, what --model names is uploaded as it is."""
    path = Path(settings.model)
    converts = settings.merge or settings.gguf or settings.dtype or settings.out or settings.data
    if not settings.push or converts or not path.exists():
        path = _write(settings)
    elif not is_gguf(path):
        start = pretrained.Pretrained(settings.model)
        path = start.folder
        weights = [path / hub.ADAPTER_FILE] if start.adapter else tensor_files.model_files(path, start.name)
        tensor_files.read_headers(*weights)  # refuses what is missing or cut short
    if settings.push:
        upload.push(path, settings.push, settings.public)
    return path
