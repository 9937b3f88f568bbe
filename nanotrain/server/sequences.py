"""One choice of a response, from its logits to its JSON, and the loop that runs all of them in the one engine."""

import itertools
import queue
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from nanotrain.common import UserError, console
from nanotrain.data import Example, Group, packing
from nanotrain.inference.answers import answer_of
from nanotrain.inference.engine import Branch, Continuation, Engine
from nanotrain.inference.generator import Generator, shown
from nanotrain.inference.sampling import Completion, Decision
from nanotrain.server.protocol import Body, ChatBody, Refusal, TextBody

Json = dict[str, Any]
_LOGITS_AT_ONCE = 128  # rows
# Seconds that an idle engine waits for a further request, and in all. Else a pass and the web server vie for the cores.
_LINGER, _MOST_LINGER = 0.003, 0.05


@torch.inference_mode()
def _prompt_decisions(generator: Generator, prompt: list[int], top: int) -> list[Decision]:
    """For each token but the first."""
    model, found = generator.load(), list[Decision]()
    batch = packing.collate([Group.of(Example(np.array(prompt), np.ones(len(prompt), bool)))], False)
    for chunk in model(batch.to(model.device)).split(_LOGITS_AT_ONCE):
        for logits in model.lm_head.logits(chunk.float())[:, : generator.start.tokenizer.size].cpu().numpy():
            found.append(Decision.of(logits, prompt[len(found) + 1], top))
    return found


class Choice:
    """A request for the engine. It sends what is new after each pass if the body asks for a stream, and else once."""

    branches = False

    def __init__(
        self,
        generator: Generator,
        body: Body,
        index: int,
        completion: Completion,
        send: Callable[[Json | Refusal], Any],
    ) -> None:
        self.generator, self.body, self.index, self.completion, self.send = generator, body, index, completion, send
        self.prompt, self.most_tokens, self.is_done = completion.prompt, completion.most_tokens, False
        self.only = completion.only
        self._stops = [body.stop] if isinstance(body.stop, str) else body.stop
        self._fed, is_plain = deque[int | None](), bool(completion.guide) or isinstance(body, TextBody)
        tokens: Any = iter(self._fed.popleft, None)
        self._pieces, self._is_first = shown(generator.start.tokenizer, self.prompt, tokens, is_plain), True
        self._text, self._offset = "", 0  # what is not yet sent, and the length of the tokens that were
        self.token_count = self._sent_tokens = 0

    def advance(self, branch: Branch, logits: Tensor) -> list[Continuation]:
        try:
            going_on = self.completion.advance(branch, logits) if self.most_tokens else []
        except UserError as error:
            self.fail(Refusal(str(error)))
            return []
        for token in self.completion.tokens[self.token_count :]:
            self._fed.append(token)
            self._text, self.token_count = self._text + next(self._pieces), self.token_count + 1
            if any(stop in self._text for stop in self._stops):
                break
        if not going_on:
            self._fed.append(None)
            self._text += "".join(self._pieces)
        ends = [self._text.index(stop) for stop in self._stops if stop in self._text]
        self.is_done = bool(ends) or not going_on
        if self.completion.guide and self.completion.guide.rewrites and not ends:
            if self.is_done:
                self._text = answer_of(self.generator, self.completion).text or ""
                self._send(len(self._text), "length" if self.completion.is_cut else "stop")
        elif self.is_done:
            self._send(min(ends, default=len(self._text)), "length" if self.completion.is_cut and not ends else "stop")
        elif self.body.stream:  # the end of the text may be the start of a stop
            self._send(max(0, len(self._text) + 1 - max(map(len, self._stops), default=1)), None)
        return [] if self.is_done else going_on

    def fail(self, refusal: Refusal) -> None:
        self.is_done = True
        self.send(refusal)

    def _send(self, length: int, finish_reason: str | None) -> None:
        body, completion = self.body, self.completion
        text, self._text = self._text[:length], self._text[length:]
        tokens = completion.tokens[self._sent_tokens : self.token_count]
        decisions: list[Any] = completion.decisions[self._sent_tokens :]
        choice: Json = {"index": self.index, "finish_reason": finish_reason, "logprobs": None}
        if isinstance(body, ChatBody):
            message = {"role": "assistant"} if self._is_first else {}
            choice["delta" if body.stream else "message"] = message | {"content": text}
            choice["logprobs"] = (
                {"content": self._entries(tokens, decisions, body.top_logprobs)} if body.logprobs else None
            )
        elif isinstance(body, TextBody):
            tokens += completion.end  # clients that score text count on one token after the prompt
            if body.echo and self._is_first:
                text, tokens = self.generator.start.tokenizer.decode(self.prompt) + text, self.prompt + tokens
                if body.logprobs is not None:
                    known = _prompt_decisions(self.generator, self.prompt, body.logprobs) if self.prompt[1:] else []
                    decisions = [None, *known, *decisions]
            choice["text"] = text
            choice["logprobs"] = None if body.logprobs is None else self._columns(tokens, decisions, body.logprobs)
        if finish_reason:
            choice["confidence"] = answer_of(self.generator, completion).confidence
        self._sent_tokens, self._is_first = self.token_count, False
        self.send(choice)

    def _entry(self, token: int, log_prob: float | None) -> Json:
        spelled = self.generator.grammars.bytes_of(token)
        return {"token": spelled.decode(errors="backslashreplace"), "logprob": log_prob, "bytes": list(spelled)}

    def _entries(self, tokens: Sequence[int], decisions: Sequence[Decision | None], top: int) -> list[Json]:
        entries = []
        for token, decision in zip(tokens, decisions, strict=False):
            log_prob, ids, log_probs = decision or (None, np.empty(0), np.empty(0))
            likeliest = list(map(self._entry, ids[:top].tolist(), log_probs.tolist()))
            entries.append(self._entry(token, log_prob) | {"top_logprobs": likeliest})
        return entries

    def _columns(self, tokens: Sequence[int], decisions: Sequence[Decision | None], top: int) -> Json:
        entries = self._entries(tokens, decisions, top)
        lengths = (
            sum(byte & 0xC0 != 0x80 for byte in entry["bytes"]) for entry in entries
        )  # the characters that begin
        *offsets, self._offset = itertools.accumulate(lengths, initial=self._offset)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                None
                if entry["logprob"] is None
                else {x["token"]: x["logprob"] for x in [*entry["top_logprobs"], entry]}
                for entry in entries
            ],
            "text_offset": offsets,
        }


class Worker:
    """Any thread may submit and cancel. `examples` are prompts whose common prefix stays computed."""

    def __init__(self, generator: Generator, examples: Sequence[list[int]]) -> None:
        self._generator, self._examples = generator, examples
        self._inbox, self._active = queue.SimpleQueue[tuple[bool, Sequence[Choice]]](), set[Any]()

    def submit(self, choices: Sequence[Choice]) -> None:
        self._inbox.put((True, choices))

    def cancel(self, choices: Sequence[Choice]) -> None:
        self._inbox.put((False, [choice for choice in choices if not choice.is_done]))

    def _work(self) -> NoReturn:
        engine = Engine(self._generator.load(), self._generator.start.tokenizer.size)
        engine.hold_common_prefix(self._examples)
        until = 0.0
        while True:
            linger = _LINGER * (time.monotonic() < until)
            try:  # with a timeout, or Windows would not see Ctrl-C
                is_new, choices = self._inbox.get(timeout=linger if engine.is_busy else 0.5)
            except queue.Empty:
                self._active.difference_update(engine.step() if engine.is_busy else ())
                until = 0.0
                continue
            until = until if engine.is_busy else time.monotonic() + _MOST_LINGER
            for choice in choices:
                (engine.submit if is_new else engine.cancel)(choice)
                (self._active.add if is_new else self._active.discard)(choice)

    def run(self) -> NoReturn:
        """A pass that fails, as for want of memory, fails its requests, and the next get a new engine."""
        while True:
            try:
                self._work()
            except Exception as error:
                if not self._active:
                    raise
                console.say(traceback.format_exc())
                while self._active:
                    self._active.pop().fail(Refusal(f"the model failed on this batch: {type(error).__name__}.", 500))
