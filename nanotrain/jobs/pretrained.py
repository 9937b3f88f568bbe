"""What --model names: a model, or an adapter on its base, with its tokenizer and the way it was prompted."""

import contextlib
import datetime
import functools
from pathlib import Path
from typing import Any

import torch

from nanotrain import console, hub
from nanotrain.data.templates import Template, choose_template
from nanotrain.data.tokenizer import Tokenizer, tokenizer_in
from nanotrain.errors import UserError
from nanotrain.files import check_version, fingerprint, read_json, sampled_sha256, write_json
from nanotrain.model import adapter, folder, tensor_files
from nanotrain.model.decoder import Decoder

NOTES_FILE, NOTES_VERSION = "nanotrain.json", 1


def write_notes(path: Path, template: str | None, seq_len: int | None, base: str | None = None) -> None:
    """`base` is the fingerprint of the weights under an adapter."""
    write_json(path / NOTES_FILE, {"version": NOTES_VERSION, "template": template, "seq_len": seq_len, "base": base})


def _content_of(files: list[Path]) -> str:
    with contextlib.suppress(FileNotFoundError):  # loading names what is missing
        return fingerprint(list(map(sampled_sha256, files)))
    return ""


class Pretrained:
    """Reads the small files. Weights are downloaded and read only when they are needed."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision, self._has_weights = name, revision, False
        self.folder = self.base_folder = hub.fetch(name, revision, weights=False)
        self.base_name, self.base_revision, self.adapter = name, revision, None
        if (self.folder / adapter.CONFIG_FILE).is_file():
            self.adapter = adapter.AdapterConfig.read(self.folder, name)
            self.base_name = self.adapter.json["base_model_name_or_path"]
            self.base_revision = self.adapter.json.get("revision")
            try:
                self.base_folder = hub.fetch(self.base_name, self.base_revision, weights=False)
            except UserError as error:
                raise UserError(
                    f"{name} is an adapter for the model named in its {adapter.CONFIG_FILE}: {error}"
                ) from None
        self.spec = folder.read_spec(self.base_folder, self.base_name)
        if (self.base_folder / "pytorch_model.bin").exists():  # a dry run should refuse it too
            tensor_files.model_files(self.base_folder, self.base_name)
        self.generation = folder.read_generation_config(self.base_folder) | folder.read_generation_config(self.folder)
        self.notes: dict[str, Any] = {}
        if (self.folder / NOTES_FILE).is_file():
            self.notes = read_json(self.folder / NOTES_FILE)
            check_version(self.folder / NOTES_FILE, self.notes.get("version"), NOTES_VERSION)
            if self.notes.get("template") not in (None, "chat", "instruction", "none"):
                raise UserError(f"{self.folder / NOTES_FILE} names an unknown template. Repair or remove it.")

    @property
    def reference(self) -> str:
        """The base model's name for an adapter_config.json, which must work from any folder."""
        return str(self.base_folder.resolve()) if Path(self.base_name).expanduser().is_dir() else self.base_name

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        own = (self.folder / "tokenizer.json").is_file()
        tokenizer = tokenizer_in(self.folder, self.name) if own else tokenizer_in(self.base_folder, self.base_name)
        if tokenizer.size > self.spec.config.vocab_size:
            raise UserError(
                f"the tokenizer of {self.name} has {tokenizer.size:,} tokens, and its model only "
                f"{self.spec.config.vocab_size:,}. They do not belong together."
            )
        return tokenizer

    @property
    def end_tokens(self) -> list[int]:
        declared = [self.tokenizer.end]
        for value in (self.generation.get("eos_token_id"), self.spec.json.get("eos_token_id")):
            declared += [id_ for id_ in (value if isinstance(value, list) else [value]) if type(id_) is int]
        return list(dict.fromkeys(declared))

    def template(self, choice: str, today: datetime.date | None = None, parse_special: bool = False) -> Template:
        choice = (self.notes.get("template") or choice) if choice == "auto" else choice
        return choose_template(choice, self.tokenizer, today or datetime.date.today(), parse_special)

    def length(self, given: int | None) -> int:
        length = given or min(1024, self.spec.max_length)
        self.spec.check_length(length)
        return length

    def _download(self) -> None:
        if not self._has_weights:
            self.folder = hub.fetch(self.name, self.revision)
            self.base_folder = hub.fetch(self.base_name, self.base_revision) if self.adapter else self.folder
            self._has_weights = True

    @functools.cached_property
    def base_weights(self) -> str:
        """Their fingerprint."""
        self._download()
        return _content_of(tensor_files.model_files(self.base_folder, self.base_name))

    def content(self) -> str:
        """A fingerprint of the configuration and all weights."""
        base, own = self.base_weights, [self.folder / adapter.ADAPTER_FILE] if self.adapter else []
        return fingerprint([base, _content_of([self.base_folder / "config.json", *own])])

    def load(
        self, device: torch.device, dtype: torch.dtype, frozen: bool = True, base_precision: str = "auto"
    ) -> Decoder:
        """`dtype` is what a frozen model will compute in, or else that of the weights."""
        self._download()
        storage = folder.Storage(dtype, frozen, None if base_precision == "auto" else base_precision)
        model = folder.load_model(self.base_folder, self.spec, device, storage)
        model.compute_dtype = dtype
        if self.adapter:
            if self.notes.get("base") and self.notes["base"] != self.base_weights:
                console.say(f"warning: the weights of {self.base_name} have changed since {self.name} was trained.")
            adapter.load_adapter(model, self.spec.family, self.folder, self.adapter)
        return model
