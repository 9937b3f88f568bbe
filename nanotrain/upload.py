"""Uploads to the Hugging Face Hub."""

import contextlib
import inspect
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from nanotrain import console, hub
from nanotrain.errors import UserError
from nanotrain.files import read_json

_MODEL, _ADAPTER, _SHARDS = "model.safetensors", "adapter_config.json", "model.safetensors.index.json"
_MUST_NOT_JOIN = {"model": (_ADAPTER, _SHARDS), "adapter": (_MODEL, _SHARDS), "gguf": ()}  # loaders would mix them


@contextlib.contextmanager
def _explained(repository: str, afterwards: str = "") -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client's transport errors have no common base across its versions
        cause = error if hasattr(error, "response") else error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            problem = (
                f"the Hub does not let this token write to {repository} (HTTP {status}). Check the owner's name, and "
                "give a token with write access to `hf auth login` or HF_TOKEN"
            )
        else:
            problem = (
                f"{repository} could not be reached on the Hub ({f'HTTP {status}' if status else type(cause).__name__})"
                ". Check the connection and HF_HUB_OFFLINE"
            )
        raise UserError(f"{problem}.{afterwards}") from None


def check_name(repository: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]{0,95}", repository, re.ASCII) or re.search(r"--|\.\.|[.-]$", repository):
        raise UserError(f"--push is {repository:.100}, and must be owner/name, in letters, digits and single - . or _.")


def check(repository: str, public: bool, kind: str, afterwards: str = "") -> None:
    """Makes the repository if it is missing, and refuses one to which a "model", "adapter" or "gguf" cannot go."""
    from huggingface_hub import HfApi, get_token

    check_name(repository)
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

    again = shlex.join(["nanotrain", "export", "--model", str(path), "--push", repository, *["--public"] * public])
    afterwards = f" Nothing is lost: `{again}` uploads it."
    kind = "gguf" if path.is_file() else "adapter" if (path / _ADAPTER).exists() else "model"
    check(repository, public, kind, afterwards)
    if kind == "adapter" and os.path.isabs(base := read_json(path / _ADAPTER)["base_model_name_or_path"]):
        console.say(f"warning: this adapter names its base as {base}, which others cannot load. Merge it for them.")
    if not console.is_live():
        utils.disable_progress_bars()
    console.say(f"Uploading {path}")
    with _explained(repository, afterwards):
        if path.is_file():
            HfApi().upload_file(path_or_fileobj=path, path_in_repo=path.name, repo_id=repository)
        else:
            wanted = [*hub.SMALL_FILES, *hub.WEIGHT_FILES, "README.md"]
            stale = [name for name in hub.SMALL_FILES if not (path / name).exists()]  # such as a chat template
            HfApi().upload_folder(repo_id=repository, folder_path=path, allow_patterns=wanted, delete_patterns=stale)
    console.say(f"Uploaded to {HfApi().endpoint}/{repository}")
