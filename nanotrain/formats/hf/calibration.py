"""What int4 is fitted to: the mean square of each input of each matrix, on a few rows.

An adapter keeps them, so that wherever it is put on an int4 base, that is the one that it was trained on.
"""

import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nanotrain.common import UserError, files, validation
from nanotrain.config import recipes
from nanotrain.formats.hf import model_folder
from nanotrain.formats.hf.hub import CALIBRATION_FILE
from nanotrain.formats.hf.layout import stored_modules
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.ops import Batch

VERSION = 1
_TOKENS, _TOKENS_OF_A_ROW = 2048, 256

Row = Sequence[int] | np.ndarray
Squares = dict[str, list[float]]  # by the name of a matrix in transformers; of those that we fuse, the first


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


@torch.no_grad()
def measure(start: Pretrained, device: torch.device, storage: Storage, rows: Iterable[Row]) -> Squares:
    """On the model as plain rounding leaves it, which needs no more memory than the result."""
    model, sums, tokens = start.load(device, storage), dict[str, Tensor](), 0
    model.skips_unscored = False

    def add(name: str, module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        sums[name] = inputs[0].float().square().sum(0) + sums.get(name, 0)

    for name, ours in _matrices(start).items():
        model.get_submodule(ours).register_forward_pre_hook(functools.partial(add, name))
    for ids in sample(rows, start.spec.max_length):
        model(Batch.unscored(ids).to(device))
        tokens += len(ids)
    check_finite(sums.values(), start.name)
    return {name: [float(f"{x:.3g}") for x in (total / tokens).tolist()] for name, total in sums.items()}


def read(folder: Path) -> Squares | None:
    if not (path := folder / CALIBRATION_FILE).is_file():
        return None
    record = files.read_json(path)
    files.check_version(path, record.get("version"), VERSION)
    return validation.parsed(record, _File, path, "Copy it again.").input_squares


def write(folder: Path, squares: Squares) -> None:
    text = json.dumps({"version": VERSION, "input_squares": squares}, separators=(",", ":"))
    with files.atomic(folder / CALIBRATION_FILE) as partial:
        partial.write_text(text, encoding="utf-8")


def applied(storage: Storage, start: Pretrained, squares: Squares) -> Storage:
    base, found = model_folder.on_meta(start.base_spec), {}
    for name, ours in _matrices(start).items():
        found[f"{ours}.weight"] = torch.tensor(squares.get(name, ()))
        if found[f"{ours}.weight"].shape != base.get_parameter(f"{ours}.weight").shape[1:]:
            raise UserError(f"the {CALIBRATION_FILE} of {start.name} does not fit its {name}. Remove that file.")
    return dataclasses.replace(storage, input_squares=found)


def _was_trained_on_int4(start: Pretrained) -> bool:
    """Only the run that an adapter lies in can say."""
    record = start.folder.parent / "run.json"
    identity = files.read_json(record).get("identity") if start.adapter and record.is_file() else None
    return isinstance(identity, dict) and identity.get("base_precision") == "int4"


def fitted(storage: Storage, start: Pretrained, device: torch.device, rows: Iterable[Row] | None) -> Storage:
    """For using a model: by its adapter's own measurements, or else by these rows."""
    if storage.base_precision != "int4":
        return storage
    if (squares := read(start.folder)) is None:
        if _was_trained_on_int4(start):  # so with plain rounding
            return storage
        squares = measure(start, device, storage, rows or built_in_rows(start))
    return applied(storage, start, squares)
