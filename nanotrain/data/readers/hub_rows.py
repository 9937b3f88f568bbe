"""Data sets on the Hugging Face Hub, streamed."""

from collections.abc import Iterator

from nanotrain.common import UserError
from nanotrain.data.readers.row import Row, by_plain_name


def _gist(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.400}"


def hub_rows(name: str) -> Iterator[Row]:
    """`name` is owner/name[:config[:split]]."""
    import datasets

    repository, config, split = [*name.split(":"), "", ""][:3]
    try:
        rows = iter(datasets.load_dataset(repository, config or None, split=split or "train", streaming=True))
    except datasets.exceptions.DatasetNotFoundError:
        raise UserError(
            f"{repository} is no file or folder, and no Hub data set that you can read. Check the spelling; if it is "
            "private or gated, accept its terms and run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # the client's errors have no common base
        raise UserError(
            f"{name} is no file or folder, and cannot be opened on the Hub ({_gist(error)}). Check the name, which is "
            "owner/name[:config[:split]], and the connection, or pass local files to --data."
        ) from None
    number = 0
    while True:
        try:
            fields = next(rows, None)
        except Exception as error:
            raise UserError(
                f"the download of {name} broke off after {number:,} rows ({_gist(error)}). Run the same command again."
            ) from None
        if fields is None:
            return
        number += 1
        where = f"{name}, row {number}"
        yield Row(by_plain_name(fields.items(), where), where)
