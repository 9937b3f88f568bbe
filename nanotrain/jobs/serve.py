"""Listens, loads a model, and turns each request into completions, prompted as the model was trained."""

import contextlib
import functools
import importlib.util
import ipaddress
import os
import random
import socket
import threading
from typing import Any

from nanotrain.common import UserError, console
from nanotrain.config.settings import Generate, Serve
from nanotrain.data import schemas
from nanotrain.data.chat.fields import Conversation
from nanotrain.inference.generator import Generator, prompt_ids
from nanotrain.inference.guides import LabelGuide
from nanotrain.inference.sampling import Completion, Sampler
from nanotrain.jobs import generate, prompting
from nanotrain.server.protocol import MOST_SEQUENCES, Body, ChatBody, Refusal, TextBody
from nanotrain.server.sequences import Worker


def _listening(settings: Serve, key: str | None) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if not key and not ipaddress.ip_address(address[0]).is_loopback:
            raise UserError(f"other machines may reach {settings.host}. Add --api-key, or leave --host out.")
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"cannot listen on {settings.host}:{settings.port}: {error}. Change --host or --port."
        ) from None


def _chat_ids(generator: Generator, flags: Generate, messages: list[dict[str, str]]) -> list[int]:
    if not generator.template:
        raise UserError("this model just continues text. Use /v1/completions, or serve it with a --template.")
    conversation = generate.conversation_of(generator, messages, flags, "messages")
    if messages[-1]["role"] != "user" or not messages[-1]["content"].strip():
        raise UserError("the last of the messages must be the user's, and have some text.")
    return generator.ids(conversation)


def _text_ids(generator: Generator, prompt: str | list[int]) -> list[int]:
    """Such a prompt is formatted already, so its special tokens count."""
    tokenizer = generator.start.tokenizer
    if isinstance(prompt, str):
        return prompt_ids(tokenizer, None, Conversation([{"role": "user", "content": prompt}]), parse_special=True)
    if not prompt or max(prompt) >= tokenizer.size:
        raise UserError(f"a prompt needs one or more token ids, all below {tokenizer.size:,}.")
    return prompt


def _guide(generator: Generator, schema: dict[str, Any]) -> prompting.Guides:
    """A model that knows only labels cannot write JSON. It can choose within an enum, which is then wrapped."""
    if not generator.confidence or generator.start.info.schema:
        return prompting.schema_guide(generator, schema)
    key, texts = schemas.only_enum(schema) or ("", [])
    if not texts or not set(texts) <= set(generator.start.info.labels):
        raise UserError("this model answers with labels, so a schema must be one property with an enum of those.")
    return functools.partial(LabelGuide, generator.choices(texts), key)


def _completions(
    generator: Generator, flags: Generate, usual_guide: prompting.Guides | None, body: Body
) -> list[Completion]:
    start, limit = generator.start, generator.start.spec.max_length
    guide = None if body.schema is None else _guide(generator, body.schema)
    if isinstance(body, ChatBody):
        prompts = [_chat_ids(generator, flags, [message.plain() for message in body.messages])]
        guide, top = guide or usual_guide, body.top_logprobs
    else:
        assert isinstance(body, TextBody)
        if len(body.prompts) * body.n > MOST_SEQUENCES:
            raise UserError(f"the prompts times n may be at most {MOST_SEQUENCES}.")
        prompts, top = [_text_ids(generator, prompt) for prompt in body.prompts], body.logprobs or 0
    if body.logprobs is not None and body.logprobs is not False:
        generator.grammars.bytes_of(0)  # a tokenizer that cannot spell its tokens fails this request alone
    longest, needed = max(map(len, prompts)), 1 if body.max_tokens is None else body.max_tokens
    if longest + needed > limit:
        problem = f"the model takes {limit:,} tokens, and the prompt has {longest:,}, with {needed:,} more to write."
        raise Refusal(problem, code="context_length_exceeded")
    most = min(prompting.max_new_tokens(flags, start), limit - longest) if body.max_tokens is None else needed
    seed = random.getrandbits(62) if body.seed is None else body.seed
    sampler, stop = Sampler(body.temperature, body.top_k, body.top_p, seed), start.stop_tokens(generator.template)
    return [
        Completion(prompt, most, stop, sampler, repeat, guide() if guide else None, top)
        for prompt in prompts
        for repeat in range(body.n)
    ]


def run(settings: Serve) -> None:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise UserError('serve needs a web server. Install it with pip install "nanotrain[serve]".')
    import uvicorn

    from nanotrain.server.app import App

    key = settings.api_key or os.environ.get("NANOTRAIN_API_KEY")
    flags = Generate(**{name: value for name, value in vars(settings).items() if name in Generate.flags()})
    with _listening(settings, key) as listener:
        generator, examples = generate.generator_for(flags), []
        generate.system_for(generator, flags)  # it refuses what has no place, before the weights are read
        completions = functools.partial(_completions, generator, flags, prompting.guide_of(flags, generator))
        with contextlib.suppress(UserError):
            examples = [_chat_ids(generator, flags, [{"role": "user", "content": text}]) for text in ("a", "?")]
        generator.load()
        worker = Worker(generator, examples)
        config = uvicorn.Config(App(generator, worker, completions, key), log_level="error", lifespan="off", ws="none")
        threading.Thread(target=uvicorn.Server(config).run, args=([listener],), daemon=True).start()
        host, port = listener.getsockname()[:2]
        console.say(f"Serving {settings.model} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        worker.run()  # on this thread, which has torch's own and gets Ctrl-C
