"""The commands as functions. A keyword is a flag's name, with _ for -."""

import contextlib
import dataclasses
import decimal
import importlib
import json
import numbers
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, Unpack

from nanotrain.common import Stopped, UserError, files
from nanotrain.config import values
from nanotrain.config.resolve import resolve
from nanotrain.config.settings import Evaluate, Export, Finetune, Generate, Pretrain, Settings, Training
from nanotrain.keywords import (
    EvaluateKeywords,
    ExportKeywords,
    FinetuneKeywords,
    LoadKeywords,
    Name,
    PretrainKeywords,
    SamplingKeywords,
)

if TYPE_CHECKING:
    from nanotrain.inference.generator import Generator


class Table(Protocol):
    """A DataFrame of pandas or Polars, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


Data: TypeAlias = Name | Iterable[Name] | Iterable[Mapping[str, Any]] | Table
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_INTERRUPTED = 130


@dataclass(frozen=True, kw_only=True)
class Step:
    """A line of metrics.jsonl. None stands for what was not measured, or not finite."""

    step: int
    tokens: int
    loss: float | None
    lr: float
    grad_norm: float | None
    tokens_per_s: float
    eval_loss: float | None
    eval_accuracy: float | None = None


@dataclass(frozen=True, kw_only=True)
class Run:
    """`final` and `summary` are None after a dry run, or when the run was stopped; the same call then goes on."""

    out: Path
    final: Path | None
    summary: dict[str, Any] | None

    def __fspath__(self) -> str:
        """A run serves wherever a model's path does."""
        return str(self.out)


def _flags(kind: type[Settings], given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given.keys() - kind.flags().keys():
        raise values.unknown(kind, name, spell=lambda name: f"{name}=")
    return {name: values.setting(kind, name, value, name) for name, value in given.items() if value is not None}


def _rows_of(data: Any, name: str) -> Any:
    """A table's rows. Anything else stays as it is."""
    if hasattr(data, "itertuples"):  # pandas, whose missing values are NaN, NA or NaT
        if not data.columns.is_unique:
            raise UserError(f"two columns of {name} have the same name. Rename one.")
        with_gaps = [column for column in data.select_dtypes("floating") if data[column].hasnans]
        data = data.astype(data[with_gaps].convert_dtypes().dtypes.to_dict())  # a gap made floats of whole numbers
        cells = data.astype(object).where(data.notna(), None).itertuples(index=False, name=None)
        return (dict(zip(map(str, data.columns), row, strict=True)) for row in cells)
    if hasattr(data, "iter_rows"):  # Polars
        return data.iter_rows(named=True)
    return data.to_pylist() if hasattr(data, "to_pylist") else data


def _with_choices_file(given: Mapping[str, Any], stack: contextlib.ExitStack) -> Mapping[str, Any]:
    choices = given.get("choices")
    if isinstance(choices, str | os.PathLike) or not isinstance(choices, Iterable):
        return given
    lines = list(map(str, choices))
    if any(len(line.splitlines()) != 1 for line in lines):
        raise UserError("each of the choices must be one line of text.")
    if len(set(lines)) < 2:
        raise UserError(f"choices is {lines!r:.60}. Give two or more that differ.")
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="given-in-python-")), "choices")
    path.write_text("\n".join(lines), encoding="utf-8", errors="replace")
    return {**given, "choices": path}


def _sources(data: Data | None, name: str, stack: contextlib.ExitStack) -> Name | list[Any] | None:
    """Rows pass through a file, so that they are read, checked and recognised on resume as any others are."""
    if data is None or isinstance(data, str | os.PathLike):
        return data
    data = _rows_of(data, name)
    if not isinstance(data, Iterable):
        raise UserError(f"{name} is {data!r:.60}. Give a path, a list of paths, or rows as dicts.")
    if isinstance(data, Mapping):
        raise UserError(f"{name} is a mapping with the keys {list(data)!r:.80}. Give rows, such as one split's.")
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rows-given-in-python-")), "rows.jsonl")
    names, count = [], 0
    with path.open("w", encoding="ascii") as file:
        for count, item in enumerate(data, 1):
            if not isinstance(item, Mapping):
                names.append(item)
                continue
            file.write(_as_json(item, f"row {count} of {name}") + "\n")
    if not count or 0 < len(names) < count:
        raise UserError(f"{name} is empty, or mixes rows with other things. Give either paths, or rows as dicts.")
    if any(isinstance(item, str) and (len(item) > 1000 or "\n" in item) for item in names):
        raise UserError(f'the strings in {name} are taken for paths. Give each text as a row: {{"text": ...}}.')
    return names or path


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # arrays and numpy's numbers
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    if type(value).__name__ == "NAType":  # pandas'
        return None
    raise TypeError(f"it holds a {type(value).__name__}")


def _as_json(row: Mapping[str, Any], where: str) -> str:
    try:
        return json.dumps(dict(row), default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{where} cannot be written as JSON ({error}).") from None


def _train(
    kind: type[Training], data: Data | None, held_out: Data | None, on_step: Any, given: Mapping[str, Any]
) -> Run:
    if on_step is not None and not callable(on_step):
        raise UserError(f"on_step is {on_step!r:.60}, and must be a function that takes a Step.")

    def listener(line: dict[str, Any]) -> None:
        on_step(Step(**{field.name: line[field.name] for field in dataclasses.fields(Step) if field.name in line}))

    with contextlib.ExitStack() as stack:
        sources = {"data": _sources(data, "data", stack), "eval_data": _sources(held_out, "eval_data", stack)}
        settings = resolve(kind, _flags(kind, {**given, **sources}))
        job = importlib.import_module(f"nanotrain.jobs.{kind.command()}")
        try:
            job.run(settings, [listener] if on_step else [])
            has_finished = not settings.dry_run
        except Stopped as stop:
            if stop.status == _INTERRUPTED:
                raise KeyboardInterrupt from None
            if stop.status:
                raise SystemExit(stop.status) from None
            has_finished = False
    out = Path(settings.out or "")
    if not has_finished:
        return Run(out=out, final=None, summary=None)
    return Run(out=out, final=out / "final", summary=files.read_json(out / "summary.json"))


def pretrain(
    data: Data | None = None,
    *,
    eval_data: Data | None = None,
    on_step: Callable[[Step], object] | None = None,
    **settings: Unpack[PretrainKeywords],
) -> Run:
    """`nanotrain pretrain`. `data` is one source or several, or rows with a `text`, such as a datasets.Dataset."""
    return _train(Pretrain, data, eval_data, on_step, settings)


def finetune(
    data: Data | None = None,
    *,
    eval_data: Data | None = None,
    on_step: Callable[[Step], object] | None = None,
    **settings: Unpack[FinetuneKeywords],
) -> Run:
    """`nanotrain finetune`. `data` is one source or several, or rows, such as a DataFrame or a datasets.Dataset."""
    return _train(Finetune, data, eval_data, on_step, settings)


def evaluate(model: Name, data: Data, **settings: Unpack[EvaluateKeywords]) -> dict[str, Any]:
    """`nanotrain evaluate`. Returns what its --json prints."""
    from nanotrain.jobs.evaluate import measure

    with contextlib.ExitStack() as stack:
        given = {**_with_choices_file(settings, stack), "data": _sources(data, "data", stack)}
        return measure(resolve(Evaluate, _flags_for_model(Evaluate, model, given)))


def export(model: Name, **settings: Unpack[ExportKeywords]) -> Path:
    """`nanotrain export`. Returns the folder or file that it wrote, or uploaded."""
    from nanotrain.jobs.export import run

    return run(resolve(Export, _flags_for_model(Export, model, settings)))


def _flags_for_model(kind: type[Settings], model: Name, given: Mapping[str, Any]) -> dict[str, Any]:
    return _flags(kind, given) | {"model": values.setting(kind, "model", model, "model")}


class Model:
    """What `load` returns."""

    def __init__(self, generator: "Generator", settings: Generate, choices: Any = None) -> None:
        self._generator, self._settings, self._choices = generator, settings, choices

    @contextlib.contextmanager
    def _settings_with(self, sampling: Mapping[str, Any]) -> Iterator[Generate]:
        with contextlib.ExitStack() as stack:
            flags = _flags(Generate, _with_choices_file({"choices": self._choices, **sampling}, stack))
            for name in flags.keys() - SamplingKeywords.__optional_keys__:
                raise UserError(f"{name} cannot change once a model is loaded. Give it to load().")
            greedy: dict[str, Any] = {"top_k": 0, "top_p": 1.0} if sampling.get("temperature") == 0 else {}
            settings = dataclasses.replace(self._settings, **greedy | flags)
            dataclasses.replace(settings, prompt_column=None).check()  # here, rows need no --data
            yield settings

    def _messages(self, prompt: Prompt) -> list[dict[str, Any]]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        is_list = isinstance(messages, Sequence) and len(messages) > 0
        if not is_list or not all(isinstance(m, Mapping) and m.keys() >= {"role", "content"} for m in messages):
            raise UserError("a prompt is text, or a list of messages that each have a role and a content.")
        if not isinstance(prompt, str) and not self._generator.template:
            raise UserError(f"{self._settings.model} just continues text. Give it text, or load it with a template.")
        return list(map(dict, messages))

    def stream(self, prompt: Prompt, **sampling: Unpack[SamplingKeywords]) -> Iterator[str]:
        """The text as it comes."""
        from nanotrain.jobs.generate import answer

        with self._settings_with(sampling) as settings:
            return answer(self._generator, self._messages(prompt), settings)

    def generate(self, prompt: Prompt, **sampling: Unpack[SamplingKeywords]) -> str:
        """The continuation of a text, or the answer to it or to a list of messages."""
        return "".join(self.stream(prompt, **sampling))

    def generate_all(
        self, prompts: Iterable[Prompt | Mapping[str, Any]] | Table, **sampling: Unpack[SamplingKeywords]
    ) -> list[str | None]:
        """An answer for each prompt or row, many at a time. One that is empty or too long gets None, and a warning."""
        from nanotrain.jobs.generate import answer_all

        items = _rows_of(prompts, "prompts")
        if isinstance(items, str | Mapping | os.PathLike) or not isinstance(items, Iterable):
            raise UserError(f"prompts is {prompts!r:.60}. Give a list of prompts or rows; for one, call generate().")

        def plain(index: int, item: Any) -> Any:
            if isinstance(item, Mapping):
                return json.loads(_as_json(item, f"prompts[{index}]"))
            if not isinstance(item, str) and (item is None or str(item) in ("nan", "<NA>")):
                item = ""
            return self._messages(str(item) if isinstance(item, numbers.Real) else item)

        with self._settings_with(sampling) as settings:
            return answer_all(self._generator, [plain(*pair) for pair in enumerate(items)], settings)


def load(model: Name, **settings: Unpack[LoadKeywords]) -> Model:
    """A Hub id, a model or adapter folder, or a run. `settings` are those of `nanotrain generate`."""
    from nanotrain.jobs.generate import generator_for

    flags = _flags_for_model(Generate, model, {**settings, "choices": None})
    for name in flags.keys() & {"data", "out", "overwrite", "encoding"}:
        raise UserError(f"{name} is for the command. In Python, give the rows to Model.generate_all().")
    column = flags.pop("prompt_column", None)
    resolved = dataclasses.replace(resolve(Generate, flags), prompt_column=column)
    generator = generator_for(resolved)
    generator.load()
    choices = settings.get("choices")
    return Model(generator, resolved, list(choices) if isinstance(choices, Iterator) else choices)


def generate(model: Name, prompt: Prompt, **settings: Unpack[LoadKeywords]) -> str:
    """`nanotrain generate`, for one prompt. For several, `load` the model once."""
    return load(model, **settings).generate(prompt)
