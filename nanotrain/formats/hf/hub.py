"""Finds a model's files in a local folder or on the Hugging Face Hub, and says why a request failed.

Files are asked for by name, all from one commit: a mirror or a proxy need not be able to list a repository.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from nanotrain.common import UserError, console, files
from nanotrain.data.tokenizer.tokenizer import TOKENIZER_FILES, TOOL_TEMPLATE_FILE

REPO_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

MODEL_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
ADAPTER_FILE, ADAPTER_CONFIG_FILE = "adapter_model.safetensors", "adapter_config.json"
CARD_FILE, INFO_FILE, CALIBRATION_FILE = "README.md", "nanotrain.json", "calibration.json"
CONFIDENCE_FILE = "confidence.json"

# Never code, never pickles.
_OLDER_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")
_OWN_FILES = (INFO_FILE, CALIBRATION_FILE, CONFIDENCE_FILE)
_CONFIG_FILES = ("config.json", "generation_config.json", ADAPTER_CONFIG_FILE, *_OWN_FILES)
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
SMALL_FILES = (*_CONFIG_FILES, *PROCESSOR_FILES, *TOKENIZER_FILES, TOOL_TEMPLATE_FILE, *_OLDER_TOKENIZER_FILES)
WEIGHT_FILES = (MODEL_FILE, "model-*.safetensors", "model.safetensors-*.safetensors", INDEX_FILE, ADAPTER_FILE)
_IN_ANY_REPOSITORY = ("config.json", ADAPTER_CONFIG_FILE, "tokenizer.json", "vocab.json")  # at least one of them
_FETCHED_LAST = ("tokenizer.json", ADAPTER_FILE, MODEL_FILE, INDEX_FILE)

_SECRETS = re.compile(r"\bhf_[A-Za-z0-9]{8,}|(?<=Bearer )\S+|(?<=\?)\S+=\S+")  # tokens, and signatures in addresses
_ABOUT_A_LIMIT = re.compile(r"quota|limit|storage|billing|payment", re.IGNORECASE)
_ABOUT_ACCESS = re.compile(r"token|permission|rights|credential|authori[sz]|authentic|^forbidden\W*$", re.IGNORECASE)


def shards_in(index: Path) -> list[str]:
    shards = files.read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise UserError(f"{index} has no weight_map. Download or copy it again.")
    for shard in shards.values():
        if not isinstance(shard, str) or not shard.endswith(".safetensors") or set(shard) & set("/\\:\0"):
            raise UserError(f"{index} points to {shard!r:.80}, which is no safetensors file beside it.")
    return sorted(set(shards.values()))


def commit_of(name: str, folder: Path) -> str | None:
    """Of what `fetch` returned for that name. None for a local folder."""
    return None if Path(name).expanduser().exists() else folder.name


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
    with _explained(name, revision):
        folder = _snapshot(name, revision)
        _fetch_small_files(name, folder)
    if weights:
        fetch_weights(name, folder)
    return folder


def fetch_weights(name: str, folder: Path) -> None:
    """`folder` is what `fetch` returned."""

    def lacks_model() -> bool:
        return (folder / "config.json").exists() and not (folder / MODEL_FILE).exists()

    if not commit_of(name, folder):
        return
    with _explained(name, folder.name):
        if (folder / ADAPTER_CONFIG_FILE).exists():
            _fetch_existing(name, folder, [ADAPTER_FILE])
        if lacks_model() and not (folder / INDEX_FILE).exists():
            _fetch_existing(name, folder, [MODEL_FILE, INDEX_FILE])
        if lacks_model() and (folder / INDEX_FILE).exists():
            for shard in shards_in(folder / INDEX_FILE):
                _download(name, folder.name, shard)


def fetch_card(name: str, folder: Path) -> Path | None:
    """README.md, where there is one to be had. `folder` is what `fetch` returned."""
    if commit_of(name, folder):
        with contextlib.suppress(UserError), _explained(name, folder.name):
            _fetch_existing(name, folder, [CARD_FILE])
    return folder / CARD_FILE if (folder / CARD_FILE).is_file() else None


def _exists(name: str, revision: str | None, file: str) -> bool:
    """Asked apart from the download, whose retries would hold up a machine that is offline."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, file, revision=revision), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.HfHubHTTPError as error:
        lacks_more = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if lacks_more or failure_of(error).status != 404:
            raise
        return False
    return True


def _download(name: str, revision: str | None, file: str) -> Path:
    from huggingface_hub import hf_hub_download, utils

    if not console.is_live():
        utils.disable_progress_bars()
    return Path(hf_hub_download(name, file, revision=revision))


def _snapshot(name: str, revision: str | None) -> Path:
    """The cache's folder for the commit that `revision` stands for now or, without the Hub, last stood for."""
    from huggingface_hub import try_to_load_from_cache

    for file in _IN_ANY_REPOSITORY:
        if isinstance(try_to_load_from_cache(name, file, revision=revision), str):
            return _download(name, revision, file).parent
    for file in _IN_ANY_REPOSITORY:
        if _exists(name, revision, file):
            return _download(name, revision, file).parent
    at = f" at the revision {revision}" if revision else ""
    raise UserError(f"{name} is no folder, and the Hub has no config.json for it{at}. Check the name.")


def _existing(name: str, folder: Path, wanted: Sequence[str]) -> list[str]:
    """Those that the Hub has, and the cache lacks."""
    missing = [file for file in wanted if not (folder / file).exists()]
    with ThreadPoolExecutor(len(SMALL_FILES)) as pool:
        return list(itertools.compress(missing, pool.map(functools.partial(_exists, name, folder.name), missing)))


def _fetch_existing(name: str, folder: Path, wanted: Sequence[str]) -> None:
    for file in _existing(name, folder, wanted):
        _download(name, folder.name, file)


def _fetch_small_files(name: str, folder: Path) -> None:
    """Where the Hub cannot say, a file that the cache lacks is taken not to exist if we have asked for all before. A
    cache that another program filled is trusted too, unless the Hub is only busy or its download broke off."""
    asked_before = folder.parents[1] / ".no_exist" / folder.name / ".nanotrain"
    try:
        wanted = _existing(name, folder, sorted(SMALL_FILES, key=_FETCHED_LAST.__contains__))
    except Exception as error:  # the client's transport errors have no common base
        looks_whole = any((folder / file).exists() for file in _FETCHED_LAST)
        if asked_before.exists() or (looks_whole and not failure_of(error).is_passing):
            return
        raise
    for file in wanted:
        _download(name, folder.name, file)
    with contextlib.suppress(OSError):  # the cache may be read-only
        asked_before.parent.mkdir(parents=True, exist_ok=True)
        asked_before.touch()


@contextlib.contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except UserError:
        raise
    except errors.GatedRepoError as error:
        raise UserError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run `hf auth login` "
            f"or set HF_TOKEN.{failure_of(error).quoted}"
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
        failure = failure_of(error)
        if failure.blames_token or failure.status == 404:
            raise UserError(
                f"{name} is no folder, and the Hub refused {failure.file or 'it'} ({failure.name}).{failure.quoted} "
                "Check the spelling; if it is private or gated, run `hf auth login` or set HF_TOKEN."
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


class Failure(NamedTuple):
    """Why a request to the Hub failed, in the server's own words."""

    status: int | None  # None where no answer with an error status came
    name: str  # such as "HTTP 403", or else the kind of error
    reason: str
    file: str = ""  # that was asked for

    @property
    def quoted(self) -> str:
        """A sentence to follow another, or nothing."""
        return f' The reason given: "{self.reason}".' if self.reason else ""

    @property
    def blames_token(self) -> bool:
        """A 403 also answers a full quota, a blocked region or an organization's policy."""
        if self.status == 403 and self.reason:
            return bool(_ABOUT_ACCESS.search(self.reason)) and not _ABOUT_A_LIMIT.search(self.reason)
        return self.status in (401, 403)

    @property
    def is_passing(self) -> bool:
        return self.status == 429 or (self.status or 0) >= 500

    @property
    def cure(self) -> str:
        """For a failure that is neither the token's nor the connection's."""
        if self.is_passing:
            return "Wait, and run the command again"
        if _ABOUT_A_LIMIT.search(self.reason):
            return "Bring the account within that limit, or have it raised"
        return "Put that right, and run the command again"


def _cleaned(text: str) -> str:
    return console.printable(" ".join(_SECRETS.sub("...", text).split()))[:500]


def failure_of(error: BaseException) -> Failure:
    while getattr(error, "response", None) is None and error.__cause__:  # the client wraps what the server said
        if type(error).__module__.startswith("httpx"):
            break
        error = error.__cause__
    response: Any = getattr(error, "response", None)
    if status := getattr(response, "status_code", None):
        file = re.search(r"/resolve/[^/]+/([^?]+)", str(response.url))
        reason = _cleaned(getattr(error, "server_message", None) or "")
        return Failure(status, f"HTTP {status}", reason, file[1] if file else "")
    # The storage for large files refuses inside a successful answer, which the client raises as a plain error.
    has_reason = isinstance(error, ValueError | RuntimeError) or "HTTP status" in str(error)
    return Failure(None, type(error).__name__, _cleaned(str(error)) if has_reason else "")
