"""What a job asks a Session to train: a model, its data and an objective."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanotrain.config.defaults import Choices
from nanotrain.data import Loader, Tally, Template, Tokenizer
from nanotrain.formats.hf import adapter, calibration, model_folder, pretrained, tensor_files
from nanotrain.formats.hf.spec import Spec
from nanotrain.model import Decoder, lora
from nanotrain.train import objectives, optimizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    choices: Choices
    objective: objectives.Objective
    spec: Spec
    start: pretrained.Pretrained | None  # None trains from scratch
    adapter_config: adapter.AdapterConfig | None = None  # None trains all weights
    tokenizer: Tokenizer
    template: Template | None = None
    notes: pretrained.Notes = dataclasses.field(default_factory=pretrained.Notes)  # how its rows became prompts
    prompt_keys: np.ndarray | None = None
    generation: dict[str, Any]  # generation_config.json
    loader: Loader
    uniform: bool = False  # whether the examples are windows, all of one length
    shares_starts: bool = False  # whether what rows begin with alike is computed once
    keeps_best: bool = False  # the model is measured before training too, and the best checkpoint is the result
    input_squares: calibration.StoredStatistics | None = None  # what its int4 base is fitted to
    sample: Callable[[Decoder], str] | None

    lengths: np.ndarray  # of the rows or documents
    tally: Tally
    description: dict[str, str]  # for the opening lines
    counts: dict[str, Any]  # for summary.json

    @functools.cached_property
    def meta_model(self) -> Decoder:
        """It has no weights, and only what is trained requires gradients."""
        model = model_folder.on_meta(self.spec)
        if self.adapter_config:
            self.adapter_config.apply(model.requires_grad_(False), self.spec.family, seed=0)
        return model

    @property
    def mean_row_length(self) -> float:
        """A completion is guessed to take half of its limit."""
        written = self.objective.max_new_tokens / 2 if isinstance(self.objective, objectives.OnPolicy) else 0
        return float(self.loader.mean_length) / self.objective.rows_per_group + written

    def training_rows(self) -> Iterator[np.ndarray]:
        """The tokens of each, in the order of the first epoch."""
        groups = (self.objective.group(self.loader.at(index)) for index in range(self.loader.epoch))
        return (row.tokens for group in groups for row in group.rows)

    def sampling_bytes(self, groups: int) -> int:
        if not isinstance(objective := self.objective, objectives.OnPolicy):
            return 0
        prompts = groups // objective.groups_per_example
        return objective.sampling_bytes(self.meta_model, prompts, float(self.loader.mean_length))

    def build(
        self,
        storage: model_folder.Storage,
        device: torch.device,
        seed: int,
        for_muon: bool,
        deferred: Collection[str] = (),
    ) -> Decoder:
        """`deferred` names parameters of the starting model that are not read, and stay on the meta device."""
        if not self.start:
            model = Decoder(self.spec.config)
            model.initialize(seed)
            if for_muon:
                optimizer.rescale_for_muon(model)
            return model.to(device, storage.dtype)
        if self.input_squares is not None:
            storage = calibration.applied(storage, self.start, self.input_squares)
        model, config = self.start.load(device, storage, deferred), self.adapter_config
        if config and self.start.adapter:
            lora.train_rows(model, config.rows(model, self.spec.family))
            lora.set_dropout(model, config.json["lora_dropout"])
        elif config:
            config.apply(model, self.spec.family, seed)
        return model

    def writer(self, model: Decoder, dtype: torch.dtype) -> tensor_files.FolderWriter:
        if self.adapter_config:
            with_tables = bool(self.start and self.start.replaces_tables)
            writer = adapter.writer(model, self.spec.family, self.adapter_config, self.generation, with_tables)
        else:
            source = self.start.base_folder if self.start else None
            writer = model_folder.writer(model, self.spec, self.generation, dtype, source)
        return dataclasses.replace(writer, save_extras=self._save_tokenizer_and_notes)

    def _save_tokenizer_and_notes(self, folder: Path) -> None:
        start, template = self.start, self.template
        notes = dataclasses.replace(self.notes, template=template.kind) if template else self.notes
        if start and not template:  # plain text leaves the model's way of being prompted as it was
            notes = dataclasses.replace(start.notes, columns=notes.columns or start.notes.columns)
        templates = template.to_save if template else (None, None)
        self.tokenizer.save(folder, self.spec.max_length, *templates, notes.system)
        if self.input_squares:
            calibration.write(folder, self.input_squares)
        base = start.base_weights if start and self.adapter_config else None
        local_base = start.base_in_full if start and base and not start.base_commit else None
        dataclasses.replace(notes, seq_len=self.choices.seq_len, base=base, local_base=local_base).save(folder)
