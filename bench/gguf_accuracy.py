"""A classifier's GGUF file in llama.cpp's server, beside the run's own answers: prompts, stopping and accuracy."""

import argparse
import contextlib
import csv
import json
import random
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import nanotrain
from nanotrain.data.chat.fields import Conversation
from nanotrain.formats.hf.pretrained import Pretrained
from nanotrain.inference.generator import prompt_ids

MAX_NEW_TOKENS = 32
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def llama_server(path: Path, *flags: str) -> Iterator[Callable[..., Any]]:
    """Gives a function that sends it a request."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(route: str, **body: Any) -> Any:
        data = json.dumps(body).encode() if body else None
        with _OPENER.open(f"http://127.0.0.1:{port}/{route}", data) as answer:
            return json.load(answer)

    with subprocess.Popen(["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), *flags]) as server:
        try:
            for _ in range(3000):
                assert server.poll() is None, "llama.cpp did not load the file"
                with contextlib.suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.02)
            yield ask
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("test", type=Path, help="a CSV file with a header, whose columns are the text and its label")
    parser.add_argument("files", type=Path, nargs="+", help="GGUF exports of the run")
    parser.add_argument("--rows", type=int, default=500, help="drawn at random")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    with arguments.test.open(newline="", encoding="utf-8") as file:
        texts, labels = zip(*random.Random(0).sample(list(csv.reader(file))[1:], arguments.rows), strict=True)
    start = Pretrained(arguments.run)
    template, chats = start.template("auto"), [[{"role": "user", "content": text.strip()}] for text in texts]
    ids = [prompt_ids(start.tokenizer, template, Conversation(chat).with_system(start.info.system)) for chat in chats]
    ours = nanotrain.load(arguments.run, threads=arguments.threads).generate_all(chats, max_new_tokens=MAX_NEW_TOKENS)
    right = sum((answer or "").strip() == label for answer, label in zip(ours, labels, strict=True))
    results = {"nanotrain": {"right": right}}
    for path in arguments.files:
        counts = results[path.name] = dict.fromkeys(["right", "same_answer", "same_prompt", "stopped"], 0)
        with llama_server(path, "--jinja", "-c", "2048", "-np", "1", "-t", str(arguments.threads)) as ask:
            for chat, our_ids, our_answer, label in zip(chats, ids, ours, labels, strict=True):
                prompt = ask("apply-template", messages=chat)["prompt"]
                (answer,) = ask("v1/chat/completions", messages=chat, temperature=0, max_tokens=MAX_NEW_TOKENS)[
                    "choices"
                ]
                counts["right"] += answer["message"]["content"].strip() == label
                counts["same_answer"] += answer["message"]["content"] == our_answer
                counts["same_prompt"] += ask("tokenize", content=prompt, add_special=True)["tokens"] == our_ids
                counts["stopped"] += answer["finish_reason"] == "stop"
    print(json.dumps({"rows": arguments.rows, **results}))


if __name__ == "__main__":
    main()
