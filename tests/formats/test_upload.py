"""--push through the real client, against a loopback server, and the model card."""

import re
import shlex

import pytest
from commands import run, write_examples
from huggingface_hub import ModelCard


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
    assert f"does not let this token write to me/model (HTTP {status})" in printed and "Tokenizing" not in printed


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
