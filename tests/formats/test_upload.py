"""--push through the real client, against a loopback server, and the model card."""

import json
import re
import shlex
import shutil

import hub_server
import pytest
from commands import run, write_examples
from huggingface_hub import ModelCard
from tiny import load_theirs


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_is_uploaded_privately_and_can_be_used_from_there(tmp_path, hub, online, pretraining):
    online(0, "pretrain", *pretraining, "--push", "me/model", "--out", tmp_path / "out")
    assert hub.repositories["me/model"] == files_of(tmp_path / "out/final") and hub.private == {"me/model"}
    assert "README.md" in hub.repositories["me/model"] and hub.large
    online(0, "generate", "--model", "me/model", "--prompt", "The", "--max-new-tokens", 2)


@pytest.mark.parametrize("status,exists", [(401, False), (403, True)])
def test_a_refused_token_ends_the_command_before_any_training(tmp_path, hub, online, pretraining, status, exists):
    hub.refusal = status
    if exists:
        hub.repositories["me/model"], hub.private = {}, {"me/model"}
    printed = online(2, "pretrain", *pretraining, "--push", "me/model", "--out", tmp_path / "out")
    assert all(named in printed for named in ("me/model", f"HTTP {status}", "HF_TOKEN")) and "Tokenizing" not in printed


def test_a_public_repository_needs_consent_and_kinds_are_not_mixed(tmp_path, hub, online, finetuning):
    hub.repositories["me/open"] = {}
    arguments = [*finetuning, "--push", "me/open", "--out", tmp_path / "out"]
    assert "Add --public" in online(2, "finetune", *arguments) and not (tmp_path / "out/checkpoints").exists()
    online(0, "finetune", *arguments, "--public")
    merging = ["export", "--model", tmp_path / "out", "--merge", "--public", "--push"]
    assert "another kind of model" in online(2, *merging, "me/open")
    online(0, *merging, "me/new")
    assert not hub.private and hub.repositories["me/new"] == files_of(tmp_path / "out/merged")
    assert ModelCard(hub.repositories["me/new"]["README.md"].decode()).data.library_name == "transformers"


@pytest.mark.parametrize("kind", ["run", "gguf"])
def test_a_broken_connection_loses_nothing_and_the_advice_uploads(tmp_path, hub, online, finetuning, base_model, kind):
    hub.dropped.add("uploads")
    command = ["finetune", *finetuning] if kind == "run" else ["export", "--model", base_model, "--gguf"]
    printed = online(2, *command, "--push", "me/model", "--out", tmp_path / "my out")
    assert hub.repositories["me/model"] == {}
    hub.dropped.clear()
    online(0, *shlex.split(re.search("`nanotrain (.*)`", printed)[1]))
    expected = files_of(tmp_path / "my out/final") if kind == "run" else {"my out": (tmp_path / "my out").read_bytes()}
    assert hub.repositories["me/model"] == expected
    if kind == "run":
        assert "has finished" in online(0, *command, "--push", "me/again", "--out", tmp_path / "my out")
        assert hub.repositories["me/again"] == expected


def test_a_checkpoint_goes_up_without_its_optimizer_or_stray_files(hub, online, tmp_path, pretraining):
    run("pretrain", *pretraining, "--out", tmp_path / "out")
    (tmp_path / "out/checkpoints/step-6/.env").write_text("secret")
    online(0, "export", "--model", tmp_path / "out/checkpoints/step-6", "--push", "me/model")
    assert hub.repositories["me/model"].keys() == files_of(tmp_path / "out/final").keys() - {"README.md"}


def test_users_text_cannot_break_the_card(tmp_path, finetuning):
    data = write_examples(tmp_path / 'a\n---\nlicense: mit\n`<b>": {x}.jsonl')
    run("finetune", *finetuning[:3], data, *finetuning[4:], "--eval-fraction", 0.2, "--out", tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/final/README.md")
    assert card.data.to_dict() == {
        "library_name": "peft",
        "pipeline_tag": "text-generation",
        "tags": ["nanotrain", "lora"],
    }
    assert '- `` a --- license: mit `<b>": {x}.jsonl ``: ' in card.text and str(tmp_path) not in card.text
    assert "- lora_rank: `16`" in card.text and re.search(r"Best held-out loss: \d", card.text)


def test_a_later_push_leaves_no_file_that_would_change_the_model(hub, online, base_model):
    hub.repositories["me/model"], hub.private = {"chat_template.jinja": b"old", "notes.txt": b"mine"}, {"me/model"}
    online(0, "export", "--model", base_model, "--push", "me/model")
    assert hub.repositories["me/model"] == files_of(base_model) | {"notes.txt": b"mine"}


def test_an_export_keeps_a_hub_models_licence_and_a_folder_without_weights_stays_here(
    tmp_path, hub, online, base_model
):
    hub.repositories["me/model"] = files_of(base_model) | {"README.md": b"---\nlicense: cc-by-nc-4.0\n---\n"}
    online(0, "export", "--model", "me/model", "--out", tmp_path / "copy")
    assert ModelCard.load(tmp_path / "copy/README.md").data.license == "cc-by-nc-4.0"
    (tmp_path / "copy/model.safetensors").unlink()
    assert "no safetensors" in online(2, "export", "--model", tmp_path / "copy", "--push", "me/other")


def test_each_push_replaces_the_whole_earlier_model_and_nothing_else(tmp_path, hub, online, base_model):
    mine = "notes.txt model-ema.safetensors model-v1/model.safetensors onnx/config.json training_args.bin a.gguf"
    earlier = (
        "pytorch_model.bin pytorch_model-00001-of-00002.bin part-a.bin tf_model.h5 consolidated.safetensors "
        "adapter_model.bin tokenizer.model added_tokens.json chat_template.json additional_chat_templates/rag.jinja"
    )
    mine = dict.fromkeys(mine.split(), b"mine")
    index = {"pytorch_model.bin.index.json": json.dumps({"weight_map": {"a": "part-a.bin"}}).encode()}
    hub.repositories["me/model"], hub.private = mine | index | dict.fromkeys(earlier.split(), b"old"), {"me/model"}
    model, folders = load_theirs(base_model), [base_model]
    for size in ("100KB", "200KB"):
        folders.append(shutil.copytree(base_model, tmp_path / size, ignore=shutil.ignore_patterns("*.safetensors")))
        model.save_pretrained(folders[-1], max_shard_size=size)
        assert len(list(folders[-1].glob("model-*"))) > 1
    for folder in [*folders, base_model]:
        online(0, "export", "--model", folder, "--push", "me/model")
        assert hub.repositories["me/model"] == files_of(folder) | mine


def test_weights_that_a_folder_has_left_over_stay_here(tmp_path, hub, online, base_model):
    folder = shutil.copytree(base_model, tmp_path / "model")
    for name in ("model-00001-of-00002.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"):
        (folder / name).write_text("left over")
    online(0, "export", "--model", folder, "--push", "me/model")
    assert hub.repositories["me/model"] == files_of(base_model)


def test_an_adapter_does_not_join_pickled_weights(tmp_path, hub, online, finetuning):
    hub.repositories["me/model"], hub.private = {"pytorch_model.bin": b"old", "config.json": b"{}"}, {"me/model"}
    printed = online(2, "finetune", *finetuning, "--push", "me/model", "--out", tmp_path / "out")
    assert "pytorch_model.bin" in printed and len(hub.repositories["me/model"]) == 2


QUOTA = "Private repository storage limit reached, please upgrade your plan"


@pytest.mark.parametrize(
    "request_,status,reason,cure",
    [
        ("/repos/create", 403, QUOTA, "limit"),
        ("/objects/batch", 403, QUOTA, "limit"),
        ("PUT /", 403, QUOTA, "limit"),
        ("/commit/", 400, "Your push contains a secret", "again"),
        ("/commit/", 429, "Too many commits in an hour", "Wait"),
        ("/commit/", 403, "You need a write token", "hf auth login"),
        ("each large file", 403, QUOTA, "limit"),
    ],
)
def test_a_refused_push_gives_the_servers_reason(hub, online, base_model, request_, status, reason, cure):
    hub.objections[request_] = status, f"{reason} ({hub_server.TOKEN})"  # `online` checks that it is not shown
    hub.storage_error = reason if request_ == "each large file" else None
    message = online(2, "export", "--model", base_model, "--push", "me/model").partition("error: ")[2]
    assert reason in message and cure in message and ("token" in message) == ("token" in reason)
