"""The Modelfile, run by Ollama itself. Those tests skip unless `ollama` is on the PATH."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest
import tokenizer_kinds
import tokenizers
from commands import run
from stock_templates import SOURCES
from test_gguf import CHAT, CHATML, MISTRAL, ZEPHYR, chat_model, llama_cpp
from tiny import random_model

import nanotrain
from nanotrain.data.chat.fields import Conversation
from nanotrain.data.tokenizer.jinja import with_thinking
from nanotrain.data.tokenizer.tokenizer import Tokenizer
from nanotrain.formats.gguf.vocabulary import Vocabulary, their_text
from nanotrain.formats.hf.pretrained import Pretrained, TrainingInfo
from nanotrain.inference.generator import prompt_ids

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
SYSTEM = {"role": "system", "content": "Be brief."}
BRACES = ZEPHYR.replace("'<|' + m.role + '|>\\n'", "'{{\"\"\"' + m.role + '\u00a0{'")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Creates a model from a Modelfile, and gives a function that sends it a request."""
    if not shutil.which("ollama"):
        pytest.skip("needs Ollama")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    home = str(tmp_path_factory.mktemp("ollama"))
    environment = os.environ | {"OLLAMA_HOST": host, "OLLAMA_MODELS": home, "HOME": home, "OLLAMA_NO_CLOUD": "1"}

    def ask(route, **body):
        body = {"model": "tested", "stream": False, "keep_alive": 0, **body}
        with _OPENER.open(f"http://{host}/api/{route}", json.dumps(body).encode()) as answer:
            return json.load(answer)

    def create(modelfile):
        subprocess.run(["ollama", "create", "tested", "-f", modelfile], env=environment, check=True)
        return ask

    with subprocess.Popen(["ollama", "serve"], env=environment) as server:
        try:
            for _ in range(3000):
                assert server.poll() is None, "Ollama did not start"
                with contextlib.suppress(OSError), _OPENER.open(f"http://{host}/api/version"):
                    break
                time.sleep(0.02)
            yield create
        finally:
            server.terminate()


@pytest.mark.parametrize(
    "template,system",
    [(CHATML, 'Say "it" {{ so }}\ncaf\u00e9'), (MISTRAL, None), (BRACES, 'A """\nb\u200cc')],
    ids=["chatml", "mistral", "escapes"],
)
def test_ollama_builds_our_prompt(tmp_path, ollama, template, system):
    tokenizer = chat_model(tmp_path / "model", "first", template)
    TrainingInfo(system=system).save(tmp_path / "model")
    run("export", "--model", tmp_path / "model", "--gguf", "--out", tmp_path / "my model.gguf")
    ask, start = ollama(tmp_path / "my model.Modelfile"), Pretrained(str(tmp_path / "model"))
    for messages in (CHAT[:1], CHAT, [SYSTEM, *CHAT, *CHAT[1:]]) if system else (CHAT[:1], CHAT):
        asked = Conversation(messages).with_system(system)
        text = ask("chat", messages=messages, _debug_render_only=True, keep_alive=9)["_debug_info"]["rendered_template"]
        expected = their_text(Vocabulary(start).prompting, tokenizer, asked.messages)
        assert text == expected.removeprefix("<s>")
    counted = ask("chat", messages=messages, options={"num_predict": 1})["prompt_eval_count"]
    assert counted == len(prompt_ids(tokenizer, start.template("auto"), asked))


def test_ollama_answers_and_stops_as_we_do(tmp_path, ollama, base_model):
    rows = [{"prompt": f"The {who} {did}.", "response": who} for who in ("cat", "dog") for did in ("sat", "ran")]
    done = nanotrain.finetune(rows, model=base_model, system="Who?", steps=60, lr=3e-3, out=tmp_path / "run")
    ask = ollama(nanotrain.export(done.out, gguf=True, dtype="q4_1").with_suffix(".Modelfile"))
    for row in rows:
        answer = ask("generate", prompt=row["prompt"], keep_alive=9)
        assert (answer["response"], answer["done_reason"]) == (row["response"], "stop")


def test_a_model_without_a_template_continues_text(tmp_path, ollama, base_model):
    nanotrain.export(base_model, gguf=True, dtype="fp32", out=tmp_path / "a.gguf")
    answer = ollama(tmp_path / "a.Modelfile")("generate", prompt="The cat", options={"num_predict": 4})["response"]
    assert answer == nanotrain.generate(base_model, "The cat", max_new_tokens=4, precision="fp32")


def test_an_edited_modelfile_is_kept_and_the_commands_are_shown(tmp_path, base_model, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "My.Model.Modelfile").write_text("mine")
    run("export", "--model", base_model, "--gguf", "--out", "My.Model.gguf")
    assert (tmp_path / "My.Model.Modelfile-earlier").read_text() == "mine"
    assert "ollama create my-model -f My.Model.Modelfile" in capsys.readouterr().err


def exported_gemma4(folder, template):
    own = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_kinds.gemma_like(["user model thought"]).definition))
    own.add_special_tokens(["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>"])
    sizes = {"vocab_size": 512, "vocab_size_per_layer_input": 512, "attention_bias": False}
    random_model("gemma4", **sizes).save_pretrained(folder / "model")
    Tokenizer(own.to_str(), {"bos_token": "<bos>", "eos_token": "<eos>"}, "a test").save(
        folder / "model", 256, template
    )
    TrainingInfo(template="chat").save(folder / "model")
    return nanotrain.export(folder / "model", gguf=True, dtype="fp32", out=folder / "a.gguf").with_suffix(".Modelfile")


@pytest.mark.parametrize("name, thinks", [("gemma4", False), ("gemma4_v10", False), ("gemma4_v10", True)])
def test_ollamas_own_engine_gives_gemma_4_our_prompt(tmp_path, ollama, name, thinks):
    ask = ollama(exported_gemma4(tmp_path, with_thinking(SOURCES[name], thinks)))
    start, messages = Pretrained(str(tmp_path / "model")), [{"role": "user", "content": "The cat sat on the mat."}]
    ids = prompt_ids(start.tokenizer, start.template("auto"), Conversation(messages))
    text = ask("chat", messages=messages, _debug_render_only=True, keep_alive=9)["_debug_info"]["rendered_template"]
    assert text == start.tokenizer.decode(ids)
    assert ask("chat", messages=messages, options={"num_predict": 1})["prompt_eval_count"] == len(ids)


def test_there_is_no_modelfile_where_ollama_would_send_another_prompt(tmp_path):
    assert not exported_gemma4(tmp_path, SOURCES["gemma3"]).exists()


def test_ollama_takes_a_prompt_beyond_its_default_context(tmp_path, ollama):
    tokenizer = tokenizer_kinds.byte_level()
    random_model("llama", vocab_size=384, max_position_embeddings=8192).save_pretrained(tmp_path / "model")
    tokenizer.save(tmp_path / "model")
    ask = ollama(nanotrain.export(tmp_path / "model", gguf=True, out=tmp_path / "a.gguf").with_suffix(".Modelfile"))
    counted = ask("generate", prompt="7" * 4500, options={"num_predict": 1})["prompt_eval_count"]
    assert counted == 4500


@pytest.mark.parametrize("dtype", ["f16", "q4_1"])
def test_a_classifier_answers_the_last_question_in_ollama_and_llama_cpp(tmp_path, ollama, base_model, dtype):
    labels = {"cat": "a cat", "dog": "Hund/犬", "hill": "e"}
    rows = [{"prompt": f"The {who} {did}.", "response": labels[who]} for who in labels for did in ("sat", "ran", "saw")]
    done = nanotrain.finetune(rows, model=base_model, classify=True, steps=10, out=tmp_path / "run")
    path = nanotrain.export(done.out, gguf=True, dtype=dtype)
    ask, earlier = ollama(path.with_suffix(".Modelfile")), [{**CHAT[0], "content": "cat " * 30}, CHAT[1]]
    with llama_cpp(path, "--jinja") as ask_llama_cpp:
        for row in rows[::2]:
            messages = [*earlier, {"role": "user", "content": row["prompt"]}]
            answer = ask("chat", messages=messages, keep_alive=9)
            assert (answer["message"]["content"], answer["done_reason"]) == (row["response"], "stop")
            (answer,) = ask_llama_cpp("v1/chat/completions", messages=messages)["choices"]
            assert (answer["message"]["content"], answer["finish_reason"]) == (row["response"], "stop")
