"""The one pass that answers rows: for generate --data, for evaluate --answers, and for prompts from Python."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nanotrain.common import UserError, console, files
from nanotrain.config import migrations
from nanotrain.config.settings import Evaluate, Generate
from nanotrain.data import Tally, prompts
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.chat.thoughts import without_reasoning
from nanotrain.data.datasets.responses import Responses
from nanotrain.data.read.folders import ALL
from nanotrain.data.sources import Source, content_of, find_sources
from nanotrain.formats import answer_files
from nanotrain.inference.answers import Answer, Answerer, blocks
from nanotrain.inference.generator import Generator
from nanotrain.inference.metrics import Scores
from nanotrain.inference.sampling import Sampler
from nanotrain.jobs import prompting
from nanotrain.run import audit, stored_rows

_SHOWN_PROBLEMS = 100
_SAME_ANSWERS = ("data", "model", "revision", "out", "overwrite", "device", "threads", "choices", "template")


class Problems:
    """Reports the rows that get no answer, and the answers that are cut off."""

    def __init__(self) -> None:
        self.count = self.cut = 0

    def add(self, problem: str | None, is_cut: bool = False) -> None:
        self.count += bool(problem)
        self.cut += is_cut
        if problem and self.count <= _SHOWN_PROBLEMS:
            console.say(f"warning: no answer for {problem}")

    def summarize(self) -> None:
        if self.cut:
            console.note(f"{self.cut:,} answer(s) hit --max-new-tokens or the model's length, and are cut off")
        if self.count:
            named = f"; the first {_SHOWN_PROBLEMS} are named above" * (self.count > _SHOWN_PROBLEMS)
            console.say(f"warning: {self.count:,} row(s) have no answer{named}.")


def answered(
    answerer: Answerer, asked: Iterable[list[prompts.Question]], total: int, problems: Problems | None, done: int = 0
) -> Iterator[list[tuple[prompts.Question, Answer]]]:
    """A block at a time, but for the first `done` rows."""
    read = 0
    with console.Meter("Answering", total, done) as meter:
        for block in asked:
            if (read := read + len(block)) <= done:
                answerer.skip([question.prompt for question in block])
                continue
            answers = answerer.answer([question.prompt for question in block], meter.update)
            for answer in answers:
                if problems:
                    problems.add(answer.problem, answer.is_cut)
            yield list(zip(block, answers, strict=True))


class TwoReadings:
    """Rows are read once to be checked, and again to be answered. Both times they must be the same."""

    def __init__(self, questions: Callable[[Tally], Iterable[prompts.Question]]) -> None:
        self._questions, self._hashes = questions, list[int]()

    @staticmethod
    def _hash(block: list[prompts.Question]) -> int:
        return hash(tuple(hash(repr(question.row.as_given())) for question in block))

    def first(self, tally: Tally) -> Iterator[prompts.Question]:
        for block in blocks(self._questions(tally)):
            self._hashes.append(self._hash(block))
            yield from block

    def second(self) -> Iterator[list[prompts.Question]]:
        for block, expected in itertools.zip_longest(blocks(self._questions(Tally())), self._hashes):
            if not block or self._hash(block) != expected:
                raise UserError("the data has changed while it was being answered. Restore it, or add --overwrite.")
            yield block


def added_columns(has_choices: bool) -> list[str]:
    return ["prediction", "confidence", *["probability"] * has_choices]


def added_values(answer: Answer, has_choices: bool) -> dict[str, object]:
    return dict(zip(added_columns(has_choices), (answer.text, answer.confidence, answer.probability), strict=False))


def survey(
    questions: Iterable[prompts.Question],
    problem_of: Callable[[Any], str | None],
    header: answer_files.Header,
    is_quiet: bool = False,
) -> tuple[int, Problems]:
    """Counts the rows and finds their faults, before any time goes into answers."""
    count, problems, held_back = 0, Problems(), list[str]()
    with console.progress("Reading", None, iterable=questions, unit=" rows") as bar:
        for count, question in enumerate(bar, 1):
            header.add(question.row)
            if problem := problem_of(question.prompt):
                held_back.append(problem)
            if len(held_back) == count:  # if no row is usable, one error says it all
                if count > _SHOWN_PROBLEMS and isinstance(question.prompt, UserError):
                    break
                continue
            held_back *= not is_quiet
            while held_back:
                problems.add(held_back.pop(0))
    if held_back or not count:
        raise UserError(held_back[0] if held_back else "the data holds no rows. Check the path.")
    return count, problems


def _job(settings: Generate, generator: Generator, sources: Sequence[Source], choices: Sequence[str]) -> str:
    """A fingerprint of all that decides the answers."""
    start, flags = generator.start, {name: value for name, value in vars(settings).items() if name not in _SAME_ANSWERS}
    flags, info = migrations.for_progress_json(flags, vars(start.info))
    if settings.schema and settings.schema != "auto":
        flags["schema"] = files.sha256(Path(settings.schema))
    prompted = info, generator.template and generator.template.source, choices
    return files.fingerprint([flags, prompted, content_of(sources), start.content()])


def answer_file(settings: Generate, generator: Generator, system: str | None, sampler: Sampler) -> None:
    """Each row with the model's answer, in a file that a stopped job goes on with."""
    start, out, tally = generator.start, Path(settings.out or ""), Tally()
    columns, choices = prompting.columns_of(settings, start.info), prompting.choices_of(settings.choices, start)
    sources = find_sources(settings.data, settings.encoding, columns, ALL)
    answer_files.check_place(out, prompting.files_read(sources, settings.choices), settings.overwrite)
    if any(source.weight for source in sources):
        console.note("weights are not used: every row is answered once")
    guide = prompting.guide_of(settings, generator)
    questions = TwoReadings(functools.partial(prompts.prompts_of, sources, columns, system))
    header, most = answer_files.Header(added_columns(bool(choices))), prompting.max_new_tokens(settings, start)
    count, problems = survey(questions.first(tally), Answerer(generator, most, sampler, choices).problem, header)
    audit.show_tally(tally)

    used = dataclasses.replace(settings, max_new_tokens=most, parse_special_tokens=generator.parse_special)
    new = answer_files.Progress(_job(used, generator, sources, choices), sampler.seed)
    with answer_files.writing(out, header.names, new, settings.overwrite) as file:
        done, sampler = file.progress.rows, dataclasses.replace(sampler, seed=file.progress.seed)
        if done:
            console.say(f"Resuming after row {done:,}")
        for block in answered(
            Answerer(generator, most, sampler, choices, guide), questions.second(), count, None, done
        ):
            rows = [question.row.as_given() | added_values(answer, bool(choices)) for question, answer in block]
            file.append(rows, sum(answer.is_cut for _, answer in block))
    problems.cut = file.progress.cut
    problems.summarize()
    console.say(f"Wrote {file.progress.rows:,} rows to {out}")


class AnswerCheck:
    """Greedy answers beside the references. Making one reads and checks the rows, and needs no weights."""

    def __init__(
        self, settings: Evaluate, generator: Generator, sources: Sequence[Source], longest_response: int
    ) -> None:
        start, self._out = generator.start, Path(settings.out) if settings.out else None
        columns, system = prompting.columns_of(settings, start.info), prompting.system_of(settings, start)
        self._questions = TwoReadings(lambda tally: prompts.questions_of(sources, columns, system))
        self._choices = prompting.choices_of(settings.choices, start)
        self._header = answer_files.Header([*added_columns(bool(self._choices)), "correct"])
        is_same_format = settings.prompt_format in (None, start.info.prompt_format or "")  # else no hash would match
        self._trained = stored_rows.prompts_of(start) if is_same_format else None
        self._overwrite, self.are_right = settings.overwrite, bytearray()  # for each row that is compared
        if self._out:
            answer_files.check_place(self._out, prompting.files_read(sources, settings.choices), settings.overwrite)
        self._survey(set(self._choices or start.info.labels))
        most = prompting.max_new_tokens(settings, start, longest_response)
        self._answerer = Answerer(generator, most, Sampler(), self._choices, prompting.guide_of(settings, generator))

    def _survey(self, labels: set[str]) -> None:
        references, self._rows, known = Responses(), 0, 0
        for row, _, reference, _ in self._questions.first(Tally()):
            self._rows += 1
            if self._out:
                self._header.add(row)
            if reference is not None:
                references.add(reference)
                known += without_reasoning(reference) in labels
        if not references.count:
            raise UserError("--answers compares with responses in text, and no row has one. Check the columns.")
        self._are_labels = bool(self._choices or references.labels) or 2 * known > references.count
        if labels and self._are_labels and known < references.count:
            among = "the choices" if self._choices else "the labels that the model was trained on"
            console.note(f"{references.count - known:,} row(s) have a response that is not among {among}")

    def _was_trained_on(self, prompt: Conversation | UserError) -> bool:
        if self._trained is None or not len(self._trained) or isinstance(prompt, UserError):
            return False
        key = np.uint64(prompts.prompt_key(prompt))
        return bool(self._trained[min(int(self._trained.searchsorted(key)), len(self._trained) - 1)] == key)

    def results(self) -> dict[str, Any]:
        scores, problems, seen = Scores(self._are_labels), Problems(), 0
        new = answer_files.Progress(answer_files.NOT_RESUMED, 0)
        writing = answer_files.writing(self._out, self._header.names, new, self._overwrite) if self._out else None
        with writing or contextlib.nullcontext() as file:
            for block in answered(self._answerer, self._questions.second(), self._rows, problems):
                rows = []
                for (row, prompt, reference, _), answer in block:
                    is_right = None if reference is None else scores.add(answer.text, reference, answer.confidence or 0)
                    self.are_right += bytes([] if is_right is None else [is_right])
                    seen += self._was_trained_on(prompt)
                    rows.append(row.as_given() | added_values(answer, bool(self._choices)) | {"correct": is_right})
                if file:
                    file.append(rows)
        problems.summarize()
        if seen:
            console.note(f"{seen:,} of the {self._rows:,} rows have a prompt that was in the training data")
        if (compared := len(self.are_right)) < self._rows:
            console.note(f"{self._rows - compared:,} row(s) have no response to compare with, and do not count")
        counts = {"compared_rows": compared, "unanswered_rows": problems.count, "cut_answers": problems.cut}
        return counts | {"rows_in_training_data": None if self._trained is None else seen} | scores.results()
