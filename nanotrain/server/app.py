"""The ASGI application: who may ask, the routes, and a response's way from the worker to its client."""

import asyncio
import contextlib
import hmac
import re
import time
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from nanotrain.common import UserError
from nanotrain.inference.generator import Generator
from nanotrain.inference.sampling import Completion
from nanotrain.server import protocol
from nanotrain.server.protocol import Body, ChatBody, Refusal, TextBody
from nanotrain.server.sequences import Choice, Json, Worker

MOST_WAITING = 512  # sequences, with those that run
_BYTES_A_TOKEN, _LEAST_BODY_BYTES = 16, 1 << 20
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)
_KINDS: dict[str, type[Body]] = {"/v1/chat/completions": ChatBody, "/v1/completions": TextBody}


def _json(content: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


class App:
    def __init__(
        self, generator: Generator, worker: Worker, completions_for: Callable[[Body], list[Completion]], key: str | None
    ) -> None:
        self._generator, self._worker, self._completions_for, self._key = generator, worker, completions_for, key
        self._model = {
            "id": generator.start.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "nanotrain",
        }
        self._most_bytes = max(_LEAST_BODY_BYTES, _BYTES_A_TOKEN * generator.start.spec.max_length)
        self._tokenizing, self._waiting = ThreadPoolExecutor(1), 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.ExitStack() as stack, contextlib.suppress(ClientDisconnect):
            try:
                response = await self._route(Request(scope, receive), stack)
            except Refusal as refusal:
                response = _json(refusal.body, refusal.status)
            await response(scope, receive, send)

    async def _route(self, request: Request, stack: contextlib.ExitStack) -> Response:
        """A page can make a browser call any address, and can point its own name at this one."""
        host, origin, path = request.headers.get("host", ""), request.headers.get("origin"), request.scope["path"]
        if (origin and origin.partition("://")[2] != host) or not (self._key or _LOOPBACK.fullmatch(host)):
            raise Refusal("this server answers no web page and, without --api-key, only to the name localhost.", 403)
        if (request.method, path) == ("GET", "/health"):
            return _json({"status": "ok"})
        given = request.headers.get("authorization", "").partition(" ")[2].encode("latin-1")
        if self._key and not hmac.compare_digest(given, self._key.encode(errors="surrogateescape")):
            raise Refusal("the API key is missing or wrong.", 401, "invalid_api_key")
        if request.method == "GET" and f"{path}/".startswith("/v1/models/"):
            return _json({"object": "list", "data": [self._model]} if path == "/v1/models" else self._model)
        if request.method != "POST" or path not in _KINDS:
            raise Refusal(f"there is GET /v1/models, and POST {' and '.join(_KINDS)}.", 405 if path in _KINDS else 404)
        content = bytearray()
        async for part in request.stream():
            content += part
            if len(content) > self._most_bytes:
                raise Refusal(f"the request has more than {self._most_bytes:,} bytes.", 413)
        return await self._complete(protocol.parsed(bytes(content), _KINDS[path]), request, stack)

    def _take_places(self, count: int, stack: contextlib.ExitStack) -> None:
        if self._waiting + count > MOST_WAITING:
            raise Refusal("the queue is full. Try again shortly.", 429, "rate_limit_exceeded")
        self._waiting += count
        stack.callback(lambda: setattr(self, "_waiting", self._waiting - count))

    async def _complete(self, body: Body, request: Request, stack: contextlib.ExitStack) -> Response:
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Any]()
        self._take_places(1, stack)
        try:
            completions = await loop.run_in_executor(self._tokenizing, self._completions_for, body)
        except (UserError, RecursionError) as error:
            raise Refusal(str(error)) from None
        self._take_places(len(completions) - 1, stack)

        def send(event: Json | Refusal) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        choices = [Choice(self._generator, body, index, each, send) for index, each in enumerate(completions)]
        self._worker.submit(choices)
        stack.callback(self._worker.cancel, choices)

        kind = "text_completion" if isinstance(body, TextBody) else "chat.completion" + ".chunk" * body.stream
        head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": self._model["id"],
        }

        async def parts() -> AsyncIterator[Json]:
            for _ in choices:
                while not isinstance(part := await events.get(), Exception) and not part["finish_reason"]:
                    yield part
                if isinstance(part, Exception):
                    raise part
                yield part

        def usage() -> Json:
            read, written = sum(len(c.prompt) for c in choices[:: body.n]), sum(c.token_count for c in choices)
            return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}

        async def stream() -> AsyncIterator[bytes]:
            try:
                async for part in parts():
                    yield _event(head | {"choices": [part]})
                yield (
                    _event(head | {"choices": []} | usage()) * bool(body.stream_options.include_usage)
                    + b"data: [DONE]\n\n"
                )
            except Refusal as refusal:
                yield _event(refusal.body)
            except ClientDisconnect:
                return

        leaving = asyncio.ensure_future(request.receive())  # all that can still come is the disconnect
        leaving.add_done_callback(lambda _: events.put_nowait(ClientDisconnect()))
        stack.callback(leaving.cancel)
        if body.stream:
            return StreamingResponse(stream(), media_type="text/event-stream")
        whole = sorted([part async for part in parts()], key=lambda part: part["index"])
        return _json(head | {"choices": whole} | usage())
