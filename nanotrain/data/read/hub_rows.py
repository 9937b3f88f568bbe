"""Data sets on the Hugging Face Hub, streamed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nanotrain.common import UserError, console
from nanotrain.data.read.arrow_rows import ROWS_AT_ONCE, arrow_rows
from nanotrain.data.read.row import Row


def _rows(builder: Any, split: str, name: str, read_file: Callable[[str], Iterator[Row]]) -> Iterator[Row]:
    """`datasets` would retype CSV and JSON, so it reads them only where the card says how, or they are archives."""
    urls = list((builder.config.data_files or {}).get(split, ()))
    has_layout = any(getattr(builder.config, key, None) for key in ("names", "column_names", "field", "skiprows"))
    if urls and builder.name in ("csv", "json") and not has_layout and not any(".zip" in url for url in urls):
        return (row for url in urls for row in read_file(url))
    stream = builder.as_streaming_dataset(split)
    return arrow_rows(stream.with_format("arrow").iter(ROWS_AT_ONCE), name, stream.features)


def hub_rows(
    name: str, preferred: Sequence[str], read_file: Callable[[str], Iterator[Row]], is_quiet: bool = False
) -> Iterator[Row]:
    """`name` is owner/name[:config[:split]]. Without a split, it is the first of the `preferred` that there is."""
    import datasets

    repository, config, split = [*name.split(":"), "", ""][:3]
    number = 0
    try:
        builder = datasets.load_dataset_builder(repository, config or None)
        splits = builder.config.data_files or ()
        if not (split or is_quiet) and "validation" in splits and "train" in preferred:
            console.note(f"{name} has a validation split, which --eval-data {name} takes as held-out data")
        split = split or next((wanted for wanted in preferred if wanted in splits), "train")
        for number, row in enumerate(_rows(builder, split, name, read_file), 1):  # noqa: B007
            yield row
    except UserError:
        raise
    except datasets.exceptions.DatasetNotFoundError:
        raise UserError(
            f"{repository} is no file or folder, and no Hub data set that you can read. Check the spelling; if it is "
            "private or gated, accept its terms and run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # the client's errors have no common base
        gist = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
        raise UserError(
            f"the download of {name} broke off after {number:,} rows ({gist}). Run the same command again."
            if number
            else f"{name} is no file or folder, and cannot be opened on the Hub ({gist}). Check the name, which is "
            "owner/name[:config[:split]], and the connection, or pass local files to --data."
        ) from None
