"""Reward functions as TRL calls them: finds them, gives them their arguments, and checks what they return."""

import asyncio
import contextlib
import copy
import functools
import inspect
import math
import re
import threading
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nanotrain.common import UserError, did_you_mean
from nanotrain.data import Tally
from nanotrain.data.datasets.prompt_rows import Prompt
from nanotrain.data.read.row import plain_name
from nanotrain.train.objectives.built_in_rewards import BUILT_IN
from nanotrain.train.objectives.custom import UserCodeError, described, file_of, find_function

Function = Callable[..., Any]

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_LARGEST = 1e30  # its square must be finite


class Completion(NamedTuple):
    prompt: Prompt
    prompt_tokens: np.ndarray
    tokens: list[int]  # with the stop token
    text: str  # without special tokens, as TRL gives it
    is_cut: bool
    whole: str  # with them, and with the opening of a thought that the prompt began


class Reward(NamedTuple):
    name: str
    function: Function
    columns: Mapping[str, str] = {}  # by the keywords that it takes them as
    takes: Collection[str] = _ALWAYS_GIVEN
    is_built_in: bool = False
    code: str = ""  # a fingerprint of its source, where that is known


def _built_in(spec: str) -> Reward:
    if (name := spec.lower().replace("-", "_")) not in BUILT_IN:
        if name.endswith(".py"):
            cure = f"Name a function in it: {spec}:FUNCTION."
        else:
            cure = did_you_mean(name, BUILT_IN, cutoff=0.5)
            cure = cure or f"Give FILE.py:FUNCTION, or one of: {', '.join(BUILT_IN)}."
        raise UserError(f"there is no reward {spec:.200}. {cure}")
    return Reward(name, BUILT_IN[name], is_built_in=True)


def load(specs: Sequence[str], given: Mapping[str, Function]) -> list[Reward]:
    """`given` holds the functions of a Python caller, by their specs. Each reward gets a name of its own."""
    rewards: list[Reward] = []
    modules: dict[Path, types.ModuleType] = {}
    for spec in specs:
        if re.search(r":\w+\Z", spec):
            name, function, code = find_function(spec, given, modules)
            reward = Reward(name, function, code=code)
        else:
            reward = _built_in(spec)
        name, number = reward.name, 1
        while name in [other.name for other in rewards] or name.rpartition("_")[2] == "std":  # so ends each spread
            number += 1
            name = f"{reward.name}_{number}"
        rewards.append(reward._replace(name=name))
    return rewards


def columns_of(prompts: Iterable[Prompt]) -> list[str]:
    return list(dict.fromkeys(name for prompt in prompts for name in prompt.columns))


def columns_read(reward: Reward, prompts: Sequence[Prompt], source: str, tally: Tally) -> set[str]:
    """Those that it is known to read. A built-in reward refuses a source in which it could judge nothing."""
    if not reward.is_built_in:
        return set(map(plain_name, inspect.signature(reward.function).parameters))
    if reward.function("", None) is not None:  # it needs no answer
        return set()
    columns = {prompt.answer_column for prompt in prompts if prompt.reference}
    unfit = sum(reward.function("", prompt.reference) is None for prompt in prompts)
    if unfit == len(prompts):
        wanted, found = "a number in it" if columns else "one", ", ".join(columns_of(prompts)) or "prompt"
        raise UserError(
            f"the reward {reward.name} compares with a row's answer, and no row of {source} has {wanted}. Name its "
            f"column with --response-column; the columns are: {found:.400}."
        )
    tally[f"row(s) have their answer for {reward.name} from {', '.join(sorted(columns)):.200}"] += len(prompts) - unfit
    tally[f"row(s) have no answer that {reward.name} can compare with, so it does not apply to them"] += unfit
    return columns


def for_rows(reward: Reward, columns: Collection[str]) -> Reward:
    """Decides what it is called with, and refuses one that these columns cannot serve."""
    if reward.is_built_in:
        return reward
    parameters = inspect.signature(reward.function).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    found = {column: column for column in columns if takes_any or column in named}
    by_plain_name = {plain_name(column): column for column in columns}
    for name, parameter in named.items():
        if name not in found and name in by_plain_name:
            found[name] = by_plain_name[name]
        elif name not in (*found, *_ALWAYS_GIVEN) and parameter.default is parameter.empty:
            raise UserError(
                f"the reward {reward.name} takes {name}, which is no column of the data. It can take lists called: "
                f"{', '.join([*_ALWAYS_GIVEN, *columns]):.400}."
            )
    return reward._replace(columns=found, takes=[name for name in _ALWAYS_GIVEN if takes_any or name in named])


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all steps, since a client's connections and locks belong to it. A notebook's thread has its own."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with contextlib.suppress(SystemExit):  # a reward's, which its caller gets too
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


def _returned(reward: Reward, completions: Sequence[Completion]) -> Any:
    if reward.is_built_in:
        return [reward.function(completion.whole, completion.prompt.reference) for completion in completions]
    prompts = [completion.prompt for completion in completions]
    usual: dict[str, list[Any]] = {
        "prompts": [prompt.given for prompt in prompts],
        "completions": [
            c.text if isinstance(c.prompt.given, str) else [{"role": "assistant", "content": c.text}]
            for c in completions
        ],
        "completion_ids": [completion.tokens for completion in completions],
    }
    arguments = {name: [prompt.columns.get(column) for prompt in prompts] for name, column in reward.columns.items()}
    arguments |= {name: usual[name] for name in reward.takes}
    result = reward.function(**copy.deepcopy(arguments))  # one that changed a row would change later steps
    return asyncio.run_coroutine_threadsafe(result, _event_loop()).result() if inspect.iscoroutine(result) else result


def _rows_named(completions: Sequence[Completion]) -> str:
    first, *others = dict.fromkeys(completion.prompt.where for completion in completions)
    return first + (f" and {len(others):,} more row(s)" if others else "")


def _failure(reward: Reward, completions: Sequence[Completion], error: BaseException) -> UserCodeError:
    """It got a whole step's completions, so it is called again for each row, to find the one that it fails on."""
    culprits = completions
    for prompt in {id(completion.prompt): completion.prompt for completion in completions}.values():
        own = [completion for completion in completions if completion.prompt is prompt]
        try:
            _returned(reward, own)
        except (Exception, SystemExit) as own_error:
            if type(own_error) is type(error):
                culprits = own
                break
    cause = described(error, file_of(reward.function))
    return UserCodeError(f"the reward {reward.name} failed on {_rows_named(culprits)}, with {cause}.")


def _number(reward: Reward, value: Any, completion: Completion) -> float:
    if value is None:
        return math.nan
    value = value.item() if getattr(value, "shape", None) == () else value
    if not hasattr(value, "__float__") or hasattr(value, "__len__") or value != value or not abs(value) <= _LARGEST:
        raise UserCodeError(
            f"the reward {reward.name} gave {value!r:.60} for {completion.prompt.where}, where the completion was "
            f"{completion.text!r:.200}. It must give a finite number, or None where it does not apply."
        )
    return float(value)


def _values(reward: Reward, completions: Sequence[Completion]) -> list[float]:
    try:
        values = _returned(reward, completions)
        values = values.tolist() if hasattr(values, "tolist") else values
        values = list(values) if inspect.isgenerator(values) or isinstance(values, map | tuple) else values
    except (Exception, SystemExit) as error:
        raise _failure(reward, completions, error) from error
    if not isinstance(values, list) or len(values) != len(completions):
        what = f"{len(values):,} value(s)" if isinstance(values, list) else f"{values!r:.60}"
        raise UserCodeError(
            f"the reward {reward.name} returned {what} for the {len(completions):,} completions of "
            f"{_rows_named(completions)}. It must return a list with one number for each."
        )
    return [_number(reward, value, completion) for value, completion in zip(values, completions, strict=True)]


def of_completions(rewards: Sequence[Reward], completions: Sequence[Completion]) -> np.ndarray:
    """(completions, rewards), with NaN where one does not apply."""
    return np.array([_values(reward, completions) if completions else [] for reward in rewards], float).T


def totals(values: np.ndarray) -> np.ndarray:
    """The sum for each completion, or NaN where no reward applies."""
    return np.where(np.isnan(values).all(axis=1), np.nan, np.nansum(values, axis=1))
