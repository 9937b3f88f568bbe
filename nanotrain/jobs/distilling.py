"""What --teacher adds to a fine-tune: it checks that the two models go together, and has the teacher answer the rows
that have no response."""

import dataclasses
import itertools
import json
from collections.abc import Generator as Rows
from collections.abc import Iterator, Mapping, Sequence

from nanotrain.common import UserError, console, did_you_mean, files
from nanotrain.config.settings import Finetune, Generate, flag
from nanotrain.data import Source, Tally, Tokenizer, prompts
from nanotrain.data.chat.fields import Columns, Conversation, is_blank, without_blank_response
from nanotrain.data.read.row import Row, Usable
from nanotrain.formats import answer_files
from nanotrain.formats.hf.pretrained import Pretrained, TrainingInfo
from nanotrain.inference.answers import Answerer, blocks
from nanotrain.inference.generator import Generator
from nanotrain.inference.sampling import Sampler
from nanotrain.jobs import answering, classifying, generate, prompting
from nanotrain.model import replay
from nanotrain.run.session import Session
from nanotrain.train.objectives.teacher import Teacher

_NEW_TOKENS = 1024  # of an answer, unless the teacher has learned longer ones


def teacher_of(session: Session) -> Teacher | None:
    assert isinstance(session.settings, Finetune)
    name, record = session.settings.teacher, session.record
    is_known = record and record.settings.get("teacher") == name
    return Teacher(name, record.identity.get("content.teacher") if record and is_known else None) if name else None


def check_vocabulary(teacher: Pretrained, student: Tokenizer, may_grow: bool = False) -> None:
    """One that `may_grow` is a classifier's, before it has its labels."""
    own, theirs = student.vocabulary.items(), teacher.tokenizer.vocabulary.items()
    if not (own <= theirs and classifying.is_classifier(teacher) if may_grow else own == theirs):
        raise UserError(
            f"the teacher {teacher.name} has another vocabulary than the student; a classifier's includes its labels. "
            f"Have it answer the rows, with `nanotrain generate --model {console.quoted(teacher.name)} --data ROWS "
            "--out answers.jsonl`, and train on that file without --teacher."
        )


def check_labels(teacher: Pretrained, labels: Sequence[str]) -> None:
    if odd := sorted(set(labels) ^ set(teacher.info.labels)):
        lacking = "the teacher lacks" if odd[0] in labels else "no row or answer has the teacher's"
        raise UserError(f"a classifier needs its teacher's labels, and {lacking} label {odd[0]!r}. Add rows with it.")


def check_prompting(teacher: Pretrained, student: TrainingInfo) -> None:
    """It reads the student's tokens."""
    for name in ("template", "system", "prompt_format") if teacher.info.template and student.template else ():
        if (wanted := getattr(teacher.info, name)) != getattr(student, name):
            given = f"{flag(name)} {console.quoted(wanted or ''):.300}"
            raise UserError(f"the teacher gets the student's prompts, and was trained on others. Add {given}.")


def _key(prompt: Conversation) -> str:
    return files.fingerprint([prompt.messages, repr(prompt.tools)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Answered(Source):
    """Its rows without a response have the teacher's."""

    columns: Columns
    answers: Mapping[str, str]  # by the keys of their prompts
    expects_prompts: bool

    def unanswered(
        self, usable: Usable, tally: Tally, is_quiet: bool
    ) -> Iterator[tuple[Row, str, Conversation | None]]:
        """Each row, the column for its response and, if that is empty, its prompt."""
        columns = self.columns.of(self.options)
        for row in super().rows(lambda names: usable([*names, columns.response_in(names)]), tally, is_quiet):
            name, prompt = columns.response_in(row.fields), None
            if not row.is_plain and is_blank(row.fields.get(name)):
                content = columns.read(row._replace(fields=row.fields | {name: ""})).value
                if isinstance(content, Conversation) and (asked := without_blank_response(content.messages)):
                    prompt = dataclasses.replace(content, messages=asked)
                elif isinstance(content, str) and self.expects_prompts and not columns.text:
                    raise UserError(
                        f"{row.where} is only text, and the teacher was trained on prompts. For it to answer, add "
                        "--prompt-column text; to learn the text itself, add --text-column text."
                    )
                if columns.response and name not in row.fields and (hint := did_you_mean(name, row.fields, cutoff=0.8)):
                    raise UserError(f"{row.where} has no column {name:.60}. {hint}")
            yield row, name, prompt

    def rows(self, usable: Usable, tally: Tally, is_quiet: bool = False) -> Rows[Row, None, None]:
        for row, name, prompt in self.unanswered(usable, tally, is_quiet):
            yield row._replace(fields=row.fields | {name: self.answers.get(_key(prompt), "")}) if prompt else row


def _answers(session: Session, teacher: Teacher, asked: list[Conversation]) -> list[str]:
    """They are saved as they come. One that is cut off is left empty, so that its row is dropped."""
    start, flags = teacher.start, Generate(model=teacher.name)
    if session.settings.dry_run:
        console.note(f"the teacher would answer {len(asked):,} prompts. In a dry run, their answers are placeholders")
        return list(itertools.islice(itertools.cycle(start.info.labels or ["(the teacher's answer)"]), len(asked)))
    job = files.fingerprint([teacher.content, list(map(_key, asked))])
    path = session.folder.path / "data" / f"answers-{job[:16]}.jsonl"
    if not path.is_file():
        console.say(f"The teacher answers {len(asked):,} prompts that have no response")
        storage, template = teacher.storage(session.machine), generate.template_for(flags, start)
        generator = Generator(start, session.machine.device, storage, template, start.info.parse_special_tokens)
        guide, problems = prompting.guide_of(flags, generator), answering.Problems()
        answerer = Answerer(generator, prompting.max_new_tokens(flags, start, _NEW_TOKENS // 2), Sampler(), guide=guide)
        questions = blocks(prompts.Question(Row({}, ""), prompt) for prompt in asked)
        files.make_folder(path.parent)
        with answer_files.writing(path, (), answer_files.Progress(job, 0), overwrites=True) as file:
            for block in answering.answered(answerer, questions, len(asked), problems, file.progress.rows):
                file.append([{"prediction": "" if x.is_cut else x.text or ""} for _, x in block])
        if problems.cut:
            console.note(f"{problems.cut:,} of the teacher's answers did not end, and their rows are left out")
        replay.forget(generator.load())
    return [json.loads(line)["prediction"] for line in path.read_bytes().splitlines()]


def answer_rows(session: Session, teacher: Teacher, student: Pretrained) -> None:
    """Replaces the run's sources, once."""
    settings, inputs, answers = session.settings, session.inputs, dict[str, str]()
    assert isinstance(settings, Finetune)
    if isinstance(inputs.sources[0], _Answered):
        return
    check_vocabulary(teacher.start, student.tokenizer, may_grow=settings.classify)
    columns, system = prompting.columns_of(settings, student.info), prompting.system_of(settings, student)
    form = columns.prompt_format and columns.prompt_format.text
    check_prompting(teacher.start, dataclasses.replace(teacher.start.info, system=system, prompt_format=form or None))
    columns, asked = dataclasses.replace(columns, asks=inputs.asks), dict[str, Conversation]()
    for sources in (inputs.sources, inputs.eval_sources):
        for place, source in enumerate(sources):
            own = {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
            sources[place] = answered = _Answered(
                **own, columns=columns, answers=answers, expects_prompts=bool(teacher.start.info.template)
            )
            found = answered.unanswered(columns.of(source.options).usable, Tally(), True)
            asked |= {_key(prompt): prompt.with_system(system) for _, _, prompt in found if prompt}
    if asked:
        texts = session.processes.on_main(lambda: _answers(session, teacher, list(asked.values())))
        answers.update(zip(asked, texts, strict=True))
