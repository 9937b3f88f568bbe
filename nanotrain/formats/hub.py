"""Finds a model's files in a local folder or on the Hugging Face Hub."""

import re
from pathlib import Path

from nanotrain.common import UserError, console
from nanotrain.data.tokenizer import TOKENIZER_FILES, TOOL_TEMPLATE_FILE
from nanotrain.formats import refusals

REPO_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

MODEL_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
ADAPTER_FILE, ADAPTER_CONFIG_FILE = "adapter_model.safetensors", "adapter_config.json"
CARD_FILE, NOTES_FILE, CALIBRATION_FILE = "README.md", "nanotrain.json", "calibration.json"

# Never code, never pickles.
_OLDER_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")
_CONFIG_FILES = ("config.json", "generation_config.json", ADAPTER_CONFIG_FILE, NOTES_FILE, CALIBRATION_FILE)
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
SMALL_FILES = (*_CONFIG_FILES, *PROCESSOR_FILES, *TOKENIZER_FILES, TOOL_TEMPLATE_FILE, *_OLDER_TOKENIZER_FILES)
WEIGHT_FILES = (MODEL_FILE, "model-*.safetensors", "model.safetensors-*.safetensors", INDEX_FILE, ADAPTER_FILE)


def fetch(name: str, revision: str | None = None, weights: bool = True) -> Path:
    """The folder `name`, the result of the run in it, or the downloaded Hub repository of that name."""
    path = Path(name).expanduser()
    if (path / "run.json").is_file():
        if not (path / "final").is_dir():
            raise UserError(
                f"the run in {name} has not finished. Resume it, or name a folder in {path / 'checkpoints'}."
            )
        return path / "final"
    if path.is_dir():
        return path
    if path.exists() and path.suffix.lower() == ".gguf":
        raise UserError(
            f"{name} is a GGUF file, which nanotrain writes but does not load. Name the run that it is from."
        )
    if path.exists():
        raise UserError(f"{name} is a file. Name the folder that holds the model, or a Hub id such as owner/name.")
    if not REPO_ID.fullmatch(name):
        raise UserError(f"there is no folder {name}, and that is no Hub id (owner/name). Check the path.")
    return _download(name, revision, SMALL_FILES + WEIGHT_FILES if weights else SMALL_FILES)


def fetch_card(name: str, revision: str | None) -> Path | None:
    """README.md, which is fetched apart so that a cached model still loads offline without it."""
    try:
        folder = fetch(name) if Path(name).expanduser().exists() else _download(name, revision, (CARD_FILE,))
    except UserError:
        return None
    return folder / CARD_FILE if (folder / CARD_FILE).is_file() else None


def _download(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    if not console.is_live():
        utils.disable_progress_bars()
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
    except errors.GatedRepoError as error:
        raise UserError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login` "
            f"or set HF_TOKEN.{refusals.failure_of(error).quoted}"
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{name} has no revision '{revision}'. Check --revision.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} was not found, as a folder or on the Hub. Check the spelling; if it is private, run "
            "`hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # the client's transport errors have no common base across its versions
        if isinstance(error, OSError) and error.errno:
            raise
        failure = refusals.failure_of(error)
        if failure.blames_token or failure.status == 404:
            raise UserError(
                f"{name} is no folder, and the Hub refused it ({failure.name}).{failure.quoted} Check the spelling; "
                "if it is private or gated, run `hf auth login` or set HF_TOKEN."
            ) from None
        if failure.status or failure.reason:
            raise UserError(
                f"{name} is no folder, and its download was refused ({failure.name}).{failure.quoted} {failure.cure}, "
                "or pass a folder."
            ) from None
        raise UserError(
            f"{name} is no folder and not in the local cache, and the Hub is unreachable ({failure.name}). Check the "
            "connection and HF_HUB_OFFLINE, or pass a folder."
        ) from None
