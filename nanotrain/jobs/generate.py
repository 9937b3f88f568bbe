"""Prints a model's continuation of a prompt, or its answer; or chats."""

import contextlib
import io
import random
import sys
from collections.abc import Iterator, Sequence

from nanotrain.common import UserError, console
from nanotrain.config.settings import Generate
from nanotrain.data.turns import Message
from nanotrain.formats.pretrained import Pretrained
from nanotrain.inference.generator import Generator
from nanotrain.inference.sampling import Sampler
from nanotrain.ops import hardware

_NEW = "/new"


def generator_for(settings: Generate) -> Generator:
    start = Pretrained(settings.model, settings.revision)
    device = hardware.choose_device(settings.device, settings.threads)
    dtype = hardware.DTYPES[hardware.choose_precision(settings.precision, device)]
    return Generator(start, device, dtype, settings.template, settings.parse_special_tokens)


def _opening(generator: Generator, settings: Generate) -> list[Message]:
    if settings.system and not generator.template:
        raise UserError(f"--system needs a template, and {settings.model} just continues text. Name a --template.")
    return [{"role": "system", "content": settings.system}] if settings.system else []


def answer(generator: Generator, messages: Sequence[Message], settings: Generate) -> Iterator[str]:
    seed = random.getrandbits(62) if settings.seed is None else settings.seed
    sampler = Sampler(settings.temperature, settings.top_k, settings.top_p, seed)
    return generator.stream([*_opening(generator, settings), *messages], settings.max_new_tokens, sampler)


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
    limit, opening = generator.start.spec.max_length, _opening(generator, settings)
    room = limit - min(settings.max_new_tokens, limit // 2)
    while len(history) > 1 and len(generator.ids(opening + history)) > room:
        console.note("the chat is longer than the model takes, so its first exchange is dropped")
        del history[:2]
    pieces: list[str] = []
    with contextlib.suppress(KeyboardInterrupt):  # it ends the answer, not the chat
        pieces.extend(map(_show, answer(generator, history, settings)))
    print(flush=True)
    return "".join(pieces)


def _chat(generator: Generator, settings: Generate) -> None:
    _opening(generator, settings)  # it refuses a --system that has no place, before the weights are read
    kind = f"{_NEW} starts again" if generator.template else "This model has no template, so it continues each line"
    generator.load()
    console.say(f"{settings.model} is ready. {kind}; Ctrl-C stops an answer, and Ctrl-D leaves.")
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
    generator = generator_for(settings)
    if settings.prompt is None:
        return _chat(generator, settings)
    for piece in answer(generator, [{"role": "user", "content": settings.prompt}], settings):
        _show(piece)
    return print()
