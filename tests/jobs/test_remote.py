"""generate --data with a model behind an API: ours, llama.cpp's, and one that throttles, fails and hangs."""

import contextlib
import csv
import json
import shutil
import socket
import subprocess
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from commands import refused, run, sentences, summary, write_rows
from serving import serving

import nanotrain
from nanotrain.jobs import remote
from nanotrain.run import stored_rows

KEY = "sk-do-not-write-this"


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Moody(BaseHTTPRequestHandler):
    """A prompt names what happens to it."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][-1]["content"]
        if "logprobs" in body or "max_tokens" in body:
            return self.reply(
                400, {"error": {"message": "no logprobs" if "logprobs" in body else "use max_completion_tokens"}}
            )
        server.asked[text] += 1
        is_first, mood = server.asked[text] == 1, text.split()[0] if server.is_moody else ""
        if self.headers["Authorization"] != f"Bearer {KEY}" or mood == "locked":
            return self.reply(401, {"error": {"message": f"wrong key: {self.headers['Authorization']}"}})
        if mood == "hang" and is_first:
            return time.sleep(1.5)
        if mood == "fail" or (mood == "throttle" and is_first):
            return self.reply(500 if mood == "fail" else 429, {"error": {"message": f"not for {KEY}"}})
        with server.counting:
            server.running += 1
            server.most = max(server.most, server.running)
        time.sleep(0.02)
        with server.counting:
            server.running -= 1
        choice = {
            "message": {"content": None if mood == "empty" else f"- {text}"},
            "finish_reason": "length" if mood == "cut" else "stop",
        }
        return self.reply(
            200, {"choices": [] if mood == "odd" else [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
        )

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def moody(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Moody) as server:
        vars(server).update(asked=Counter(), is_moody=True, counting=threading.Lock(), running=0, most=0)
        server.flags = ["--model", f"http://127.0.0.1:{server.server_port}/v1", "--api-model", "m", "--api-timeout", 1]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_rows_that_fail_are_named_and_only_they_are_asked_again(moody, tmp_path, capsys):
    texts = [*(f"good {n}" for n in range(12)), "good 0", "throttle", "hang", "fail", "cut", "empty", "odd", " "]
    data, out = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts]), tmp_path / "b.jsonl"
    flags = [*moody.flags, "--api-concurrency", 3, "--max-new-tokens", 9, "--data", data, "--out", out]
    run("generate", *flags)
    printed = capsys.readouterr().err
    assert [row["prediction"] for row in read(out)] == [f"- {text}" for text in texts[:15]] + [None] * 5
    assert all(f"a.jsonl, line {line}:" in printed for line in range(16, 21)) and KEY not in printed
    assert "Used 51 tokens of prompts and 34 of answers" in printed and 1 < moody.most <= 3
    moody.asked.clear()
    moody.is_moody = False
    run("generate", *flags, "--overwrite")
    assert moody.asked == Counter(["fail", "cut", "empty", "odd"]) and read(out)[15]["prediction"] == "- fail"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "b.jsonl"]


@pytest.mark.parametrize("mood,words", [("locked", "OPENAI_API_KEY"), ("fail", "16 rows in a row")])
def test_a_job_that_stops_has_kept_each_finished_row(moody, tmp_path, capsys, mood, words):
    texts = [f"good {n}" for n in range(5)] + [f"{mood} {n}" for n in range(30)]
    data, out = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in texts]), tmp_path / "b.jsonl"
    flags = [*moody.flags, "--api-concurrency", 1, "--data", data, "--out", out]
    message = refused(capsys, "generate", *flags)
    assert words in message and KEY not in message and not out.exists() and not moody.asked[f"{mood} 20"]
    with out.with_name(out.name + remote.JOURNAL).open("a") as journal:
        journal.write('["half a li')
    moody.is_moody = False
    run("generate", *flags)
    assert [moody.asked[text] for text in texts[:5]] == [1] * 5 and len(read(out)) == 35


def test_a_server_that_ignores_the_choices_gives_no_label(moody, saved, tmp_path, capsys):
    flags = ["--data", saved("a.txt", "good\n"), "--choices", saved("c.txt", "a\nb\n"), "--out", tmp_path / "b.csv"]
    assert "no row got an answer" in refused(capsys, "generate", *moody.flags, *flags)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("kind", ["text", "messages"])
def test_the_file_trains_as_it_is(moody, base_model, tmp_path, suffix, kind):
    texts = ["=good 1", "good 2", "cut", "good 3"]
    rows = [{"id": 1, kind: text if kind == "text" else [{"role": "user", "content": text}]} for text in texts]
    run("generate", *moody.flags, "--data", write_rows(tmp_path / "a.jsonl", rows), "--out", tmp_path / f"b{suffix}")
    clean = write_rows(
        tmp_path / "c.jsonl", [{"prompt": text, "response": f"- {text}"} for text in texts if text != "cut"]
    )
    for name, data in (("own", tmp_path / f"b{suffix}"), ("clean", clean)):
        run(
            "finetune",
            "--model",
            base_model,
            "--template",
            "instruction",
            "--data",
            data,
            "--steps",
            1,
            "--out",
            tmp_path / name,
        )
    own, clean = (stored_rows.ROWS.read(tmp_path / name)["0.tokens"].tolist() for name in ("own", "clean"))
    assert own == clean and summary(tmp_path / "own")["rows_dropped"] == 1


def check_forms(address, tmp_path, saved, labels):
    flags = ["--model", address, "--api-model", "m", "--data", saved("a.txt", "\n".join(sentences(5))), "--overwrite"]
    run("generate", *flags, "--choices", saved("c.txt", "\n".join(labels)), "--out", tmp_path / "b.csv")
    with (tmp_path / "b.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert all(row["prediction"] in labels and 0 <= float(row["confidence"]) <= 1 for row in rows) and len(rows) == 5
    return flags, rows


def test_our_own_server_gives_a_classifiers_labels_and_confidences(base_model, tmp_path, saved):
    rows = [{"prompt": text, "response": "pet" if "cat" in text else "other"} for text in sentences(40, 1)]
    model = nanotrain.finetune(rows, model=base_model, classify=True, steps=3, out=tmp_path / "run")
    expected = nanotrain.load(model).answer_all(sentences(5))
    with serving(tmp_path / "log", "--model", model.out) as address:
        flags, chosen = check_forms(address, tmp_path, saved, ["pet", "other"])
        run("generate", *flags, "--out", tmp_path / "b.jsonl")
    for found in (chosen, read(tmp_path / "b.jsonl")):
        assert [row["prediction"] for row in found] == [answer.text for answer in expected]
        assert [float(row["confidence"]) for row in found] == pytest.approx([x.confidence for x in expected], abs=2e-3)


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
def test_the_server_of_llama_cpp(finetuning, tmp_path, saved):
    run("finetune", *finetuning, "--template", "chatml", "--out", tmp_path / "run")
    gguf = nanotrain.export(tmp_path / "run", gguf=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        "llama-server",
        "-m",
        gguf,
        "--jinja",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-t",
        "1",
        "-c",
        "1024",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health").is_success:
                        break
                time.sleep(0.05)
            flags, _ = check_forms(f"http://127.0.0.1:{port}/v1", tmp_path, saved, ["pet", "old colour"])
            schema = saved(
                "s.json", json.dumps({"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 1})
            )
            run("generate", *flags, "--schema", schema, "--out", tmp_path / "b.jsonl")
        finally:
            server.kill()
    assert all(json.loads(row["prediction"]) in ([True], [False]) for row in read(tmp_path / "b.jsonl"))


def test_a_prediction_stands_in_only_for_a_missing_label_and_only_in_training(base_model, saved, tmp_path, capsys):
    flags = ["--model", base_model, "--template", "instruction"]
    data = ["--data", saved("a.csv", "text,label,prediction,confidence\nA,true one,guess,0.5\nB,,filled in,0.5\n")]
    assert "could each be the response" in refused(capsys, "finetune", *flags, *data, "--dry-run")
    data += ["--prompt-column", "text", "--response-column", "label"]
    run("finetune", *flags, *data, "--dry-run")
    printed = "".join(capsys.readouterr())
    assert "[[true one" in printed and "[[filled in" in printed and "guess" not in printed
    run("evaluate", *flags, *data, "--answers", "--max-new-tokens", 1, "--json")
    assert json.loads(capsys.readouterr().out)["compared_rows"] == 1
