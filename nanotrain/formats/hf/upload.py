"""Uploads to the Hugging Face Hub."""

import contextlib
import inspect
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from nanotrain.common import UserError, console, files
from nanotrain.formats.hf import hub, tensor_files
from nanotrain.formats.hf.hub import ADAPTER_CONFIG_FILE, ADAPTER_FILE, INDEX_FILE, MODEL_FILE

# The names under which loaders look for a model, at the top of a repository. All other files are the user's.
_WEIGHTS = re.compile(
    r"(model|pytorch_model|tf_model|flax_model|consolidated)(\.safetensors|\.\d\d)?(-\d+-of-\d+)?"
    r"\.(safetensors|bin|pth|h5|msgpack)(\.index\.json)?"
)
_ADAPTER_WEIGHTS = (ADAPTER_FILE, "adapter_model.bin")
_OTHER_SETTINGS = re.compile(
    r"tokenizer\.model|(added_tokens|chat_template|tekken|quantize_config)\.json|additional_chat_templates/[^/]+\.jinja"
)


def _is_setting(name: str) -> bool:
    return name in hub.SMALL_FILES or bool(_OTHER_SETTINGS.fullmatch(name))


@contextlib.contextmanager
def _explained(repository: str, afterwards: str = "") -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client's transport errors have no common base across its versions
        failure = hub.failure_of(error)
        if failure.blames_token:
            problem = (
                f"the Hub does not let this token write to {repository} ({failure.name}).{failure.quoted} Check the "
                "owner's name, and give a token with write access to `hf auth login` or HF_TOKEN"
            )
        elif failure.status or failure.reason:
            problem = f"the push to {repository} was refused ({failure.name}).{failure.quoted} {failure.cure}"
        else:
            problem = (
                f"{repository} could not be reached on the Hub ({failure.name}). Check the connection and "
                "HF_HUB_OFFLINE"
            )
        raise UserError(f"{problem}.{afterwards}") from None


def check(repository: str, public: bool, kind: str, afterwards: str = "") -> set[str]:
    """Makes the repository if it is missing, and refuses one to which a "model", "adapter" or "gguf" cannot go.
    Returns the names of its files."""
    from huggingface_hub import HfApi, get_token

    if not get_token():
        raise UserError(f"--push needs a token with write access. Run `hf auth login`, or set HF_TOKEN.{afterwards}")
    api = HfApi()
    with _explained(repository, afterwards):
        api.create_repo(repository, private=not public, exist_ok=True)
        if "write" in inspect.signature(api.auth_check).parameters:  # older clients cannot ask
            api.auth_check(repository, write=True)
        found = api.model_info(repository)
    if not found.private and not public:
        raise UserError(f"{repository} exists and is public. Add --public, or push to another name.{afterwards}")
    if found.private and public:
        console.note(f"{repository} exists and is private, which it stays")
    names = {file.rfilename for file in found.siblings or ()}
    # Loaders would mix the two kinds, and neither may replace the other: the model there may be the adapter's base.
    others = {"model": names & {ADAPTER_CONFIG_FILE}, "adapter": set(filter(_WEIGHTS.fullmatch, names)), "gguf": set()}
    if other := others[kind]:
        raise UserError(f"{repository} holds {min(other)} of another kind of model. Push to another name.{afterwards}")
    return names


def _own_files(folder: Path, is_adapter: bool) -> dict[str, Path]:
    """By their names in the repository. The weights are those that load, without any that a folder has left over."""
    weights = [folder / ADAPTER_FILE] if is_adapter else tensor_files.model_files(folder, str(folder))
    if not is_adapter and not (folder / MODEL_FILE).exists():
        weights.append(folder / INDEX_FILE)
    found = {path.relative_to(folder).as_posix(): path for path in [*folder.glob("*"), *folder.glob("*/*.jinja")]}
    return {name: path for name, path in found.items() if path in weights or _is_setting(name) or name == hub.CARD_FILE}


def _earlier_model(repository: str, names: Collection[str]) -> set[str]:
    """Those of a repository's files that make up its model."""
    from huggingface_hub import hf_hub_download

    found = {name for name in names if _WEIGHTS.fullmatch(name) or name in _ADAPTER_WEIGHTS or _is_setting(name)}
    for index in [name for name in found if name.endswith(".index.json")]:  # it may give its shards any names
        with contextlib.suppress(UserError):
            shards = files.read_json(Path(hf_hub_download(repository, index))).get("weight_map")
            if isinstance(shards, dict):
                found |= set(map(str, shards.values())).intersection(names)
    return found


def push(path: Path, repository: str, public: bool) -> None:
    """A GGUF file, or those files of a folder that make up its model and its card."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, utils

    command = ["nanotrain", "export", "--model", str(path), "--push", repository, *(["--public"] if public else [])]
    afterwards = f" Nothing is lost: `{' '.join(map(console.quoted, command))}` uploads it."
    adapter = files.read_json(path / ADAPTER_CONFIG_FILE) if (path / ADAPTER_CONFIG_FILE).exists() else None
    present = check(repository, public, "gguf" if path.is_file() else "adapter" if adapter else "model", afterwards)
    if adapter and os.path.isabs(base := adapter["base_model_name_or_path"]):
        console.say(f"warning: this adapter names its base as {base}, which others cannot load. Merge it for them.")
    if not console.is_live():
        utils.disable_progress_bars()
    console.say(f"Uploading {path}")
    own = {path.name: path} if path.is_file() else _own_files(path, bool(adapter))
    with _explained(repository, afterwards):
        stale = [] if path.is_file() else sorted(_earlier_model(repository, present) - own.keys())
        additions = [CommitOperationAdd(name, file) for name, file in sorted(own.items())]
        deletions = [CommitOperationDelete(name) for name in stale]
        # One commit, so that nobody ever loads half of each model.
        HfApi().create_commit(repository, [*deletions, *additions], commit_message="Upload with nanotrain")
    if stale:
        console.note(f"removed the earlier model's {', '.join(stale):.300}, which the repository's history keeps")
    console.say(f"Uploaded to {HfApi().endpoint}/{repository}")
