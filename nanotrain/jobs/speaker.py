"""From a prompt or a conversation to a model's text."""

import random
from collections.abc import Collection, Iterator, Sequence

from nanotrain import console
from nanotrain.data.fields import Conversation, Message, as_text
from nanotrain.data.templates import Template
from nanotrain.data.tokenizer import Tokenizer
from nanotrain.errors import UserError
from nanotrain.jobs.pretrained import Pretrained
from nanotrain.model.decoder import Decoder
from nanotrain.model.sampling import Sampler, generate
from nanotrain.settings import Generate
from nanotrain.train import hardware


def prompt_ids(
    tokenizer: Tokenizer, template: Template | None, messages: Sequence[Message], parse_special: bool = False
) -> list[int]:
    """Without a template, only the last message counts."""
    messages = [m | {"content": as_text(m["content"], "its text", f"the {m['role']} prompt")} for m in messages]
    text = messages[-1]["content"]
    if template:
        parts = template.prompt(Conversation(messages))
    else:
        parts = tokenizer.split_special(text) if parse_special else [text]
    ids = [id_ for run in tokenizer.encode_parts([parts], [True])[0] for id_ in run]
    begin = template.begin if template else tokenizer.begin
    return (ids if ids[: len(begin)] == begin else begin + ids) or [tokenizer.end]


def continuation(
    model: Decoder, tokenizer: Tokenizer, prompt: list[int], most: int, stop: Collection[int], sampler: Sampler
) -> Iterator[str]:
    """Text as it comes. A character that takes several tokens waits for its last."""
    context, pending = prompt[-1:], list[int]()  # some decoders drop the space that a text starts with

    def text() -> str:
        return tokenizer.decode(context + pending)[len(tokenizer.decode(context)) :]

    if "\ufffd" in tokenizer.decode(context):
        context = tokenizer.encode(["."], [True])[0]
    for token in generate(model, prompt, most, stop, sampler, tokenizer.size):
        pending.append(token)
        if not text().endswith("\ufffd"):
            yield text()
            context, pending = pending, []
    yield text()


class Speaker:
    """A model that is prompted as it was trained. Its weights are read when they are first needed."""

    def __init__(self, settings: Generate) -> None:
        self.start, self.device = Pretrained(settings.model, settings.revision), hardware.choose_device(settings)
        self.precision, choice = hardware.choose_precision(settings, self.device), settings.template
        if choice == "auto":
            choice = self.start.notes.get("template") or ("chat" if self.start.tokenizer.chat_template else "none")
        self.parse_special = settings.parse_special_tokens
        self.template = None if choice == "none" else self.start.template(choice, None, self.parse_special)
        self._model: Decoder | None = None

    def load(self) -> Decoder:
        self._model = self._model or self.start.load(self.device, hardware.DTYPES[self.precision])
        return self._model

    def check(self, settings: Generate) -> None:
        if settings.system and not self.template:
            raise UserError(f"--system needs a template, and {settings.model} just continues text. Name a --template.")
        if not settings.temperature and (settings.top_k or settings.top_p < 1):
            raise UserError("--top-k and --top-p are for sampling. Add a --temperature above 0.")

    def ids(self, messages: Sequence[Message], system: str | None) -> list[int]:
        opening = [{"role": "system", "content": system}] if system else []
        return prompt_ids(self.start.tokenizer, self.template, [*opening, *messages], self.parse_special)

    def stream(self, messages: Sequence[Message], settings: Generate) -> Iterator[str]:
        self.check(settings)
        prompt, limit = self.ids(messages, settings.system), self.start.spec.max_length
        most = min(settings.max_new_tokens, limit - len(prompt))
        if most < 1:
            raise UserError(f"the prompt has {len(prompt):,} tokens, and the model takes {limit:,}. Shorten it.")
        if most < settings.max_new_tokens:
            console.note(f"the model's length of {limit:,} leaves room for {most:,} new tokens")
        seed = random.getrandbits(62) if settings.seed is None else settings.seed
        sampler = Sampler(settings.temperature, settings.top_k, settings.top_p, seed)
        stop = {*self.start.end_tokens, *([self.template.end] if self.template else [])}
        return continuation(self.load(), self.start.tokenizer, prompt, most, stop, sampler)
