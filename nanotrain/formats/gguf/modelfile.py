"""Ollama's Modelfile for a GGUF file.

Ollama takes no Jinja, so its template is made of what ours writes between the turns of some conversations.
"""

import contextlib
import json
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import jinja2

from nanotrain.common import console, files
from nanotrain.data.tokenizer.labels import ASK
from nanotrain.formats.gguf.vocabulary import Vocabulary, their_text

_TURN = "Zq{}Zq"  # stands for a turn's text
_PLAIN = "{{ .Prompt }}"
_GEMMA4_OPENING, _GEMMA4_CLOSING = "<|turn>user\n", "<turn|>\n<|turn>model\n"


class Frame(NamedTuple):
    """What stands around the turns."""

    opening: str  # before the first question, without a system message
    around_system: tuple[str, str] | None  # with one; None if the template takes none
    around_answer: tuple[str, str] | None  # an earlier one; None if the template takes a single question
    closing: str  # after the last question
    forgets: bool = False  # whether it writes the last question alone, as a classifier's does


def _between_turns(vocabulary: Vocabulary, *roles: str) -> list[str] | None:
    """None unless the template writes each turn once, and in order."""
    prompting, tokenizer = vocabulary.prompting, vocabulary.tokenizer
    turns = [_TURN.format(index) for index in range(len(roles))]
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=True)]
    with contextlib.suppress(jinja2.TemplateError):
        text = their_text(prompting, tokenizer, messages)
        if prompting.adds_begin:  # Ollama would add a second
            text = text.removeprefix(tokenizer.named.get("bos_token", ""))
        if re.findall(_TURN.format(r"\d"), text) == turns:
            return re.split(_TURN.format(r"\d"), text)
    return None


def frame_of(vocabulary: Vocabulary) -> Frame | None:
    if not (single := _between_turns(vocabulary, "user")):
        return None
    opening, closing = single
    with_system = _between_turns(vocabulary, "system", "user")
    around_system = (with_system[0], with_system[1]) if with_system and with_system[2] == closing else None
    chat = _between_turns(vocabulary, "user", "assistant", "user")
    around_answer = (chat[1], chat[2]) if chat else None
    roles = ["system"] * bool(around_system) + ["user", "assistant"] * 2 + ["user"]
    expected = [*(around_system or [opening]), *(around_answer or ()) * 2, closing]
    if not (forgets := closing == ASK) and _between_turns(vocabulary, *roles) != expected:
        console.note("Ollama gets a first question as in training, but not the later turns of a chat")
    return Frame(opening, around_system, around_answer, closing, forgets)


def _fits_quotes(text: str) -> bool:
    """A Modelfile has no escapes, and Ollama drops from it what is not printable."""
    return '"""' not in text and re.sub(r"[\n\t]", "", text).isprintable()


def _literal(text: str) -> str:
    """For a Go template, whose strings do have escapes."""
    if _fits_quotes(text) and not re.search(r'\{\{|\{\Z|\A"|"\Z', text):
        return text
    quoted = json.dumps(text, ensure_ascii=False)
    return "{{ " + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted) + " }}"


def _template(frame: Frame) -> str:
    opening = _literal(frame.opening)
    if frame.around_system:
        before, after = map(_literal, frame.around_system)
        opening = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + opening + "{{ end }}"
    if frame.forgets:
        last = '{{ $last := "" }}{{ range .Messages }}{{ $last = .Content }}{{ end }}{{ $last }}'
        return opening + last + _literal(frame.closing)
    before, after = map(_literal, frame.around_answer or (frame.closing, frame.opening))
    question = '{{ if eq .Role "user" }}{{ .Content }}'
    answer = '{{ else if eq .Role "assistant" }}' + before + "{{ .Content }}" + after + "{{ end }}"
    return opening + "{{ range .Messages }}" + question + answer + "{{ end }}" + _literal(frame.closing)


def _gemma4_renderer(frame: Frame | None) -> list[str] | None:
    """Ollama passes over the template of a Gemma 4 for one of its own, and thinks unless the parser cannot."""
    opening, closing = (frame.opening.removeprefix("<bos>"), frame.closing) if frame else ("", "")
    if (opening, closing) == (f"<|turn>system\n<|think|>\n<turn|>\n{_GEMMA4_OPENING}", _GEMMA4_CLOSING):
        return ["RENDERER gemma4-small"]
    size = {_GEMMA4_CLOSING: "small", f"{_GEMMA4_CLOSING}<|channel>thought\n<channel|>": "large"}.get(closing)
    return [f"RENDERER gemma4-{size}", "PARSER passthrough"] if size and opening == _GEMMA4_OPENING else None


def text(vocabulary: Vocabulary, gguf_name: str, architecture: str, context: int) -> str | None:
    """None where Ollama cannot build the model's prompt."""
    frame, system = frame_of(vocabulary) if vocabulary.has_template else None, vocabulary.system
    renderer = _gemma4_renderer(frame) if architecture == "gemma4" else []
    if renderer is None or (vocabulary.is_for_chats and not frame):
        return None
    if frame and frame.around_system and system and not _fits_quotes(system):
        frame, system = frame._replace(opening=system.join(frame.around_system)), None
    lines = [f'FROM "./{gguf_name}"', f'TEMPLATE """{_template(frame) if frame else _PLAIN}"""', *renderer]
    lines += [f'SYSTEM """{system}"""'] if frame and system else []
    stops = [name for name, id_ in vocabulary.tokenizer.special.items() if id_ in vocabulary.stops]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable()]
    lines += ["# Ollama cuts a prompt that is longer than this.", f"PARAMETER num_ctx {context}"]
    lines += ["# Greedy, as nanotrain answers by default.", "PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    return "\n".join(lines) + "\n"


def write(content: str, gguf: Path, suffix: str = ".Modelfile") -> Path:
    path = gguf.with_name(gguf.name.removesuffix(".gguf") + suffix)
    files.write_keeping_earlier(path, content.encode(errors="surrogateescape"))
    return path


def model_name(gguf: Path, run: Path | None) -> str:
    """One that Ollama takes. It names the run, since many files are called final-q4_1.gguf."""
    name = gguf.stem
    if run and re.match(r"final\b|step-\d|merged\b", name):
        name = f"{run.name}-{name}"
    name = unicodedata.normalize("NFKD", name.lower()).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9_]+", "-", name)[:80].strip("-") or "model"
