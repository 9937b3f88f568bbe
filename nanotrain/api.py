"""The commands as functions. A keyword is a flag's name, with _ for -."""

import contextlib
import dataclasses
import importlib
import json
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

from nanotrain import python_data
from nanotrain.common import Stopped, UserError, files
from nanotrain.config import values
from nanotrain.config.resolve import resolve
from nanotrain.config.settings import (
    ONLY_FOR_COMMAND,
    SAMPLING,
    Evaluate,
    Export,
    Finetune,
    Generate,
    Pretrain,
    Settings,
    Training,
)
from nanotrain.python_data import Data, Name, Table

if TYPE_CHECKING:
    from nanotrain.inference.generator import Generator
    from nanotrain.keywords import (
        EvaluateKeywords,
        ExportKeywords,
        FinetuneKeywords,
        LoadKeywords,
        PretrainKeywords,
        SamplingKeywords,
    )


Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_INTERRUPTED = 130
_FORMS = ("choices", "schema")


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
    pair_accuracy: float | None = None  # with DPO
    eval_pair_accuracy: float | None = None
    reward: float | None = None  # with GRPO
    eval_reward: float | None = None


@dataclass(frozen=True, kw_only=True)
class Run:
    """`final` and `summary` are None after a dry run, or when the run was stopped; the same call then goes on."""

    out: Path
    final: Path | None
    summary: dict[str, Any] | None

    def __fspath__(self) -> str:
        """A run serves wherever a model's path does."""
        return str(self.out)


@dataclass(frozen=True, kw_only=True)
class Answer:
    """Both are None for a prompt that is empty or too long."""

    text: str | None
    confidence: float | None


def flags_of(kind: type[Settings], given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given.keys() - kind.flags().keys():
        raise values.unknown(kind, name, spell=lambda name: f"{name}=")
    return {name: values.setting(kind, name, value, name) for name, value in given.items() if value is not None}


def _train(
    kind: type[Training], data: Data | None, held_out: Data | None, on_step: Any, given: Mapping[str, Any]
) -> Run:
    if on_step is not None and not callable(on_step):
        raise UserError(f"on_step is {on_step!r:.60}, and must be a function that takes a Step.")

    def listener(line: dict[str, Any]) -> None:
        on_step(Step(**{field.name: line[field.name] for field in dataclasses.fields(Step) if field.name in line}))

    given, functions = python_data.with_named_functions(given)
    with contextlib.ExitStack() as stack:
        sources = {
            "data": python_data.as_sources(data, "data", stack),
            "eval_data": python_data.as_sources(held_out, "eval_data", stack),
        }
        settings = resolve(kind, flags_of(kind, {**given, **sources}))
        job = importlib.import_module(f"nanotrain.jobs.{kind.command()}")
        try:
            job.run(settings, [listener] if on_step else [], **{"functions": functions} if functions else {})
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
    **settings: "Unpack[PretrainKeywords]",
) -> Run:
    """`nanotrain pretrain`. `data` is one source or several, or rows with a `text`, such as a datasets.Dataset."""
    return _train(Pretrain, data, eval_data, on_step, settings)


def finetune(
    data: Data | None = None,
    *,
    eval_data: Data | None = None,
    on_step: Callable[[Step], object] | None = None,
    **settings: "Unpack[FinetuneKeywords]",
) -> Run:
    """`nanotrain finetune`. `data` is one source or several, or rows, such as a DataFrame or a datasets.Dataset."""
    return _train(Finetune, data, eval_data, on_step, settings)


def evaluate(model: Name, data: Data, **settings: "Unpack[EvaluateKeywords]") -> dict[str, Any]:
    """`nanotrain evaluate`. Returns what its --json prints."""
    from nanotrain.jobs.evaluate import measure

    with contextlib.ExitStack() as stack:
        given = {**python_data.with_files(settings, stack), "data": python_data.as_sources(data, "data", stack)}
        return measure(resolve(Evaluate, _flags_for_model(Evaluate, model, given))).result


def export(model: Name, *, data: Data | None = None, **settings: "Unpack[ExportKeywords]") -> Path:
    """`nanotrain export`. Returns the folder or file that it wrote, or uploaded."""
    from nanotrain.jobs.export import run

    with contextlib.ExitStack() as stack:
        given = {**settings, "data": None if data is None else python_data.as_sources(data, "data", stack)}
        return run(resolve(Export, _flags_for_model(Export, model, given)))


def _flags_for_model(kind: type[Settings], model: Name, given: Mapping[str, Any]) -> dict[str, Any]:
    return flags_of(kind, given) | {"model": values.setting(kind, "model", model, "model")}


class Model:
    """What `load` returns."""

    def __init__(self, generator: "Generator", settings: Generate, form: Mapping[str, Any] = {}) -> None:
        """`form` has the choices or the schema, as they were given."""
        self._generator, self._settings, self._form = generator, settings, form

    @contextlib.contextmanager
    def _settings_with(self, sampling: Mapping[str, Any]) -> Iterator[Generate]:
        with contextlib.ExitStack() as stack:
            form = {} if sampling.keys() & _FORMS else self._form
            flags = flags_of(Generate, python_data.with_files({**form, **sampling}, stack))
            for name in flags.keys() - set(SAMPLING):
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

    def stream(self, prompt: Prompt, **sampling: "Unpack[SamplingKeywords]") -> Iterator[str]:
        """The text as it comes."""
        from nanotrain.jobs.generate import answer

        with self._settings_with(sampling) as settings:
            return answer(self._generator, self._messages(prompt), settings)

    def generate(self, prompt: Prompt, **sampling: "Unpack[SamplingKeywords]") -> str:
        """The continuation of a text, or the answer to it or to a list of messages."""
        return "".join(self.stream(prompt, **sampling))

    def generate_all(
        self, prompts: Iterable[Prompt | Mapping[str, Any]] | Table, **sampling: "Unpack[SamplingKeywords]"
    ) -> list[str | None]:
        """An answer for each prompt or row, many at a time. One that is empty or too long gets None, and a warning."""
        return [answer.text for answer in self.answer_all(prompts, **sampling)]

    def answer_all(
        self, prompts: Iterable[Prompt | Mapping[str, Any]] | Table, **sampling: "Unpack[SamplingKeywords]"
    ) -> list[Answer]:
        """The same, each with its confidence."""
        from nanotrain.jobs.generate import answer_all

        items = python_data.rows_of(prompts, "prompts")
        if isinstance(items, str | Mapping | os.PathLike) or not isinstance(items, Iterable):
            raise UserError(f"prompts is {prompts!r:.60}. Give a list of prompts or rows; for one, call generate().")

        def plain(index: int, item: Any) -> Any:
            if isinstance(item, Mapping):
                return json.loads(python_data.as_json(item, f"prompts[{index}]"))
            if not isinstance(item, str) and (item is None or str(item) in ("nan", "<NA>")):
                item = ""
            return self._messages(str(item) if isinstance(item, numbers.Real) else item)

        with self._settings_with(sampling) as settings:
            answers = answer_all(self._generator, [plain(*pair) for pair in enumerate(items)], settings)
        return [Answer(text=answer.text, confidence=answer.confidence) for answer in answers]


def load(model: Name, **settings: "Unpack[LoadKeywords]") -> Model:
    """A Hub id, a model or adapter folder, or a run. `settings` are those of `nanotrain generate`."""
    from nanotrain.jobs.generate import generator_for

    flags = _flags_for_model(Generate, model, {**settings, **dict.fromkeys(_FORMS)})
    for name in flags.keys() & set(ONLY_FOR_COMMAND) - {"prompt"}:
        raise UserError(f"{name} is for the command. In Python, give the rows to Model.generate_all().")
    column = flags.pop("prompt_column", None)
    resolved = dataclasses.replace(resolve(Generate, flags), prompt_column=column)
    generator = generator_for(resolved)
    generator.load()
    form: dict[str, Any] = {name: settings.get(name) for name in _FORMS}
    return Model(generator, resolved, {name: list(x) if isinstance(x, Iterator) else x for name, x in form.items()})


def generate(model: Name, prompt: Prompt, **settings: "Unpack[LoadKeywords]") -> str:
    """`nanotrain generate`, for one prompt. For several, `load` the model once."""
    return load(model, **settings).generate(prompt)
