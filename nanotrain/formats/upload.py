"""Uploads to the Hugging Face Hub."""

import contextlib
import inspect
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from nanotrain.common import UserError, console, files
from nanotrain.formats import hub
from nanotrain.formats.hub import ADAPTER_CONFIG_FILE, INDEX_FILE, MODEL_FILE

# Loaders would mix these files with those of the kind.
_MUST_NOT_JOIN = {"model": (ADAPTER_CONFIG_FILE, INDEX_FILE), "adapter": (MODEL_FILE, INDEX_FILE), "gguf": ()}


@contextlib.contextmanager
def _explained(repository: str, afterwards: str = "") -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client's transport errors have no common base across its versions
        failure = hub.failure_of(error)
        problem = f"{repository} could not be reached on the Hub ({failure}). Check the connection and HF_HUB_OFFLINE"
        if failure in ("HTTP 401", "HTTP 403"):
            problem = (
                f"the Hub does not let this token write to {repository} ({failure}). Check the owner's name, and "
                "give a token with write access to `hf auth login` or HF_TOKEN"
            )
        raise UserError(f"{problem}.{afterwards}") from None


def check(repository: str, public: bool, kind: str, afterwards: str = "") -> None:
    """Makes the repository if it is missing, and refuses one to which a "model", "adapter" or "gguf" cannot go."""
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
    if other := {file.rfilename for file in found.siblings or ()}.intersection(_MUST_NOT_JOIN[kind]):
        raise UserError(f"{repository} holds {min(other)} of another kind of model. Push to another name.{afterwards}")


def push(path: Path, repository: str, public: bool) -> None:
    """A GGUF file, or those files of a folder that make up its model and its card."""
    from huggingface_hub import HfApi, utils

    command = ["nanotrain", "export", "--model", str(path), "--push", repository, *(["--public"] if public else [])]
    afterwards = f" Nothing is lost: `{shlex.join(command)}` uploads it."
    adapter = files.read_json(path / ADAPTER_CONFIG_FILE) if (path / ADAPTER_CONFIG_FILE).exists() else None
    check(repository, public, "gguf" if path.is_file() else "adapter" if adapter else "model", afterwards)
    if adapter and os.path.isabs(base := adapter["base_model_name_or_path"]):
        console.say(f"warning: this adapter names its base as {base}, which others cannot load. Merge it for them.")
    if not console.is_live():
        utils.disable_progress_bars()
    console.say(f"Uploading {path}")
    with _explained(repository, afterwards):
        if path.is_file():
            HfApi().upload_file(path_or_fileobj=path, path_in_repo=path.name, repo_id=repository)
        else:
            wanted = [*hub.SMALL_FILES, *hub.WEIGHT_FILES, hub.CARD_FILE]
            stale = [name for name in hub.SMALL_FILES if not (path / name).exists()]  # such as a chat template
            HfApi().upload_folder(repo_id=repository, folder_path=path, allow_patterns=wanted, delete_patterns=stale)
    console.say(f"Uploaded to {HfApi().endpoint}/{repository}")
