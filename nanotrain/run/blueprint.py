"""The model to train, before it has weights: how it is built, and how it is saved."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanotrain.common import console
from nanotrain.config.settings import Training
from nanotrain.data import Tokenizer
from nanotrain.formats.hf import adapter, calibration, model_folder, tensor_files
from nanotrain.formats.hf.adapter_config import AdapterConfig
from nanotrain.formats.hf.classifier import Classifier
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained, TrainingInfo
from nanotrain.formats.hf.spec import Spec
from nanotrain.formats.hf.tensor_files import RowSource, stored_modules
from nanotrain.model import Decoder, lora
from nanotrain.run import setup
from nanotrain.train import distributed, optimizer
from nanotrain.train.machine import Machine
from nanotrain.train.trainer import Trainer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blueprint:
    spec: Spec
    start: Pretrained | None  # None trains from scratch
    adapter_config: AdapterConfig | None = None  # None trains all weights
    tokenizer: Tokenizer
    templates: tuple[str | None, str | None] = None, None  # for chats and for tools, if not the tokenizer's own
    info: TrainingInfo
    generation: dict[str, Any]  # generation_config.json
    input_squares: calibration.StoredStatistics | None = None  # what its int4 base is fitted to

    @functools.cached_property
    def meta_model(self) -> Decoder:
        """It has no weights, and only what is trained requires gradients."""
        model = model_folder.on_meta(self.spec)
        if self.adapter_config:
            self.adapter_config.apply(model.requires_grad_(False), self.spec.family, seed=0)
        return model

    def with_fitted_base(
        self, settings: Training, machine: Machine, saved: Path | None, rows: Iterable[np.ndarray] | None
    ) -> "Blueprint":
        """An int4 base is fitted to `rows`, unless a `saved` adapter, or the one to start from, says how."""
        start, storage = self.start, setup.storage_for(settings, machine)
        if not start or storage.base_precision != "int4":
            return self

        def statistics() -> calibration.StoredStatistics | None:
            if (found := calibration.read(saved or start.folder)) is not None or saved:
                return found  # None is plain rounding
            console.say("Fitting the int4 base to a few rows")
            return calibration.measure(start, machine.device, storage, rows or calibration.built_in_rows(start))

        return dataclasses.replace(self, input_squares=machine.processes.on_main(statistics))

    def _model(self, storage: Storage, device: torch.device, seed: int, deferred: Collection[str] = ()) -> Decoder:
        """`deferred` names parameters of the starting model that are not read, and stay on the meta device."""
        assert self.start
        if self.input_squares is not None:
            storage = calibration.applied(storage, self.start, self.input_squares)
        model, config = self.start.load(device, storage, deferred), self.adapter_config
        if config and self.start.adapter:
            lora.train_rows(model, config.rows(model, self.spec.family))
            lora.set_dropout(model, config.json["lora_dropout"])
        elif config:
            config.apply(model, self.spec.family, seed)
        return model

    def _deferred(self, start: Pretrained) -> list[str]:
        """The base model's matrices, except those that the adapter reads or replaces as it is put on."""
        base, family, config = model_folder.on_meta(start.base_spec), start.spec.family, self.adapter_config
        needed = {module.ours for module in stored_modules(base, family) if config and config.saves(module.name)}
        if start.adapter or (config and config.listed_rows(family)):
            needed |= {"embedding", "head"}
        matrices = [name for name, parameter in base.named_parameters() if parameter.dim() == 2]
        return [name for name in matrices if name.removesuffix(".weight") not in needed]

    def build(self, settings: Training, machine: Machine) -> Decoder:
        """Under --shard, its large parameters stay on the meta device until it is sharded and `fill` is called."""
        storage, seed = setup.storage_for(settings, machine), settings.seed
        if self.start and machine.shards:
            return self._model(storage, torch.device("cpu"), seed, self._deferred(self.start))
        if self.start:
            return self._model(storage, machine.device, seed)
        if machine.shards:
            return model_folder.on_meta(self.spec).to(storage.dtype)
        model = Decoder(self.spec.config)
        model.initialize(seed)
        if settings.optimizer == "muon":
            optimizer.rescale_for_muon(model)
        return model.to(machine.device, storage.dtype)

    def fill(self, trainer: Trainer, seed: int) -> None:
        """Each rank fills in its own rows of a sharded model."""
        if not trainer.machine.shards:
            return
        start, parameters = self.start, dict(trainer.model.named_parameters())
        rows = distributed.own_rows(parameters, trainer.processes)
        if start:
            rows = {name: rows[name] for name in self._deferred(start)}
            found = model_folder.read_rows(start.base_folder, start.base_spec, rows)
        else:
            found = _drawn(self.meta_model, seed, rows)
        for name, values in found:
            distributed.local(parameters[name]).copy_(values)

    def writer(self, model: Decoder, dtype: torch.dtype) -> tensor_files.FolderWriter:
        """For the model as `build` gave it, before FP8 or sharding."""
        if self.adapter_config:
            with_tables = bool(self.start and self.start.replaces_tables)
            writer = adapter.writer(model, self.spec.family, self.adapter_config, self.generation, with_tables)
        else:
            source = self.start.base_folder if self.start else None
            writer = model_folder.writer(model, self.spec, self.generation, dtype, source)
        return dataclasses.replace(writer, save_extras=self.save_extras)

    def save_result(
        self, folder: Path, writer: tensor_files.FolderWriter, model: Decoder, weights: Mapping[str, RowSource]
    ) -> None:
        """A classifier is saved whole, since its base is nowhere else. That merges `model`."""
        if isinstance(self.start, Classifier):
            lora.merge(model, torch.float32)
            writer = model_folder.writer(model, self.spec, self.generation)
            writer, weights = dataclasses.replace(writer, save_extras=self.save_extras), dict(model.named_parameters())
        writer.save(folder, weights)

    def save_extras(self, folder: Path) -> None:
        start = self.start
        self.tokenizer.save(folder, self.spec.max_length, *self.templates, self.info.system)
        if self.input_squares:
            calibration.write(folder, self.input_squares)
        base = start.base_weights if start and self.adapter_config else None
        local_base = start.base_in_full if start and base and not start.base_commit else None
        dataclasses.replace(self.info, base=base, local_base=local_base).save(folder)


def _drawn(model: Decoder, seed: int, rows: Mapping[str, range]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor is drawn whole, so that the weights do not depend on the number of ranks."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        whole = torch.empty(parameter.shape)
        model.initialize_tensor(name, whole, generator)
        yield name, whole[rows[name].start : rows[name].stop]
