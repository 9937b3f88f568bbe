"""From flags to settings, once. Each of these overrides those before it:

the defaults, a built-in recipe and --size, the run that is in --out, the user's own recipe, the flags.
"""

import contextlib
import json
import re
from pathlib import Path
from typing import Any, TypeVar

from nanotrain.common import UserError, console, files
from nanotrain.config import defaults, recipes, run_record
from nanotrain.config.settings import CONFLICTS, LENGTHS, Pretrain, Settings, Tokenizing, Training, flag, is_on, name_of
from nanotrain.config.values import split_source

S = TypeVar("S", bound=Settings)
Values = dict[str, Any]

_GIVES_WAY = {"optimizer": "adamw", "state_precision": "fp32"}  # in a built-in recipe, to a flag that rules it out
_SETTLED = ("precision", "objective")  # a run stores what auto meant


def _overridden(values: Values, by: Values) -> Values:
    if by.keys() & LENGTHS:
        values = {name: value for name, value in values.items() if name not in LENGTHS}
    if by.get("lora") is False:
        values = {name: value for name, value in values.items() if "lora" not in name}
    if "vocab_size" in by:
        values = values | {"vocab_may_grow": False}
    return values | by


def _is_cpu(device: str) -> bool:
    import torch

    return device == "cpu" or (device == "auto" and not torch.cuda.is_available())


def _fitted(preset: Values, own_file: Values, flags: Values) -> Values:
    """What must change in a recipe's values, so that they go with these flags on this machine."""
    changes: Values = {"vocab_may_grow": True} if preset.get("vocab_size") else {}
    for first, second, reason in CONFLICTS:
        for own, other in ((first, second), (second, first)):
            name = name_of(own)
            is_ruled_out = name not in flags | own_file and is_on(own, preset | changes) and is_on(other, flags)
            if is_ruled_out and name in _GIVES_WAY:
                changes[name] = _GIVES_WAY[name]
                console.note(f"{reason}, so with {other} this run takes {flag(name)} {changes[name]}")
    device = (preset | flags).get("device", "auto")
    if preset.get("precision") == "fp16" and "precision" not in flags and _is_cpu(device):
        console.note("the recipe's fp16 is for GPUs; on this CPU it becomes --precision auto")
        changes["precision"] = "auto"
    return changes


def _preset(kind: type[Settings], recipe: str | None, flags: Values) -> tuple[Values, Values]:
    """What the recipe and --size say, and the part of that which stands in the user's own file."""
    written = recipes.values_for(recipe, kind) if recipe else {}
    size = flags.get("size", written.get("size"))
    if size and "size" in flags and "model" in flags:
        raise UserError("--size and --model each choose the model. Give one.")
    sized = recipes.values_for(recipes.of_size(size), kind) if size else {}
    sized |= defaults.LEFT_TO_AUTO_SIZE if size == "auto" and kind is Pretrain else {}
    if "size" in flags:
        written = {name: value for name, value in written.items() if name not in sized}
    if flags.get("lora"):
        written |= defaults.WITH_LORA.get(recipe, {})
    own_file = written if recipe and not recipes.built_in_path(recipe) else {}
    preset = sized | written | _fitted(sized | written, own_file, flags)
    return preset, {name: preset[name] for name in preset if name in own_file or name == "vocab_may_grow"}


def _default_out(command: str, recipe: str | None, data: tuple[str, ...]) -> str:
    name = recipe or split_source(data[0] if data else "")[0]
    with contextlib.suppress(UserError, LookupError, TypeError):  # a prepared folder goes by what it was made from
        name = str(files.read_json(Path(name, "prepared.json"))["sources"][0]["name"])
    name = Path(name).stem
    if command == "prepare" or not recipe:
        name = f"{command}-{name}"
    return str(Path("runs", re.sub(r"[^\w.-]+", "-", name).strip("-")))


def _resumed(kind: type[Settings], record: run_record.RunRecord, new: Values, given: Values) -> Values:
    """`new` is what a new run would take, and `given` the part of it that the user asks for."""
    given = {name: value for name, value in given.items() if name not in _SETTLED or value != "auto"}
    # Targets have several spellings, so they are compared once the model is known.
    asked = {name: value for name, value in given.items() if value is not None and name != "lora_targets"}
    record.check_matches(run_record.identity_in(asked), Path(new["out"]), new.get("extend", False))
    values = _overridden(_overridden(new, record.values_for(kind)), given)
    values["names_data"] = bool(given.keys() & {"data", "eval_data"})
    per_process = record.identity["step_size"] // record.chosen.get("processes", 1)
    usual_accum = new.get("grad_accum", 1)
    if "batch_size" not in record.settings | given:  # run.json of version 1 has only the product
        values["batch_size"] = max(1, per_process // usual_accum)
    elif values["batch_size"] * usual_accum == per_process:  # the same step, divided in another way
        values["grad_accum"] = usual_accum
    if values["precision"] == "fp16" and _is_cpu(values.get("device", "auto")):
        raise UserError(f"the run in {new['out']} is in fp16, which needs a GPU. Resume it on one.")
    return values


def _with_stored_run(kind: type[Settings], new: Values, flags: Values, preset: Values, own_file: Values) -> Values:
    out = Path(new["out"])
    record = run_record.read(out)
    if not record or record.command != kind.command():
        return new
    names_no_data = not flags.get("data") and not flags.get("recipe")
    means_own_run = names_no_data and record.settings.get("recipe", new["recipe"]) != new["recipe"]
    if means_own_run:  # and not the built-in one that a command without data starts
        new, preset = flags, {}
    # Another recipe or size than the run's own is no default, but something that the user asks for.
    named = {name: new[name] for name in ("recipe", "size") if (own_file | flags).get(name)}
    is_other = any(record.settings.get(name, value) != value for name, value in named.items())
    given = _overridden(preset if is_other else own_file, flags)
    if record.steps and run_record.has_saved(out):
        values = _resumed(kind, record, new, given)
    else:  # it starts again, and any whole command may replace it
        values = _overridden(record.values_for(kind), flags) if means_own_run else new
    usual = {name: field.default for name, field in kind.flags().items()} | new
    taken = [name for name in kind.flags() if values.get(name) not in (None, usual[name]) and name not in _SETTLED]
    if taken:
        shown = ", ".join(f"{flag(name)} {json.dumps(values[name]):.100}" for name in taken)
        console.note(f"the run keeps its own {shown}, from {out / run_record.FILE}")
    return values


def _as_tuple(value: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value or ()


def _check_runs_only_given_code(values: Values, flags: Values) -> None:
    """A recipe or a run's folder may come from someone else."""
    for name in ("reward", "loss"):
        named, given = (_as_tuple(source.get(name)) for source in (values, flags))
        if spec := next((spec for spec in named if ":" in spec and spec not in given), None):
            cure = f"pass the function as {name}=" if spec.startswith("python:") else f"give it with --{name}"
            raise UserError(
                f"the {name} {spec:.200} is code, which a recipe or a stored run may name but never start. If you "
                f"trust it, {cure}{', beside any others' * (len(named) > 1)}."
            )


def _leaves_size_open(values: Values, flags: Values) -> bool:
    """A run of a given time or number of tokens, for which no model was named, and none is stored."""
    goes_on = run_record.has_saved(out := Path(values["out"])) and not (flags.get("overwrite") or flags.get("dry_run"))
    if goes_on and (record := run_record.read(out)) and record.settings.get("size") != "auto":
        return False
    named = values if flags.get("recipe") else flags
    return bool(values.get("minutes") or values.get("tokens")) and not named.keys() & {"size", "model"}


def _run_values(kind: type[Settings], flags: Values) -> Values:
    recipe = flags.get("recipe") or (None if flags.get("data") else defaults.RECIPE_WITHOUT_DATA.get(kind))
    preset, own_file = _preset(kind, recipe, flags)
    values: Values = _overridden(preset, flags) | {"recipe": recipe}
    values["out"] = values.get("out") or _default_out(kind.command(), recipe, values.get("data", ()))
    if kind is Pretrain and _leaves_size_open(values, flags):
        return _run_values(kind, flags | {"size": "auto"})
    if values.get("eval_data") and flags.get("eval_fraction"):
        raise UserError("--eval-data and --eval-fraction each choose the held-out data. Give one.")
    if kind is Pretrain and values.get("optimizer") == "muon" and recipes.is_shape(values.get("model"), recipe):
        values = defaults.MUON_FROM_SCRATCH | values
    if values.get("overwrite") and "overwrite" not in flags:
        raise UserError(
            f"the recipe {recipe} has overwrite, which would delete a run at every start. Give it as a flag."
        )
    if values.get("dry_run") and run_record.has_saved(Path(values["out"])):
        console.note(f"{values['out']} holds a run already, and a dry run shows a new one")
    elif issubclass(kind, Training) and not (values.get("dry_run") or values.get("overwrite")):
        values = _with_stored_run(kind, values, flags | {"out": values["out"]}, preset, own_file)
    if not values.get("data"):
        raise UserError("there is no data. Name files, folders or Hub data sets with --data.")
    return values


def resolve(kind: type[S], flags: Values, is_run: bool = True) -> S:
    """`flags` holds those that were given, each as `values.setting` returns it. A user's own loop is no run."""
    if is_run and issubclass(kind, Tokenizing):
        values = _run_values(kind, flags)
    else:
        values = _overridden(_preset(kind, flags.get("recipe"), flags)[0], flags)
    if values.get("precision") == "fp8":
        values |= {name: value for name, value in defaults.FP8.items() if not values.get(name)}
    objective = values.get("objective", "auto")
    if objective == "classify" or (objective == "auto" and values.get("classify")):
        values |= defaults.CLASSIFY | {"lora_rank": values.get("lora_rank") or defaults.CLASSIFIER_RANK}
    _check_runs_only_given_code(values, flags)
    settings = kind(**values)
    settings.check()
    return settings
