"""evaluate --answers: a model's greedy answers beside the references."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nanotrain.common import UserError, console
from nanotrain.config.settings import Evaluate
from nanotrain.data import Source, Tally, prompts
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.chat.thoughts import without_reasoning
from nanotrain.data.datasets.responses import Responses
from nanotrain.formats import answer_files
from nanotrain.inference.answers import Answerer
from nanotrain.inference.generator import Generator
from nanotrain.inference.metrics import Scores
from nanotrain.inference.sampling import Sampler
from nanotrain.jobs import answer_rows, prompting
from nanotrain.run import trained_prompts


class AnswerCheck:
    """Making one reads the rows and refuses what is wrong, and needs no weights."""

    def __init__(
        self, settings: Evaluate, generator: Generator, sources: Sequence[Source], longest_response: int
    ) -> None:
        start, self._out = generator.start, Path(settings.out) if settings.out else None
        columns, system = prompting.columns_of(settings, start.notes), prompting.system_of(settings, start)
        self._questions = answer_rows.TwoReadings(lambda tally: prompts.questions_of(sources, columns, system))
        self._choices = prompting.choices_of(settings.choices, start)
        self._header = answer_files.Header([*answer_rows.added_columns(bool(self._choices)), "correct"])
        is_same_format = settings.prompt_format in (None, start.notes.prompt_format or "")  # else no hash would match
        self._trained = trained_prompts.of_model(start.folder) if is_same_format else None
        self._overwrite = settings.overwrite
        if self._out:
            answer_files.check_place(self._out, prompting.files_read(sources, settings.choices), settings.overwrite)
        self._survey(set(self._choices or start.notes.labels))
        most = prompting.max_new_tokens(settings, start, longest_response)
        self._answerer = Answerer(generator, most, Sampler(), self._choices)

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
        scores, problems, compared, cut, seen = Scores(self._are_labels), answer_rows.Problems(), 0, 0, 0
        with contextlib.ExitStack() as stack:
            meter, file = stack.enter_context(console.Meter("Answering", self._rows)), None
            if self._out:
                new = answer_files.Progress(answer_files.NOT_RESUMED, 0)
                file = stack.enter_context(answer_files.writing(self._out, self._header.names, new, self._overwrite))
            for block in self._questions.second():
                answers, rows = self._answerer.answer([question.prompt for question in block], meter.update), []
                for (row, prompt, reference, _), answer in zip(block, answers, strict=True):
                    problems.add(answer.problem)
                    is_right = None if reference is None else scores.add(answer.text, reference)
                    compared += reference is not None
                    cut += answer.is_cut
                    seen += self._was_trained_on(prompt)
                    added = answer_rows.added_values(answer, bool(self._choices))
                    rows.append(row.as_given() | added | {"correct": is_right})
                if file:
                    file.append(rows)
        answer_rows.note_cut(cut)
        problems.summarize()
        if seen:
            console.note(f"{seen:,} of the {self._rows:,} rows have a prompt that was in the training data")
        if compared < self._rows:
            console.note(f"{self._rows - compared:,} row(s) have no response to compare with, and do not count")
        counts = {"compared_rows": compared, "unanswered_rows": problems.count, "cut_answers": cut}
        return counts | {"rows_in_training_data": None if self._trained is None else seen} | scores.results()
