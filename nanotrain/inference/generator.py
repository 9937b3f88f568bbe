"""From a prompt or a conversation to a model's text."""

from collections.abc import Collection, Iterator, Sequence

import torch

from nanotrain.common import UserError, console
from nanotrain.data import Template, Tokenizer
from nanotrain.data.fields import Conversation
from nanotrain.data.turns import Message, as_text
from nanotrain.formats import model_folder, pretrained
from nanotrain.inference.sampling import Sampler, generate
from nanotrain.model import Decoder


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
    if ids[: len(begin)] != begin:
        ids = begin + ids
    return ids or [tokenizer.end]


def continuation(
    model: Decoder, tokenizer: Tokenizer, prompt: list[int], most: int, stop: Collection[int], sampler: Sampler
) -> Iterator[str]:
    return tokenizer.decode_stream(prompt, generate(model, prompt, most, stop, sampler, tokenizer.size))


class Generator:
    """A model that is prompted as it was trained. Its weights are read when they are first needed."""

    def __init__(
        self, start: pretrained.Pretrained, device: torch.device, dtype: torch.dtype, template: str, parse_special: bool
    ) -> None:
        self.start, self.device, self.dtype, self.parse_special = start, device, dtype, parse_special
        if template == "auto":
            template = start.notes.template or ("chat" if start.tokenizer.chat_template else "none")
        self.template = None if template == "none" else start.template(template, None, parse_special)
        self._model: Decoder | None = None

    def load(self) -> Decoder:
        self._model = self._model or self.start.load(self.device, model_folder.Storage(self.dtype))
        return self._model

    def ids(self, messages: Sequence[Message]) -> list[int]:
        return prompt_ids(self.start.tokenizer, self.template, messages, self.parse_special)

    def stream(self, messages: Sequence[Message], max_new_tokens: int, sampler: Sampler) -> Iterator[str]:
        prompt, limit = self.ids(messages), self.start.spec.max_length
        most = min(max_new_tokens, limit - len(prompt))
        if most < 1:
            raise UserError(f"the prompt has {len(prompt):,} tokens, and the model takes {limit:,}. Shorten it.")
        if most < max_new_tokens:
            console.note(f"the model's length of {limit:,} leaves room for {most:,} new tokens")
        stop = self.start.stop_tokens(self.template)
        return continuation(self.load(), self.start.tokenizer, prompt, most, stop, sampler)
