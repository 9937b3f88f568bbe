"""From a prompt or a conversation to a model's text."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import torch

from nanotrain.common import UserError
from nanotrain.data import Tally, Template, Tokenizer
from nanotrain.data.chat import thoughts
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.chat.turns import as_text
from nanotrain.formats.hf import calibration, model_folder, pretrained
from nanotrain.inference.confidence import Confidence
from nanotrain.inference.guides import Choices, Grammars
from nanotrain.inference.sampling import Completion
from nanotrain.model import Decoder
from nanotrain.model.layers import Linear, linears_in
from nanotrain.model.lora import LoraLinear
from nanotrain.ops import hardware, quantized

_OPENING_TOKENS = 32  # enough to hold the opening of a thought


def prompt_ids(
    tokenizer: Tokenizer, template: Template | None, conversation: Conversation, parse_special: bool = False
) -> list[int]:
    """Without a template, only the last message counts."""
    messages = [
        m | {"content": as_text(m["content"], "its text", f"the {m['role']} prompt")} for m in conversation.messages
    ]
    text = "\n\n".join(filter(None, (messages[-1]["content"], messages[-1].get("context"))))
    if template:
        parts = template.prompt(dataclasses.replace(conversation, messages=messages))
    else:
        parts = tokenizer.split_special(text) if parse_special else [text]
    ids = [id_ for run in tokenizer.encode_parts([parts], [True])[0] for id_ in run]
    begin = template.begin if template else tokenizer.begin
    if ids[: len(begin)] != begin:
        ids = begin + ids
    return ids or [tokenizer.end]


def shown(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int], is_plain: bool = False) -> Iterator[str]:
    """A completion's text, a piece for each token and then the rest. Unless it `is_plain`, thoughts are tidied."""
    pieces = tokenizer.decode_stream(prompt, tokens)
    return pieces if is_plain else thoughts.as_shown(tokenizer.decode(prompt[-_OPENING_TOKENS:]), pieces)


def continuation(model: Decoder, tokenizer: Tokenizer, completion: Completion) -> Iterator[str]:
    tokens = completion.stream(model, tokenizer.size)
    return filter(None, shown(tokenizer, completion.prompt, tokens))


class Generator:
    """A model with its template. Its weights are read when they are first needed."""

    def __init__(
        self,
        start: pretrained.Pretrained,
        device: torch.device,
        storage: model_folder.Storage,
        template: Template | None,
        parse_special: bool,
        model: Decoder | None = None,  # if it is in memory already
    ) -> None:
        self.start, self.device, self.storage = start, device, storage
        self.template, self.parse_special = template, parse_special
        self._model = model
        if model:  # what is stored beside its first weights no longer holds
            self.confidence = None

    def load(self, rows: Iterable[calibration.Row] | None = None) -> Decoder:
        """`rows` are for fitting an int4 base."""
        if not self._model:
            self._model = self._loaded(calibration.fitted(self.storage, self.start, self.device, rows))
            hardware.keep_freed_memory()
        return self._model

    def _loaded(self, storage: model_folder.Storage) -> Decoder:
        """An adapter is merged before its base is rounded to int8. It stays apart from a base in 16 bits, which would
        round much of it away, and from an int4 base, whose errors it has learned to mend."""
        merges = storage.base_precision == "int8" and self.start.adapter
        model = self.start.load(
            self.device, dataclasses.replace(storage, base_precision="float") if merges else storage
        )
        for name, linear in linears_in(model).items() if merges else ():
            weight = linear.merged_weight() if isinstance(linear, LoraLinear) else linear.weight
            model.set_submodule(name, plain := Linear(0, linear.widths, False))
            plain.bias = linear.bias
            storage.put(model, f"{name}.weight", weight.detach(), self.device)
            del linear.weight
        if storage.base_precision in quantized.KINDS and self.device.type == "cpu":
            storage.equip_head(model)
        return model

    def ids(self, conversation: Conversation) -> list[int]:
        if self.start.tokenizer.far_exceeds(conversation.texts, self.start.spec.max_length):
            raise UserError(f"{conversation.where} has millions of characters, and cannot fit the model. Shorten it.")
        return prompt_ids(self.start.tokenizer, self.template, conversation, self.parse_special)

    def response_ids(self, text: str) -> list[int]:
        """What training would have the model write after a prompt, end token included."""
        tokenizer = self.start.tokenizer
        template = self.template or self.start.template("none", None, self.parse_special)
        question = {"role": "user", "content": "Hello"}
        spans = template.spans(Conversation([question, {"role": "assistant", "content": text}], where=text), Tally())
        (runs,) = tokenizer.encode_parts([[part for span in spans for part in span.parts]], [True])
        return [id_ for run in runs[-len(spans[-1].parts) :] for id_ in run]

    def room_after(self, prompt: list[int], needed: int = 1) -> int:
        """For new tokens."""
        limit = self.start.spec.max_length
        if len(prompt) + needed > limit:
            raise UserError(f"the prompt has {len(prompt):,} tokens, and the model takes {limit:,}. Shorten it.")
        return limit - len(prompt)

    @functools.cached_property
    def confidence(self) -> Confidence | None:
        """That of a model which was trained on labels alone."""
        return Confidence.read(self.start.folder)

    @functools.cached_property
    def labels(self) -> Choices:
        return self.choices(self.start.info.labels)

    def choices(self, texts: Sequence[str]) -> Choices:
        return Choices(texts, list(map(self.response_ids, texts)))

    @functools.cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.start.tokenizer, self.start.stop_tokens(self.template), self.start.info.schema)
