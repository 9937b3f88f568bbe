"""A model's files come by name from one commit, and a run keeps that commit."""

import json
import shutil

import hub_server
import pytest
import tiny
from commands import assert_same_run, refused, run, weights, write_examples, write_text
from safetensors.torch import load, save

import nanotrain.common.files

NAME = "some/model"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def retrained(files):
    tensors = {name: tensor * 1.5 for name, tensor in load(files["model.safetensors"]).items()}
    return files | {"model.safetensors": save(tensors)}


def go_offline(hub):
    hub.shutdown()
    hub.server_close()


@pytest.fixture
def mirror(hub, base_model):
    hub.repositories[NAME], hub.is_mirror = files_of(base_model), True
    return hub


def test_shards_are_taken_from_the_index(tmp_path, mirror, online, base_model, capsys):
    sharded = shutil.copytree(base_model, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.load_theirs(base_model).save_pretrained(sharded, max_shard_size="100KB")
    index = (sharded / "model.safetensors.index.json").read_text().replace('"model-0', '"part-0').encode()
    files = {name.replace("model-0", "part-0"): content for name, content in files_of(sharded).items()}
    mirror.repositories[NAME] = files | {"model.safetensors.index.json": index, "consolidated.safetensors": b"no"}
    run("generate", "--model", base_model, "--prompt", "The cat")
    assert online(0, "generate", "--model", NAME, "--prompt", "The cat").endswith(capsys.readouterr().out)
    assert len(list(tmp_path.rglob("home/**/part-0*"))) > 1 and not list(tmp_path.rglob("consolidated*"))


@pytest.mark.parametrize("how", [["finetune", "--lora"], ["finetune"], ["pretrain", "--seq-len", 32]])
def test_a_run_goes_on_with_its_commit(tmp_path, mirror, online, how):
    write = write_text if "pretrain" in how else write_examples
    flags = [*how, "--model", NAME, "--data", write(tmp_path / "data"), "--steps", 4, "--out"]
    online(0, *flags, tmp_path / "whole")
    online(0, *flags, tmp_path / "out", "--stop-after-minutes", 1e-9)
    hub_server.push(mirror, NAME, retrained(mirror.repositories[NAME]))
    shutil.rmtree(tmp_path / "home")  # as on another machine
    online(0, *flags, tmp_path / "out")
    assert_same_run(tmp_path / "out", tmp_path / "whole")


def test_an_adapter_keeps_its_commit_online_and_offline(tmp_path, mirror, online):
    out, data = tmp_path / "out", write_examples(tmp_path / "data.jsonl")
    online(0, "finetune", "--lora", "--model", NAME, "--data", data, "--steps", 2, "--out", out)
    assert json.loads((out / "final/adapter_config.json").read_text())["revision"] == hub_server.COMMIT
    evaluating = ["evaluate", "--model", out, "--data", data]
    before = online(0, *evaluating)
    online(0, "export", "--model", out, "--merge", "--out", tmp_path / "first")

    hub_server.push(mirror, NAME, retrained(mirror.repositories[NAME]))
    online(0, "generate", "--model", NAME, "--prompt", "a")  # the cache's main moves too
    assert online(0, *evaluating) == before
    assert "base_model_name_or_path" in online(2, *evaluating, "--revision", "main")
    go_offline(mirror)
    assert online(0, *evaluating) == before
    online(0, "export", "--model", out, "--merge", "--out", tmp_path / "second")
    assert save(weights(tmp_path / "first")) == save(weights(tmp_path / "second"))


def test_a_download_that_broke_off_is_not_taken_for_whole_offline(mirror, online):
    mirror.repositories[NAME]["chat_template.jinja"] = b"{{ messages[0].content }}"
    mirror.dropped.add("chat_template.jinja")
    online(2, "finetune", "--lora", "--model", NAME, "--dry-run")
    go_offline(mirror)
    assert "unreachable" in online(2, "finetune", "--lora", "--model", NAME, "--dry-run")


@pytest.mark.parametrize("command", [["generate", "--prompt", "a"], ["export", "--merge"], ["export", "--gguf"]])
def test_a_local_base_that_has_changed_is_refused(tmp_path, base_model, finetuning, capsys, command):
    base = shutil.copytree(base_model, tmp_path / "base")
    run("finetune", *finetuning, "--model", base, "--out", tmp_path / "out")
    (base / "model.safetensors").write_bytes(retrained(files_of(base))["model.safetensors"])
    assert "base_model_name_or_path" in refused(capsys, *command, "--model", tmp_path / "out")


def test_a_local_base_is_known_by_every_byte_and_its_config(tmp_path, base_model, finetuning, capsys, monkeypatch):
    monkeypatch.setattr(
        nanotrain.common.files, "samples", lambda path: []
    )  # as for a large file, whose samples miss a change
    base, asking = shutil.copytree(base_model, tmp_path / "base"), ["--model", tmp_path / "out", "--prompt", "a"]
    run("finetune", *finetuning, "--model", base, "--out", tmp_path / "out")
    whole = files_of(base)
    config = json.dumps(json.loads(whole["config.json"]) | {"rms_norm_eps": 0.1}).encode()
    for name, changed in (("config.json", config), ("model.safetensors", whole["model.safetensors"][:-4] + bytes(4))):
        (base / name).write_bytes(changed)
        assert "base_model_name_or_path" in refused(capsys, "generate", *asking)
        (base / name).write_bytes(whole[name])
    run("generate", *asking)


def test_a_busy_hub_does_not_say_that_a_file_is_missing(tmp_path, mirror, online):
    asking = ["generate", "--model", NAME, "--prompt", "a"]
    answer = online(0, *asking)
    mirror.objections["chat_template"] = 503, "Busy"
    assert online(0, *asking).endswith(answer)  # it has been asked before
    shutil.rmtree(next(tmp_path.rglob(".no_exist")))  # as if transformers had filled the cache
    assert "HTTP 503" in online(2, *asking)
