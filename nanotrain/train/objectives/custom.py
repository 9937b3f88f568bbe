"""The user's own code: how a function is found, and a loss that is one."""

import contextlib
import copy
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from nanotrain.common import UserError, did_you_mean, files
from nanotrain.config.settings import Finetune
from nanotrain.data import Group, Source, Tally
from nanotrain.data.chat.fields import Columns
from nanotrain.data.datasets.dataset import Dataset
from nanotrain.data.datasets.encoder import RowEncoder
from nanotrain.train.objectives.objective import Functions
from nanotrain.train.objectives.sft import SFT
from nanotrain.train.trainer import RowLoss, Trainer


class UserCodeError(UserError):
    """A reward or a loss failed. The weights are as they were before the step."""


class UserFunction(NamedTuple):
    name: str
    function: Callable[..., Any]
    code: str = ""  # a fingerprint of its source, where that is known


def described(error: BaseException, file: str | None) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error!s:.300}" + (f" ({file}, line {lines[-1]})" if lines else "")


def file_of(function: Callable[..., Any]) -> str | None:
    return getattr(getattr(function, "__code__", None), "co_filename", None)


def _run_file(path: Path) -> types.ModuleType:
    """As Python runs a script, but not as __main__."""
    module = types.ModuleType(f"nanotrain_user_{files.fingerprint(str(path.resolve()))[:8]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise UserError(f"{path} failed as it was loaded, with {described(error, str(path))}. Repair it.") from error
    return module


def find_function(spec: str, given: Functions, modules: dict[Path, types.ModuleType]) -> UserFunction:
    """`spec` is FILE.py:FUNCTION, or the name of one that is `given`. `modules` are the files that have been run."""
    file, _, name = spec.rpartition(":")
    if spec in given:
        with contextlib.suppress(OSError, TypeError):
            source = inspect.getsource(getattr(given[spec], "func", given[spec]))
            return UserFunction(name, given[spec], files.fingerprint(source))
        return UserFunction(name, given[spec])
    if not name.isidentifier() or not (path := Path(file).expanduser()).is_file():
        problem = f"there is no file {file}" if file and name.isidentifier() else f"{spec:.200} names no function"
        raise UserError(f"{problem}. Give a function as FILE.py:FUNCTION.")
    if path not in modules:
        modules[path] = _run_file(path)
    if not callable(function := getattr(modules[path], name, None)):
        known = [key for key, value in vars(modules[path]).items() if inspect.isfunction(value)]
        cure = did_you_mean(name, known) or f"It has: {', '.join(known) or 'none':.200}."
        raise UserError(f"{path} has no function {name:.60}. {cure}")
    return UserFunction(name, function, files.sha256(path))


def checked_loss(value: Any, name: str) -> dict[str, Tensor]:
    """What a RowLoss returns, from what the user's function did."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        what = f"a tensor of the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.60}"
        raise UserCodeError(f"the loss {name} returned {what}, and must return one number as a tensor.")
    if torch.is_grad_enabled() and not value.requires_grad:
        raise UserCodeError(f"the loss {name} has no gradient. Compute it from logprobs, without item() or detach().")
    return {"loss": value.reshape(())}


class CustomLoss(SFT):
    """--loss: a function of each row's log-probabilities, and of the rows with all their columns."""

    name = "custom"
    flags: ClassVar = {"loss": None}
    meaning = "Losses are those of the run's own function."
    reads_other_columns = True

    def __init__(self, settings: Finetune, functions: Functions) -> None:
        super().__init__(settings)
        self.loss = find_function(settings.loss or "", functions, {})
        self.identity, self.codes = {"loss_name": self.loss.name}, [self.loss.code]

    @classmethod
    def is_asked_for(cls, settings: Finetune, sources: Sequence[Source], columns: Columns) -> bool:
        return bool(settings.loss)

    @classmethod
    def check(cls, settings: Finetune) -> None:
        if not settings.loss:
            raise UserError("--objective custom needs a --loss: FILE.py:FUNCTION.")

    def read(self, encoder: RowEncoder, source: Source, tally: Tally) -> Dataset:
        dataset = encoder.encode(source, tally, lambda row: {} if row.is_plain else row.as_given())
        dataset.unused.clear()  # the loss may read any column
        return dataset

    def describe(self) -> dict[str, str]:
        return {"Objective": f"the loss {self.loss.name}"}

    def row_loss(self, trainer: Trainer, examples: Sequence[Group]) -> RowLoss:
        name, function, _ = self.loss

        def loss(log_probs: list[Tensor]) -> dict[str, Tensor]:
            rows = copy.deepcopy([example.details for example in examples])  # a change would reach later steps
            try:
                value = function(log_probs, rows)
            except (Exception, SystemExit) as error:
                raise UserCodeError(f"the loss {name} failed, with {described(error, file_of(function))}.") from error
            return checked_loss(value, name)

        return loss
