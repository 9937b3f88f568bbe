"""Prints a model's continuation of a prompt, or its answer; answers each row of a file; or chats."""

import contextlib
import importlib.util
import io
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nanotrain.common import UserError, console
from nanotrain.config.settings import Generate
from nanotrain.data import Template, prompts
from nanotrain.data.chat.doubts import Doubt
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.chat.turns import Message, as_text
from nanotrain.data.read.row import Row, Tally, row_of
from nanotrain.formats.hf.model_folder import Storage
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.inference.answers import Answer, Answerer, blocks
from nanotrain.inference.generator import Generator
from nanotrain.inference.sampling import Sampler
from nanotrain.jobs import answering, prompting
from nanotrain.ops import hardware

_NEW = "/new"


def template_for(settings: Generate, start: Pretrained) -> Template | None:
    choice = settings.template
    if choice == "auto":
        choice = start.info.template or ("chat" if start.tokenizer.chat_template else "none")
    return None if choice == "none" else start.template(choice, None, prompting.parses_special(settings, start))


def generator_for(settings: Generate) -> Generator:
    start = Pretrained(settings.model, settings.revision)
    device = hardware.choose_device(settings.device, settings.threads)
    precision = hardware.choose_precision(settings.precision, device, start.spec.family.overflows_fp16)
    storage = Storage(hardware.DTYPES[precision], True, settings.base_precision)
    return Generator(start, device, storage, template_for(settings, start), prompting.parses_special(settings, start))


def system_for(generator: Generator, settings: Generate) -> str | None:
    if settings.system and not generator.template:
        raise UserError(f"--system needs a template, and {settings.model} just continues text. Name a --template.")
    return prompting.system_of(settings, generator.start)


def sampler_for(settings: Generate) -> Sampler:
    seed = random.getrandbits(62) if settings.seed is None else settings.seed
    return Sampler(settings.temperature, settings.top_k, settings.top_p, seed)


def conversation_of(
    generator: Generator, messages: Sequence[Message], settings: Generate, where: str = "the prompt"
) -> Conversation:
    """With the system message, and each of the user's turns in the prompt format."""
    texts = [m | {"content": as_text(m["content"], "its text", f"the {m['role']} prompt")} for m in messages]
    conversation = Conversation(texts, where=where).with_system(system_for(generator, settings))
    form = prompting.columns_of(settings, generator.start.info).prompt_format
    if form and len(form.columns) > 1:
        raise UserError(
            f"the prompt format {form.text!r:.100} takes {len(form.columns)} columns, and one prompt cannot fill "
            'them. Give rows, as --data does, or write the prompt out and add --prompt-format "".'
        )
    return conversation.formatted(form) if form else conversation


def _answerer(generator: Generator, settings: Generate) -> Answerer:
    start, guide = generator.start, prompting.guide_of(settings, generator)
    choices = prompting.choices_of(settings.choices, start)
    return Answerer(generator, prompting.max_new_tokens(settings, start), sampler_for(settings), choices, guide)


def answer(
    generator: Generator, messages: Sequence[Message], settings: Generate, tells_confidence: bool = False
) -> Iterator[str]:
    """A label or JSON comes whole."""
    conversation, answerer = conversation_of(generator, messages, settings), _answerer(generator, settings)
    if answerer.is_free:
        return answerer.stream(conversation)
    (chosen,) = answerer.answer([conversation])
    if chosen.text is None:
        raise UserError(chosen.problem)
    if chosen.is_cut:
        console.note("the answer hit --max-new-tokens or the model's length, and is cut off")
    if tells_confidence:
        console.say(
            f"confidence {chosen.confidence}" + f", probability {chosen.probability}" * bool(chosen.probability)
        )
    return iter([chosen.text])


def _readable_rows(items: Iterable[Any]) -> Iterator[Row]:
    for item in items:
        with contextlib.suppress(UserError):  # it is reported as that row's problem
            yield from [row_of(item.items(), "prompts")] if isinstance(item, dict) else []


def answer_all(
    generator: Generator, items: Sequence[list[Message] | dict[str, Any]], settings: Generate
) -> list[Answer]:
    """Each item is a conversation, or a row."""
    start, problems = generator.start, answering.Problems()
    columns, system = prompting.columns_of(settings, start.info), system_for(generator, settings)
    only = prompts.only_column(_readable_rows(items), columns)

    def prompt_of(index: int) -> Conversation | UserError:
        item, where = items[index], f"prompts[{index}]"
        try:
            if isinstance(item, dict):
                return prompts.prompt_in(row_of(item.items(), where), columns, only, Tally())[0].with_system(system)
            return conversation_of(generator, item, settings, where)
        except Doubt:
            raise
        except UserError as error:
            return error

    answerer = _answerer(generator, settings)
    if items and all(isinstance(prompt_of(index), UserError) for index in range(len(items))):
        raise UserError(answerer.problem(prompt_of(0)))
    asked = blocks(prompts.Question(Row({}, ""), prompt_of(index)) for index in range(len(items)))
    answers = [found for block in answering.answered(answerer, asked, len(items), problems) for _, found in block]
    problems.summarize()
    return answers


def _show(piece: str) -> str:
    print(console.printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    return piece


def _typed_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # such a line is refused, and the chat goes on
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives input() its editing keys)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "")


def _reply(generator: Generator, history: list[Message], settings: Generate) -> str:
    limit = generator.start.spec.max_length
    room = limit - min(prompting.max_new_tokens(settings, generator.start), limit // 2)
    while len(history) > 1 and len(generator.ids(conversation_of(generator, history, settings))) > room:
        console.note("the chat is longer than the model takes, so its first exchange is dropped")
        del history[:2]
    pieces: list[str] = []
    with contextlib.suppress(KeyboardInterrupt):  # it ends the answer, not the chat
        pieces.extend(map(_show, answer(generator, history, settings, True)))
    print(flush=True)
    return "".join(pieces)


def _chat(generator: Generator, settings: Generate) -> None:
    conversation_of(generator, [], settings)  # it refuses what has no place, before the weights are read
    kind = f"{_NEW} starts again" if generator.template else "This model has no template, so it continues each line"
    generator.load()
    leaving = "Ctrl-Z and Enter leave" if sys.platform == "win32" else "Ctrl-D leaves"
    console.say(f"{settings.model} is ready. {kind}; Ctrl-C stops an answer, and {leaving}.")
    history: list[Message] = []
    for line in filter(str.strip, _typed_lines()):
        if line.strip() == _NEW:
            history = []
            continue
        asked = [*(history if generator.template else []), {"role": "user", "content": line}]
        try:
            reply = _reply(generator, asked, settings)
        except UserError as error:
            console.say(f"error: {error}")
        else:
            history = [*asked, {"role": "assistant", "content": reply}]


def run(settings: Generate) -> None:
    if settings.api_model:
        if not all(map(importlib.util.find_spec, ("openai", "jsonschema"))):
            raise UserError('an API needs its client. Install it with pip install "nanotrain[api]".')
        return importlib.import_module("nanotrain.jobs.remote").answer_file(settings)
    generator = generator_for(settings)
    if settings.data:
        return answering.answer_file(settings, generator, system_for(generator, settings), sampler_for(settings))
    if settings.prompt is None:
        return _chat(generator, settings)
    for piece in answer(generator, [{"role": "user", "content": settings.prompt}], settings, True):
        _show(piece)
    return print()
