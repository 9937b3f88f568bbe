"""generate --data: each row with the model's answer, in a file that a stopped job goes on with."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from nanotrain.common import UserError, console, files
from nanotrain.config.settings import Generate
from nanotrain.data import Tally, prompts
from nanotrain.data.read.folders import ALL
from nanotrain.data.sources import Source, content_of, find_sources
from nanotrain.formats import answer_files
from nanotrain.inference.answers import Answer, Answerer, blocks
from nanotrain.inference.generator import Generator
from nanotrain.inference.sampling import Sampler
from nanotrain.jobs import prompting
from nanotrain.run import audit

_SHOWN_PROBLEMS = 100
_SAME_ANSWERS = ("data", "model", "revision", "out", "overwrite", "device", "threads", "choices", "template")
_LATER_FLAGS = ("system_column", "ignore_columns")
_LATER_NOTES = ("ignored_columns", "parse_special_tokens", "longest_response", "reasons", "local_base")


class Problems:
    """Reports the rows that get no answer."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, problem: str | None) -> None:
        if not problem:
            return
        self.count += 1
        if self.count <= _SHOWN_PROBLEMS:
            console.say(f"warning: no answer for {problem}")

    def summarize(self) -> None:
        if self.count:
            named = f"; the first {_SHOWN_PROBLEMS} are named above" * (self.count > _SHOWN_PROBLEMS)
            console.say(f"warning: {self.count:,} row(s) have no answer{named}.")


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
    return ["prediction", "probability"] if has_choices else ["prediction"]


def added_values(answer: Answer, has_choices: bool) -> dict[str, object]:
    return dict(zip(added_columns(has_choices), (answer.text, answer.probability), strict=False))


def note_cut(count: int) -> None:
    if count:
        console.note(f"{count:,} answer(s) hit --max-new-tokens or the model's length, and are cut off")


def _survey(
    questions: Iterable[prompts.Question], answerer: Answerer, header: answer_files.Header
) -> tuple[int, Problems]:
    """Counts the rows and finds their faults, before any time goes into answers."""
    count, problems, held_back = 0, Problems(), list[str]()
    with console.progress("Reading", None, iterable=questions, unit=" rows") as bar:
        for count, question in enumerate(bar, 1):
            header.add(question.row)
            if problem := answerer.problem(question.prompt):
                held_back.append(problem)
            if len(held_back) == count:  # if no row is usable, one error says it all
                if count > _SHOWN_PROBLEMS and isinstance(question.prompt, UserError):
                    break
                continue
            while held_back:
                problems.add(held_back.pop(0))
    if held_back or not count:
        raise UserError(held_back[0] if held_back else "the data holds no rows. Check the path.")
    return count, problems


def _job(settings: Generate, generator: Generator, sources: Sequence[Source], choices: Sequence[str]) -> str:
    """A fingerprint of all that decides the answers. Later keys count only where set, so stored jobs go on."""
    start, flags = generator.start, vars(settings)
    flags = {
        name: flags[name] for name in flags if name not in _SAME_ANSWERS and (flags[name] or name not in _LATER_FLAGS)
    }
    notes = {name: value for name, value in vars(start.notes).items() if value or name not in _LATER_NOTES}
    prompted = notes, generator.template and generator.template.source, choices
    return files.fingerprint([flags, prompted, content_of(sources), start.content()])


def run(settings: Generate, generator: Generator, system: str | None, sampler: Sampler) -> None:
    start, out, tally = generator.start, Path(settings.out or ""), Tally()
    columns, choices = prompting.columns_of(settings, start.notes), prompting.choices_of(settings.choices, start)
    sources = find_sources(settings.data, settings.encoding, columns, ALL)
    answer_files.check_place(out, prompting.files_read(sources, settings.choices), settings.overwrite)
    if any(source.weight for source in sources):
        console.note("weights are not used: every row is answered once")
    questions = TwoReadings(functools.partial(prompts.prompts_of, sources, columns, system))
    header, most = answer_files.Header(added_columns(bool(choices))), prompting.max_new_tokens(settings, start)
    count, problems = _survey(questions.first(tally), Answerer(generator, most, sampler, choices), header)
    audit.show_tally(tally)

    used = dataclasses.replace(settings, max_new_tokens=most, parse_special_tokens=generator.parse_special)
    new = answer_files.Progress(_job(used, generator, sources, choices), sampler.seed)
    with answer_files.writing(out, header.names, new, settings.overwrite) as file:
        done, sampler = file.progress.rows, dataclasses.replace(sampler, seed=file.progress.seed)
        if done:
            console.say(f"Resuming after row {done:,}")
        answerer, read = Answerer(generator, most, sampler, choices), 0
        with console.Meter("Answering", count, done) as meter:
            for block in questions.second():
                asked, read = [question.prompt for question in block], read + len(block)
                if read <= done:
                    answerer.skip(asked)
                    continue
                answers = answerer.answer(asked, meter.update)
                pairs = zip(block, answers, strict=True)
                rows = [question.row.as_given() | added_values(answer, bool(choices)) for question, answer in pairs]
                file.append(rows, sum(answer.is_cut for answer in answers))
    note_cut(file.progress.cut)
    problems.summarize()
    console.say(f"Wrote {file.progress.rows:,} rows to {out}")
