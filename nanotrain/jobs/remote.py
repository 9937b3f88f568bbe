"""generate --data with a model behind an OpenAI-compatible address.

Each good reply goes into a journal as it arrives, and the file of answers is written from that. So neither a kill nor a
second try for failed rows pays for a row again."""

import asyncio
import contextlib
import functools
import json
import math
import os
import re
from collections import Counter
from pathlib import Path
from typing import IO, Any

import jsonschema
import openai
import referencing

from nanotrain.common import UserError, console, files
from nanotrain.config.settings import Generate
from nanotrain.data import Tally, prompts
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.chat.thoughts import without_reasoning
from nanotrain.data.read.folders import ALL
from nanotrain.data.sources import find_sources
from nanotrain.formats import answer_files
from nanotrain.inference.answers import Answer
from nanotrain.jobs import answering, prompting
from nanotrain.run import audit

JOURNAL = ".nanotrain-replies"
_RETRIES, _MOST_FAILURES_IN_A_ROW = 5, 16
_OUTAGES = (openai.APIConnectionError, openai.RateLimitError, openai.InternalServerError, TimeoutError)
_BAD_REPLIES = (ValueError, TypeError, LookupError, AttributeError, RecursionError, jsonschema.ValidationError)
_FAILED = ("content_filter", "tool_calls", "abort", "error")  # finish reasons
_FENCED = re.compile(r"\A```\w*\n(.*)\n```\Z", re.DOTALL)
_FATAL = {401: "Check OPENAI_API_KEY", 402: "Check the account's credit", 404: "Check --model and --api-model"}


def _problem(prompt: Conversation | UserError) -> str | None:
    if isinstance(prompt, UserError):
        return str(prompt)
    if prompt.tools or any(message["role"] == "tool" or "tool_calls" in message for message in prompt.messages):
        return f"{prompt.where}: tools are not sent to an API."
    return f"{prompt.where}: the prompt is empty." if prompt.is_empty else None


def _schema(settings: Generate, choices: tuple[str, ...]) -> dict[str, Any] | None:
    """Choices are an enum in an object, since some servers take no other root."""
    if choices:
        answer = {"answer": {"type": "string", "enum": list(choices)}}
        return {"type": "object", "properties": answer, "required": ["answer"], "additionalProperties": False}
    schema = files.read_json(Path(settings.schema)) if settings.schema else None
    try:
        jsonschema.validators.validator_for(schema or {}).check_schema(schema or {})
    except jsonschema.SchemaError as error:
        raise UserError(f"{settings.schema} is no JSON Schema: {error.message:.200}. Repair it.") from None
    return schema


class _Remote:
    def __init__(self, settings: Generate, choices: tuple[str, ...]) -> None:
        self._settings, self._choices, self._schema = settings, choices, _schema(settings, choices)
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError("OPENAI_API_KEY holds a character that no key has. Set it again.")
        self._timeout = settings.api_timeout or 120
        self.client = openai.AsyncOpenAI(
            base_url=settings.model, api_key=self._key or "none", max_retries=_RETRIES, timeout=self._timeout
        )
        self._places, self._repeats = asyncio.Semaphore(settings.api_concurrency or 8), Counter[str]()
        self._optional: dict[str, Any] = {"logprobs": True}
        self._optional |= {"max_tokens": settings.max_new_tokens} if settings.max_new_tokens else {}
        self._optional |= {} if settings.temperature else {"temperature": 0}
        self.replies: dict[str, list[Any]] = {}  # a text and its confidence, by the request's fingerprint
        self.used, self.failures, self._in_a_row = Counter[str](), 0, 0

    def _request(self, prompt: Conversation) -> tuple[str, dict[str, Any]]:
        settings, texts = self._settings, (filter(None, (m["content"], m.get("context"))) for m in prompt.messages)
        messages = [{"role": m["role"], "content": "\n\n".join(x)} for m, x in zip(prompt.messages, texts, strict=True)]
        request: dict[str, Any] = {"model": settings.api_model, "messages": messages}
        if self._schema is not None:
            form = {"name": "answer", "schema": self._schema, "strict": bool(self._choices)}
            request["response_format"] = {"type": "json_schema", "json_schema": form}
        repeat = 0
        if settings.temperature:
            self._repeats[key := files.fingerprint(messages)] += 1
            repeat = self._repeats[key]
            request |= {"temperature": settings.temperature, "top_p": settings.top_p}
            request |= {} if settings.seed is None else {"seed": settings.seed + repeat}
            request |= {"extra_body": {"top_k": settings.top_k}} if settings.top_k else {}
        return files.fingerprint([settings.model, request, repeat]), request

    async def _response(self, request: dict[str, Any]) -> Any:
        """Some models refuse parameters that the user never asked for. Those are left out, or get their newer name."""
        while True:
            sent = dict(self._optional)
            try:
                async with asyncio.timeout(self._timeout * (_RETRIES + 1) + 300):  # a reply may trickle for ever
                    return await self.client.chat.completions.create(**request, **sent)
            except openai.BadRequestError as error:
                if "max_tokens" in sent and "max_completion_tokens" in error.message:
                    sent["max_completion_tokens"] = sent.pop("max_tokens")
                elif refused := next(
                    (x for x in ("logprobs", "temperature") if x in sent and x in error.message), None
                ):
                    del sent[refused]
                else:
                    raise
                self._optional = sent

    def _checked(self, response: Any) -> list[Any]:
        """Raises ValueError for a reply that must not become a label."""
        for name in ("prompt_tokens", "completion_tokens"):
            self.used[name] += getattr(response.usage, name, 0) or 0
        choice = response.choices[0]
        if choice.finish_reason == "length":
            raise ValueError("the answer is cut off. Raise --max-new-tokens")
        if choice.finish_reason in _FAILED or not (text := without_reasoning(choice.message.content or "")):
            raise ValueError(f"the reply has no answer, and ended with {choice.finish_reason}")
        if self._schema is not None:
            text = _FENCED.sub(r"\1", text)
            jsonschema.validate(value := json.loads(text), self._schema, registry=referencing.Registry())
            text = value["answer"] if self._choices else text
        confidence = getattr(choice, "confidence", None)
        with contextlib.suppress(AttributeError, TypeError):  # the answer is good without
            if confidence is None and choice.logprobs.content:
                confidence = float(f"{math.exp(sum(token.logprob for token in choice.logprobs.content)):.4g}")
        return [text, confidence]

    async def _ask(self, key: str, request: dict[str, Any], journal: IO[str]) -> str | None:
        """Returns what went wrong."""
        async with self._places:
            try:
                self.replies[key] = self._checked(await self._response(request))
            except (*_OUTAGES, openai.APIError, *_BAD_REPLIES) as error:
                said = str(getattr(error, "message", error)).replace(self._key or "\0", "[the key]") or "no reply came"
                said = f"the reply is not valid JSON ({said})" if isinstance(error, json.JSONDecodeError) else said
                self._in_a_row += isinstance(error, _OUTAGES) or not self.replies
                cure = _FATAL.get(getattr(error, "status_code", 0))
                if cure or self._in_a_row >= _MOST_FAILURES_IN_A_ROW:
                    cure = cure or f"That is {self._in_a_row} rows in a row"
                    raise UserError(f"the API failed: {said:.400}. {cure}. Finished rows are kept.") from None
                return f"{said:.300}"
        self._in_a_row = 0
        print(json.dumps([key, *self.replies[key]]), file=journal, flush=True)
        return None

    async def answer(self, block: list[prompts.Question], journal: IO[str], progress: Any) -> list[Answer]:
        asked: dict[str, asyncio.Task[str | None]] = {}

        async def one(prompt: Conversation | UserError) -> Answer:
            if (problem := _problem(prompt)) or isinstance(prompt, UserError):
                return Answer(None, problem=problem)
            key, request = self._request(prompt)
            if key not in self.replies and key not in asked:
                asked[key] = asyncio.create_task(self._ask(key, request, journal))
            problem = await asked[key] if key in asked else None
            progress(1)
            self.failures += bool(problem)
            if problem:
                return Answer(None, problem=f"{prompt.where}: {problem}")
            text, confidence = self.replies[key]
            return Answer(text, False, confidence, confidence)

        return await asyncio.gather(*(one(question.prompt) for question in block))


def answer_file(settings: Generate) -> None:
    out, tally, columns = Path(settings.out or ""), Tally(), prompting.columns_of(settings)
    choices = prompting.choices_in(settings.choices) if settings.choices and settings.choices != "none" else ()
    sources, remote = find_sources(settings.data, settings.encoding, columns, ALL), _Remote(settings, choices)
    answer_files.check_place(out, prompting.files_read(sources, settings.choices), settings.overwrite)
    questions = answering.TwoReadings(functools.partial(prompts.prompts_of, sources, columns, settings.system))
    header, problems = answer_files.Header(answering.added_columns(bool(choices))), answering.Problems()
    count, _ = answering.survey(questions.first(tally), _problem, header, is_quiet=True)
    audit.show_tally(tally)
    path, new = out.with_name(out.name + JOURNAL), answer_files.Progress(answer_files.NOT_RESUMED, 0)
    with (
        answer_files.writing(out, header.names, new, settings.overwrite) as file,
        path.open("a+", encoding="ascii", errors="replace") as journal,
        asyncio.Runner() as runner,
        console.Meter("Answering", count, 0) as meter,
    ):
        journal.seek(0)
        for line in journal:
            with contextlib.suppress(ValueError):  # a kill may have cut the last
                key, *reply = json.loads(line)
                remote.replies[key] = reply
        print(file=journal, flush=True)
        try:
            for block in questions.second():
                answers = runner.run(remote.answer(block, journal, meter.update))
                os.fsync(journal.fileno())
                for answer in answers:
                    problems.add(answer.problem)
                added = (answering.added_values(answer, bool(choices)) for answer in answers)
                file.append([question.row.as_given() | more for question, more in zip(block, added, strict=True)])
        finally:
            console.say(
                "Used {prompt_tokens:,} tokens of prompts and {completion_tokens:,} of answers".format_map(remote.used)
            )
        if problems.count == count:
            raise UserError("no row got an answer, for the reasons above.")
    problems.summarize()
    console.say(f"Wrote {count:,} rows to {out}")
    if remote.failures:
        return console.note(f"the same command with --overwrite asks only for the {remote.failures:,} that failed")
    return path.unlink()
