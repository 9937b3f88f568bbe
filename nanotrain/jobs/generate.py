"""Streams a model's continuation of a prompt, or its answer."""

import random
import sys
from collections.abc import Collection, Iterator

from nanotrain import console
from nanotrain.data.fields import Conversation, as_text
from nanotrain.data.templates import Template
from nanotrain.data.tokenizer import Tokenizer
from nanotrain.errors import UserError
from nanotrain.jobs.pretrained import Pretrained
from nanotrain.model.decoder import Decoder
from nanotrain.model.sampling import Sampler, generate
from nanotrain.settings import Generate
from nanotrain.train import hardware


def prompt_ids(
    tokenizer: Tokenizer, template: Template | None, prompt: str, system: str | None, parse_special: bool = False
) -> list[int]:
    prompt = as_text(prompt, "its text", "--prompt")
    if template:
        turns = [("system", as_text(system, "its text", "--system"))] * bool(system) + [("user", prompt)]
        parts = template.prompt(Conversation([{"role": role, "content": content} for role, content in turns]))
    else:
        parts = tokenizer.split_special(prompt) if parse_special else [prompt]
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


def run(settings: Generate) -> None:
    start, device = Pretrained(settings.model, settings.revision), hardware.choose_device(settings)
    tokenizer, choice = start.tokenizer, settings.template
    if choice == "auto":
        choice = start.notes.get("template") or ("chat" if tokenizer.chat_template else "none")
    template = None if choice == "none" else start.template(choice, None, settings.parse_special_tokens)
    if settings.system and not template:
        raise UserError(f"--system needs a template, and {settings.model} just continues text. Name a --template.")
    if not settings.temperature and (settings.top_k or settings.top_p < 1):
        raise UserError("--top-k and --top-p are for sampling. Add a --temperature above 0.")
    prompt = prompt_ids(tokenizer, template, settings.prompt, settings.system, settings.parse_special_tokens)
    most = min(settings.max_new_tokens, start.spec.max_length - len(prompt))
    if most < 1:
        raise UserError(
            f"the prompt has {len(prompt):,} tokens, and the model takes {start.spec.max_length:,}. Shorten it."
        )
    if most < settings.max_new_tokens:
        console.note(f"the model's length of {start.spec.max_length:,} leaves room for {most:,} new tokens")
    model = start.load(device, hardware.DTYPES[hardware.choose_precision(settings, device)])
    seed = random.getrandbits(62) if settings.seed is None else settings.seed
    sampler = Sampler(settings.temperature, settings.top_k, settings.top_p, seed)
    stop = {*start.end_tokens, *([template.end] if template else [])}
    for text in continuation(model, tokenizer, prompt, most, stop, sampler):
        print(console.printable(text) if sys.stdout.isatty() else text, end="", flush=True)
    print()
