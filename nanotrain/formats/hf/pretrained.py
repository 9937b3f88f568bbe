"""What --model names: a model, or an adapter on its base, with its tokenizer and the way it was prompted."""

import contextlib
import dataclasses
import datetime
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanotrain.common import UserError, console, files, validation
from nanotrain.config import defaults, run_record
from nanotrain.data.chat.templates import Kind, Template, choose_template
from nanotrain.data.tokenizer import jinja
from nanotrain.data.tokenizer.tokenizer import Tokenizer, tokenizer_in
from nanotrain.formats.hf import adapter, hub, model_folder, tensor_files
from nanotrain.formats.hf.adapter_config import AdapterConfig
from nanotrain.formats.hf.spec import Spec
from nanotrain.formats.hf.tensor_files import TensorSlice
from nanotrain.model import Decoder

INFO_VERSION = 2
CLASSIFIER_BASE = "base"  # in its run's folder
_IMAGE_TOKEN = "<image_soft_token>"  # Gemma 3's models for text have it in their tokenizer, and no row for it


@dataclasses.dataclass(frozen=True)
class TrainingInfo:
    """nanotrain.json: how a model was trained, so that it is prompted and scored in the same way."""

    template: Kind | None = None
    seq_len: validation.PositiveInt | None = None
    base: str | None = None  # the fingerprint of the weights under an adapter
    local_base: str | None = None  # that of all their bytes and the config, where no commit names them
    system: str | None = None
    prompt_format: str | None = None
    columns: dict[str, str] = dataclasses.field(default_factory=dict)  # those that were named, by their roles
    further_columns: tuple[str, ...] = ()  # those that were read beside the prompt and the response
    ignored_columns: tuple[str, ...] = ()
    parse_special_tokens: bool = False
    longest_response: validation.NonNegativeInt = 0  # in tokens
    reasons: bool = False  # whether responses had reasoning
    labels: tuple[str, ...] = ()
    schema: dict[str, Any] | None = None  # of the responses, if they are JSON

    @classmethod
    def read(cls, folder: Path) -> "TrainingInfo":
        if not (folder / hub.INFO_FILE).is_file():
            return cls()
        record = files.read_json(folder / hub.INFO_FILE)
        files.check_version(folder / hub.INFO_FILE, record.get("version"), INFO_VERSION)
        return validation.parsed(record, cls, folder / hub.INFO_FILE, "Repair or remove it.")

    def save(self, folder: Path) -> None:
        files.write_json(folder / hub.INFO_FILE, {"version": INFO_VERSION, **dataclasses.asdict(self)})


def _content_of(paths: list[Path]) -> str:
    with contextlib.suppress(FileNotFoundError):  # loading names what is missing
        return files.fingerprint(list(map(files.sampled_sha256, paths)))
    return ""


def _read_table(entry: tensor_files.Entry, spec: Spec, origin: str) -> Tensor:
    like = torch.empty(spec.config.vocab_size, spec.config.hidden_size, device="meta")
    tensor_files.check_entries({entry.name: entry}, {entry.name: TensorSlice("table")}, {"table": like}, origin)
    return tensor_files.read_tensor(entry)


class Pretrained:
    """Reads the small files, and the shapes in an adapter's. A model's weights are fetched only when needed."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        """For an adapter in a local folder, `revision` is that of its base."""
        self.name = name
        self.folder = self.base_folder = hub.fetch(name, revision, weights=False)
        self.commit = hub.commit_of(name, self.folder)
        self.base_name, self.adapter = name, None
        if (self.folder / hub.ADAPTER_CONFIG_FILE).is_file():
            self.adapter = AdapterConfig.read(self.folder, name)
            self.base_name = self.adapter.json["base_model_name_or_path"]
            if (run := run_record.holding(self.folder)) and self.adapter.json.get("modules_to_save"):
                is_its_own = Path(self.base_name).name == CLASSIFIER_BASE and (run / CLASSIFIER_BASE).is_dir()
                self.base_name = str(run / CLASSIFIER_BASE) if is_its_own else self.base_name  # the run may have moved
            base_revision = (not self.commit and revision) or self.adapter.json.get("revision")
            try:
                self.base_folder = hub.fetch(self.base_name, base_revision, weights=False)
            except UserError as error:
                problem = f"{name} is an adapter for the model named in its {hub.ADAPTER_CONFIG_FILE}"
                cure = " If the Hub has lost that commit, try --revision main." * bool(
                    base_revision and not self.commit
                )
                raise UserError(f"{problem}: {error}{cure}") from None
        self.base_commit = hub.commit_of(self.base_name, self.base_folder)
        self.spec = self.base_spec = model_folder.read_spec(self.base_folder, self.base_name)
        if self.spec.unknown_keys:
            keys = console.printable(", ".join(self.spec.unknown_keys))
            model = f"transformers' {self.spec.family.architecture}"
            console.note(f"the config.json of {self.base_name} has {keys:.200}, which is ignored here as in {model}")
        if (self.base_folder / "pytorch_model.bin").exists():  # a dry run should refuse it too
            tensor_files.model_files(self.base_folder, self.base_name)
        self.generation = model_folder.read_generation_config(self.base_folder)
        self.generation |= model_folder.read_generation_config(self.folder)
        self.info = TrainingInfo.read(self.folder)
        self.replaces_tables = False  # whether the adapter has a frozen embedding or head that its base lacks
        if self.adapter:
            self._fit_to_adapter(self.adapter)

    def _fit_to_adapter(self, config: AdapterConfig) -> None:
        """An adapter may change the size of the vocabulary, which only its tensors show, and untie the head."""
        hub.fetch_weights(self.name, self.folder)
        family, base = self.base_spec.family, self.base_spec.config
        entries = adapter.read_entries(self.folder, self.name, family)
        self.adapter = config = adapter.with_current_names(config, entries)
        tables = adapter.table_entries(entries, family)
        size = adapter.stored_vocab_size(entries, family) or base.vocab_size
        if not tables and any(id_ >= size for ids in config.listed_rows(family).values() for id_ in ids):
            size = max(size, self._stored_tokenizer.size)  # as AutoPeftModel resizes
        tied = base.tied and not config.unties(family)
        self.spec = self.base_spec.changed(vocab_size=size, tie_word_embeddings=tied)
        self.replaces_tables = size != base.vocab_size or bool(tables.keys() - config.saved_tables(family, base.tied))

    def check_is_all_text(self) -> None:
        """Before it is trained or merged. Text gives the same results without the rest."""
        if self.adapter and adapter.adapts_other_parts(self.folder, self.base_spec.family):
            raise UserError(
                f"{self.name} also adapts parts for images or sound, which would be lost. Merge it with peft first."
            )

    @property
    def reference(self) -> str:
        """The base model's name for an adapter_config.json, which must work from any folder."""
        return str(self.base_folder.resolve()) if Path(self.base_name).expanduser().is_dir() else self.base_name

    @functools.cached_property
    def _stored_tokenizer(self) -> Tokenizer:
        own = (self.folder / "tokenizer.json").is_file()
        tokenizer = tokenizer_in(self.folder, self.name) if own else tokenizer_in(self.base_folder, self.base_name)
        # The system message is in the templates for other programs. We add it to the conversation instead.
        prefix = jinja.system_prefix(self.info.system)
        tokenizer.chat_template, tokenizer.tool_template = (t and t.removeprefix(prefix) for t in tokenizer.templates)
        return tokenizer

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._stored_tokenizer
        if tokenizer.special.get(_IMAGE_TOKEN) == self.spec.config.vocab_size == tokenizer.size - 1:
            tokenizer.leave_out(_IMAGE_TOKEN)
        if tokenizer.size > self.spec.config.vocab_size:
            saving = "save_pretrained(folder, save_embedding_layers=True)" if self.adapter else "save_pretrained"
            raise UserError(
                f"the tokenizer of {self.name} has {tokenizer.size:,} tokens, and its model only "
                f"{self.spec.config.vocab_size:,}. They do not belong together. If you added tokens, call "
                f"resize_token_embeddings(len(tokenizer)) on the model before {saving}."
            )
        return tokenizer

    @property
    def end_tokens(self) -> list[int]:
        declared = [self.tokenizer.end]
        for record in (self.generation, self.spec.wrapper or {}, self.spec.json):
            value = record.get("eos_token_id")
            declared += [id_ for id_ in (value if isinstance(value, list) else [value]) if type(id_) is int]
        return list(dict.fromkeys(declared))

    def stop_tokens(self, template: Template | None) -> list[int]:
        return list(dict.fromkeys([*self.end_tokens, *template.stops])) if template else self.end_tokens

    def template(self, choice: str, today: datetime.date | None = None, parse_special: bool = False) -> Template:
        if choice == "auto":
            choice = self.info.template or choice
        return choose_template(choice, self.tokenizer, today or datetime.date.today(), parse_special)

    def length(self, given: int | None) -> int:
        length = given or min(defaults.SEQ_LEN, self.spec.max_length)
        self.spec.check_length(length)
        return length

    def _download(self) -> None:
        hub.fetch_weights(self.base_name, self.base_folder)

    @functools.cached_property
    def base_weights(self) -> str:
        """Their fingerprint."""
        self._download()
        return _content_of(tensor_files.model_files(self.base_folder, self.base_name))

    @functools.cached_property
    def base_in_full(self) -> str:
        """A fingerprint of every byte of its tensors, however they are sharded, and of its config."""
        self._download()
        entries = tensor_files.read_headers(*tensor_files.model_files(self.base_folder, self.base_name))
        config = files.read_json(self.base_folder / "config.json") | {"transformers_version": None}
        return files.fingerprint([config, {name: tensor_files.checksum(entry) for name, entry in entries.items()}])

    def _has_its_base(self) -> bool:
        if self.info.local_base:
            return self.info.local_base == self.base_in_full
        return not self.info.base or self.base_weights in ("", self.info.base)

    def content(self) -> str:
        """A fingerprint of the configuration and all weights."""
        base = self.base_weights  # first, because it downloads
        own = [self.folder / hub.ADAPTER_FILE] if self.adapter else []
        return files.fingerprint([base, _content_of([self.base_folder / "config.json", *own])])

    def stored_table(self, table: str) -> Tensor:
        """The "embedding" or "head" that the adapter stores, or else its base, without loading the rest."""
        self._download()
        if self.adapter:
            family = self.spec.family
            own = adapter.table_entries(adapter.read_entries(self.folder, self.name, family), family)
            if table in own:
                return _read_table(own[table], self.spec, self.name)
        name = self.spec.family.modules["embedding" if self.base_spec.config.tied else table]
        entries = model_folder.weight_entries(self.base_folder, self.base_spec)
        if f"{name}.weight" not in entries:
            raise UserError(f"{self.base_name} lacks {name}.weight: its weights and its config do not belong together.")
        return _read_table(entries[f"{name}.weight"], self.base_spec, self.base_name)

    def load(self, device: torch.device, storage: model_folder.Storage, deferred: Collection[str] = ()) -> Decoder:
        self._download()
        if self.adapter and not self._has_its_base():
            raise UserError(
                f"the files of {self.base_name} have changed since {self.name} was trained on them. Restore them, "
                f"or name the earlier ones with --revision, or as base_model_name_or_path in {hub.ADAPTER_CONFIG_FILE}."
            )
        model = model_folder.load_model(self.base_folder, self.base_spec, device, storage, deferred)
        if self.adapter:
            adapter.load_adapter(model, self.spec.family, self.folder, self.adapter, self.spec.config.vocab_size)
        return model
