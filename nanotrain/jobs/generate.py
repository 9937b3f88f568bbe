"""Prints a model's continuation of a prompt, or its answer; or chats."""

import contextlib
import io
import sys
from collections.abc import Iterator

from nanotrain import console
from nanotrain.data.fields import Message
from nanotrain.errors import UserError
from nanotrain.jobs.speaker import Speaker
from nanotrain.settings import Generate

_NEW = "/new"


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


def _answer(speaker: Speaker, history: list[Message], settings: Generate) -> str:
    limit = speaker.start.spec.max_length
    room = limit - min(settings.max_new_tokens, limit // 2)
    if len(history) > 1 and len(speaker.ids(history, settings.system)) > room:
        console.note("the chat is longer than the model takes, so its first exchanges are dropped")
        while len(history) > 1 and len(speaker.ids(history, settings.system)) > room:
            del history[:2]
    pieces: list[str] = []
    with contextlib.suppress(KeyboardInterrupt):  # it ends the answer, not the chat
        pieces.extend(map(_show, speaker.stream(history, settings)))
    print(flush=True)
    return "".join(pieces)


def _chat(speaker: Speaker, settings: Generate) -> None:
    speaker.check(settings)
    kind = f"{_NEW} starts again" if speaker.template else "This model has no template, so it continues each line"
    speaker.load()
    console.say(f"{settings.model} is ready. {kind}; Ctrl-C stops an answer, and Ctrl-D leaves.")
    history: list[Message] = []
    for line in filter(str.strip, _typed_lines()):
        if line.strip() == _NEW:
            history = []
            continue
        asked = [*(history if speaker.template else []), {"role": "user", "content": line}]
        try:
            answer = _answer(speaker, asked, settings)
        except UserError as error:
            console.say(f"error: {error}")
        else:
            history = [*asked, {"role": "assistant", "content": answer}]


def run(settings: Generate) -> None:
    speaker = Speaker(settings)
    if settings.prompt is None:
        return _chat(speaker, settings)
    for piece in speaker.stream([{"role": "user", "content": settings.prompt}], settings):
        _show(piece)
    return print()
