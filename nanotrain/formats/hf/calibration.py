"""The activation statistics that int4 is fitted to, measured on a few rows.

An adapter keeps them, so that wherever it is put on an int4 base, that is the one that it was trained on.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nanotrain.common import UserError, files, validation
from nanotrain.config import recipes, run_record
from nanotrain.data import Example, Group, packing
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.hub import CALIBRATION_FILE
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.formats.hf.tensor_files import stored_modules
from nanotrain.model import Decoder
from nanotrain.model.layers import linears_in
from nanotrain.ops import Batch

VERSION = 1
_TOKENS, _TOKENS_OF_A_ROW = 2048, 256

Row = Sequence[int] | np.ndarray
# The mean square of each input, by the name of a matrix in transformers; of those that we fuse, the first.
StoredStatistics = dict[str, list[float]]


class ActivationStatistics(NamedTuple):
    """Sums of squares for each linear layer, by its weight. The product of two says what an error in a weight costs."""

    inputs: dict[Any, Tensor]  # for each column
    gradients: dict[Any, Tensor]  # of the loss, for each row
    tokens: int  # in the rows that were measured


@dataclasses.dataclass(frozen=True)
class _File:
    input_squares: dict[str, list[validation.NonNegativeFloat]]


def _matrices(start: Pretrained) -> dict[str, str]:
    """Our modules, by those names."""
    modules = list(stored_modules(model_folder.on_meta(start.base_spec), start.spec.family))
    return {m.name: m.ours for m in modules if m.rows and not m.rows.start and m.ours.startswith("blocks.")}


def built_in_rows(start: Pretrained) -> Iterator[list[int]]:
    """For where there is no data."""
    lines = Path(recipes.__file__).with_name("examples.jsonl").read_text(encoding="utf-8").splitlines()
    texts = ["\n".join(json.loads(line).values()) for line in lines]
    return (start.tokenizer.begin + ids for ids in start.tokenizer.encode(texts, [True] * len(texts)))


def sample(rows: Iterable[Row], max_length: int) -> Iterator[list[int]]:
    """A long row gives its start and its end, which is what is trained on."""
    tokens, half = 0, _TOKENS_OF_A_ROW // 2
    for row in rows:
        ids = [int(id_) for id_ in (row if len(row) <= 2 * half else [*row[:half], *row[-half:]])]
        yield ids[:max_length]
        if (tokens := tokens + len(ids)) >= _TOKENS:
            return


def check_finite(sums: Iterable[Tensor], origin: str) -> None:
    if not all(total.isfinite().all() for total in sums):
        raise UserError(f"the output of {origin} is not finite. Check its weights, or try --precision fp32.")


def collect(model: Decoder, rows: Iterable[Row], origin: str, with_gradients: bool) -> ActivationStatistics:
    """Gradients score every token: a fine-tune knows its own responses so well that they have hardly any."""
    inputs, gradients, tokens = dict[Any, Tensor](), dict[Any, Tensor](), 0
    zero = torch.zeros((), requires_grad=True)

    def add(sums: dict[Any, Tensor], linear: nn.Module, values: Tensor) -> None:
        sums[linear.weight] = values.detach().float().square().sum(0) + sums.get(linear.weight, 0)

    def watch(linear: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        add(inputs, linear, arguments[0])
        if with_gradients:
            output = output + zero  # a frozen model has no gradients otherwise
            output.register_hook(functools.partial(add, gradients, linear))
        return output

    hooks = [linear.register_forward_hook(watch) for linear in linears_in(model).values()]
    with torch.set_grad_enabled(with_gradients):
        for ids in sample(rows, model.config.max_positions):
            tokens += len(ids)
            if not with_gradients:
                model(Batch.unscored(ids).to(model.device))
            elif len(ids) > 1:
                batch = packing.collate([Group([Example(np.array(ids, np.uint32), np.ones(len(ids), bool))], 1)], False)
                model.lm_head.loss(model(batch), batch.targets.tokens, batch.targets.counts)[0].backward()
    for hook in hooks:
        hook.remove()
    check_finite([*inputs.values(), *gradients.values()], origin)
    return ActivationStatistics(inputs, gradients, tokens)


def measure(start: Pretrained, device: torch.device, storage: Storage, rows: Iterable[Row]) -> StoredStatistics:
    """On the model as plain rounding leaves it, which needs no more memory than the result."""
    model = start.load(device, storage)
    model.skips_unscored = False
    sums, _, tokens = collect(model, rows, start.name, with_gradients=False)
    names = {model.get_submodule(ours).weight: name for name, ours in _matrices(start).items()}
    means = {names[weight]: total / tokens for weight, total in sums.items() if weight in names}
    return {name: [float(f"{x:.3g}") for x in mean.tolist()] for name, mean in means.items()}


def read(folder: Path) -> StoredStatistics | None:
    if not (path := folder / CALIBRATION_FILE).is_file():
        return None
    record = files.read_json(path)
    files.check_version(path, record.get("version"), VERSION)
    return validation.parsed(record, _File, path, "Copy it again.").input_squares


def write(folder: Path, statistics: StoredStatistics) -> None:
    text = json.dumps({"version": VERSION, "input_squares": statistics}, separators=(",", ":"))
    with files.atomic(folder / CALIBRATION_FILE) as partial:
        partial.write_text(text, encoding="utf-8")


def applied(storage: Storage, start: Pretrained, statistics: StoredStatistics) -> Storage:
    base, found = model_folder.on_meta(start.base_spec), {}
    for name, ours in _matrices(start).items():
        found[f"{ours}.weight"] = torch.tensor(statistics.get(name, ()))
        if found[f"{ours}.weight"].shape != base.get_parameter(f"{ours}.weight").shape[1:]:
            raise UserError(f"the {CALIBRATION_FILE} of {start.name} does not fit its {name}. Remove that file.")
    return dataclasses.replace(storage, input_squares=found)


def _was_trained_on_int4(start: Pretrained) -> bool:
    """Only the run that an adapter lies in can say."""
    if start.adapter and (run := run_record.holding(start.folder)):
        with contextlib.suppress(UserError):  # a damaged run.json, or another program's
            record = run_record.read(run)
            return record is not None and record.identity.get("base_precision") == "int4"
    return False


def fitted(storage: Storage, start: Pretrained, device: torch.device, rows: Iterable[Row] | None) -> Storage:
    """For using a model: by its adapter's own measurements, or else by these rows."""
    if storage.base_precision != "int4":
        return storage
    if (statistics := read(start.folder)) is None:
        if _was_trained_on_int4(start):  # so with plain rounding
            return storage
        statistics = measure(start, device, storage, rows or built_in_rows(start))
    return applied(storage, start, statistics)
