"""The server, through OpenAI's own client and through plain HTTP."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import jsonschema
import openai
import pytest
import torch
import transformers
from commands import refused, sentences
from serving import serving

import nanotrain
from nanotrain.inference.engine import Engine
from nanotrain.server import app

PROMPTING = {"template": "instruction", "system": "Be brief.", "prompt_format": "On: {text}", "precision": "fp32"}
ASKED = [{"role": "user", "content": "The cat"}]


@pytest.fixture(scope="module")
def address(base_model, tmp_path_factory):
    flags = [word for name, value in PROMPTING.items() for word in (f"--{name}", value)]
    log = tmp_path_factory.mktemp("serve") / "log"
    with serving(log, "--model", base_model, *flags) as found:
        yield found
    assert "Traceback" not in log.read_text()


@pytest.fixture
def client(address):
    return openai.OpenAI(base_url=address, api_key="none", max_retries=0)


def test_chats_at_once_equal_the_commands_answers(client, base_model):
    prompts, (model,) = sentences(12), client.models.list()
    expected = nanotrain.load(base_model, **PROMPTING).answer_all(prompts, max_new_tokens=9)

    def ask(text):
        return client.chat.completions.create(
            model=model.id, messages=[{"role": "user", "content": text}], max_tokens=9
        )

    for response, answer in zip(ThreadPoolExecutor(12).map(ask, prompts), expected, strict=True):
        (choice,), usage = response.choices, response.usage
        assert (choice.message.content, choice.confidence) == (answer.text, pytest.approx(answer.confidence, rel=2e-3))
        assert (choice.finish_reason == "length") == (usage.completion_tokens == 9)
    assert client.chat.completions.create(model="x", messages=[*ASKED, choice.message, *ASKED], max_tokens=1).choices


def test_a_stream_has_the_same_choices_and_never_shows_a_stop(client):
    options = {"model": "x", "messages": ASKED, "max_tokens": 30, "temperature": 1, "seed": 3, "n": 3, "logprobs": True}
    texts = [choice.message.content for choice in client.chat.completions.create(**options).choices]
    stop = max(texts, key=len)[7:12]
    whole = client.chat.completions.create(**options, stop=[stop, "never"], top_logprobs=2)
    assert len(set(texts)) == 3 and [c.message.content for c in whole.choices] == [t.split(stop)[0] for t in texts]
    *chunks, last = client.chat.completions.create(
        **options, stop=stop, top_logprobs=2, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage == whole.usage and len(chunks) > 6
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        entries = [(entry.token, pytest.approx(entry.logprob, abs=1e-4)) for x in parts for entry in x.logprobs.content]
        assert entries == [(entry.token, entry.logprob) for entry in choice.logprobs.content]
        assert bytes(b for entry in choice.logprobs.content for b in entry.bytes).startswith(
            choice.message.content.encode()
        )
        assert parts[-1].finish_reason == choice.finish_reason


def test_echoed_log_probabilities_are_those_of_transformers(client, base_model):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(base_model, dtype=torch.float64)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_model)
    prompts = [*tokenizer([*sentences(3), " ".join(sentences(9))]).input_ids, [5]]
    for most in (0, 1):
        response = client.completions.create(model="x", prompt=prompts, echo=True, logprobs=1, max_tokens=most)
        for ids, choice in zip(prompts, response.choices, strict=True):
            log_probs, found = theirs(torch.tensor([ids])).logits[0].log_softmax(1), choice.logprobs
            assert choice.text.startswith(tokenizer.decode(ids)) and len(found.tokens) == len(ids) + most
            expected = [*log_probs[range(len(ids) - 1), ids[1:]].tolist(), log_probs[-1].max().item()]
            assert found.token_logprobs == [
                None,
                *(pytest.approx(x, abs=1e-4) for x in expected[: len(ids) - 1 + most]),
            ]
            best = [max(top.values()) for top in found.top_logprobs[1:]]
            assert best == pytest.approx(log_probs.max(1).values[: len(best)].tolist(), abs=1e-4)


def test_a_response_format(client):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    (choice,) = client.chat.completions.create(model="x", messages=ASKED, response_format=form).choices
    jsonschema.validate(json.loads(choice.message.content), schema)
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize(
    "path,body,status,words",
    [
        ("chat/completions", {"frequency_penalty": 1}, 400, "frequency_penalty"),
        ("chat/completions", {"tools": [{"type": "function"}]}, 400, "tools"),
        ("chat/completions", {"min_p": 0.1}, 400, "min_p"),
        ("chat/completions", {"n": 0}, 400, "$.n"),
        ("chat/completions", {"max_tokens": 256}, 400, "context_length_exceeded"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": "cat " * 5000}]},
            400,
            "context_length_exceeded",
        ),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ("chat/completions", {"messages": [{"role": "system", "content": "A"}]}, 400, "the user's"),
        (
            "chat/completions",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            400,
            "not",
        ),
        ("completions", b'{"prompt": [300]}', 400, "below 300"),
        ("completions", b'{"prompt": [[]]}', 400, "one or more"),
        ("completions", b'{"prompt": "\\ud800"}', 400, "cannot take"),
        ("completions", b'{"prompt": "\xff"}', 400, "cannot take"),
        pytest.param("completions", b'{"a":' + b"[" * 100_000, 400, "cannot take", id="deep"),
        pytest.param("completions", b" " * (2 << 20), 413, "bytes", id="large"),
        ("embeddings", {}, 404, "/v1/completions"),
    ],
)
def test_what_cannot_be_honoured_is_refused(address, path, body, status, words):
    content = body if isinstance(body, bytes) else json.dumps({"messages": ASKED} | body)
    response = httpx.post(f"{address}/{path}", content=content)
    assert response.status_code == status and words in response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_a_web_page_gets_no_answer(address):
    assert httpx.get(address.removesuffix("v1") + "health").json() == {"status": "ok"}
    for headers in ({"Origin": "https://page.example"}, {"Origin": "null"}, {"Host": "page.example:8000"}):
        assert httpx.post(f"{address}/chat/completions", json={"messages": ASKED}, headers=headers).status_code == 403


def test_another_address_needs_a_key_and_a_taken_port_is_named(base_model, address, capsys):
    assert "--api-key" in refused(capsys, "serve", "--model", base_model, "--host", "0.0.0.0")
    assert "Change --host or --port" in refused(
        capsys, "serve", "--model", base_model, "--port", urlsplit(address).port
    )


def fragile():
    """A pass with the token 7 fails, and one with 9 never gets anywhere."""
    step, app.MOST_WAITING = Engine.step, 4

    def changed(engine):
        firsts = {request.prompt[0] for request in engine._waiting}
        if 7 in firsts:
            raise MemoryError
        return time.sleep(0.005) or [] if 9 in firsts else step(engine)

    Engine.step = changed


def test_a_key_a_failed_pass_a_full_queue_and_clients_that_leave(base_model, tmp_path):
    with serving(tmp_path / "log", "--model", base_model, "--api-key", "secret", before=fragile) as address:

        def status(prompt, key="secret", **more):
            body = {"prompt": prompt, "max_tokens": 2, **more}
            return httpx.post(
                f"{address}/completions", json=body, headers={"Authorization": f"Bearer {key}"}
            ).status_code

        def soon(wanted):
            return any(status([5], n=4) == wanted or time.sleep(0.02) for _ in range(500))

        assert [status([5], "wrong"), status([5]), status([7]), status([5])] == [401, 200, 500, 200]
        for stream in (False, True):
            body = json.dumps({"prompt": [9], "stream": stream})
            head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\nContent-Length: "
            with socket.create_connection(("127.0.0.1", urlsplit(address).port)) as leaving:
                leaving.sendall(f"{head}{len(body)}\r\n\r\n{body}".encode())
                time.sleep(0.3)
                assert soon(429)
            assert soon(200)
    assert "secret" not in (tmp_path / "log").read_text()
