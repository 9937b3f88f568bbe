"""The first weights of a run under --shard. The model is sharded while empty, and each rank then fills in its rows."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.formats.hf.tensor_files import stored_modules
from nanotrain.model import Decoder
from nanotrain.run.task import Task
from nanotrain.train import distributed


def _deferred(task: Task, start: Pretrained) -> list[str]:
    """The base model's matrices, except those that the adapter reads or replaces as it is put on."""
    base, family, config = model_folder.on_meta(start.base_spec), start.spec.family, task.adapter_config
    needed = {module.ours for module in stored_modules(base, family) if config and config.saves(module.name)}
    if start.adapter or (config and config.listed_rows(family)):
        needed |= {"embedding", "head"}
    matrices = [name for name, parameter in base.named_parameters() if parameter.dim() == 2]
    return [name for name in matrices if name.removesuffix(".weight") not in needed]


def build(task: Task, storage: model_folder.Storage, seed: int) -> Decoder:
    """On the CPU, but with its large parameters on the meta device. Shard it, then call `fill`."""
    if not task.start:
        return model_folder.on_meta(task.spec).to(storage.dtype)
    return task.build(storage, torch.device("cpu"), seed, for_muon=False, deferred=_deferred(task, task.start))


def _drawn(model: Decoder, seed: int, rows: Mapping[str, range]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor is drawn whole, so that the weights do not depend on the number of ranks."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        whole = torch.empty(parameter.shape)
        model.initialize_tensor(name, whole, generator)
        yield name, whole[rows[name].start : rows[name].stop]


def fill(task: Task, model: Decoder, seed: int, processes: distributed.ProcessGroup) -> None:
    start, parameters = task.start, dict(model.named_parameters())
    rows = distributed.own_rows(parameters, processes)
    if start:
        rows = {name: rows[name] for name in _deferred(task, start)}
        found = model_folder.read_rows(start.base_folder, start.base_spec, rows)
    else:
        found = _drawn(task.meta_model, seed, rows)
    for name, values in found:
        distributed.local(parameters[name]).copy_(values)
