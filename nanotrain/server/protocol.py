"""The requests that are understood. Any other parameter is refused, as is a value that cannot be honoured."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

MOST_SEQUENCES = 128  # of one request: its prompts times n

Count = Annotated[int, Meta(ge=0, le=1 << 30)]
Top = Annotated[int, Meta(ge=0, le=20)]
Zero = Annotated[float, Meta(ge=0, le=0)]
Nothing = Annotated[list[Any], Meta(max_length=0)]
Stop = Annotated[str, Meta(min_length=1, max_length=1000)]


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


class _Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class _NamedSchema(_Strict):
    schema: dict[str, Any]
    name: str = ""
    description: str = ""
    strict: bool | None = None  # it always is


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class _Part(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]
    # What a client sends back with an earlier answer:
    tool_calls: Nothing | None = None
    annotations: Nothing | None = None
    refusal: None = None
    function_call: None = None
    audio: None = None
    parsed: Any = None

    def plain(self) -> dict[str, Any]:
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class Body(_Strict, kw_only=True):
    model: str = ""  # there is only one, whatever it is called
    user: str = ""
    max_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Count = 0
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_SEQUENCES)] = 1
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    response_format: _Format | None = None
    frequency_penalty: Zero = 0
    presence_penalty: Zero = 0
    logit_bias: Annotated[dict[str, Any], Meta(max_length=0)] = {}

    @property
    def schema(self) -> dict[str, Any] | None:
        form = self.response_format
        if form and (form.type == "json_schema") != bool(form.json_schema):
            raise Refusal("response_format needs a json_schema if that is its type, and only then.")
        if not form or form.type == "text":
            return None
        return form.json_schema.schema if form.json_schema else {"type": "object"}


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: Nothing = []
    tool_choice: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: tuple[Literal["text"]] = ("text",)
    store: bool = False

    def __post_init__(self) -> None:
        if self.store or (self.top_logprobs and not self.logprobs):
            raise ValueError("nothing is stored here" if self.store else "top_logprobs needs logprobs")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens


class TextBody(Body, kw_only=True):
    prompt: str | Annotated[list[str | Count | list[Count]], Meta(min_length=1)]
    logprobs: Top | None = None
    echo: bool = False
    best_of: Literal[1] = 1

    @property
    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        ids, several = (
            [x for x in self.prompt if isinstance(x, int)],
            [x for x in self.prompt if not isinstance(x, int)],
        )
        if ids and several:
            raise Refusal("prompt mixes token ids with whole prompts.")
        return several or [ids]


B = TypeVar("B", bound=Body)


def parsed(content: bytes, kind: type[B]) -> B:
    """A parameter that is null counts as left out."""
    try:
        given = msgspec.json.decode(content, type=dict)
        return msgspec.convert({name: value for name, value in given.items() if value is not None}, kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise Refusal(f"this server cannot take the request: {error!s:.300}") from None
