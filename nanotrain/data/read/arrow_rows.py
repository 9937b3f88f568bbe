"""Parquet, Arrow and streamed Hub data sets, without what a table's one schema adds to rows that were JSON."""

import datetime
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from nanotrain.common import UserError, console
from nanotrain.data.read.json_rows import DECODER, shallow
from nanotrain.data.read.row import Row, row_of

MAGICS = _PARQUET, _ARROW_FILE = b"PAR1", b"ARROW1"
ROWS_AT_ONCE = 256


def batches_in(file: BinaryIO) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    magic = file.read(6)
    file.seek(0)
    if magic.startswith(_PARQUET):
        return parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(ROWS_AT_ONCE)
    if magic == _ARROW_FILE:
        reader = ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return ipc.open_stream(file)


def _restored(value: Any, kind: Any) -> Any:
    """A struct has the keys of every row, with null for those that a row lacked; and beside a 0.5, a 2 is 2.0."""
    if isinstance(value, str):
        return shallow(DECODER.decode(value)) if getattr(kind, "extension_name", "") == "arrow.json" else value
    if isinstance(value, dict):
        return {key: _restored(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _restored(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_restored(item, getattr(kind, "value_type", None)) for item in value]
    if isinstance(value, datetime.date):
        return str(value).removesuffix(" 00:00:00")
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53 else value


def class_names(features: Any, schema: Any = None) -> dict[str, dict[int, str]]:
    """Of each ClassLabel column, by the `features` of a data set, or else as `datasets` has stored them in a schema."""
    stored = json.loads((getattr(schema, "metadata", None) or {}).get(b"huggingface", "{}"))
    columns = features.to_dict() if features else stored.get("info", {}).get("features") or {}
    labels = {
        name: kind for name, kind in columns.items() if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"
    }
    return {name: dict(enumerate(kind["names"])) for name, kind in labels.items()}


def with_class_names(fields: Mapping[str, Any], names: Mapping[str, Mapping[int, str]]) -> dict[str, Any]:
    """A number without a name, which is -1, stands for no label."""
    return {column: names[column].get(value) if column in names else value for column, value in fields.items()}


def arrow_rows(batches: Iterable[Any], name: str, features: Any = None) -> Iterator[Row]:
    places = (f"{name}, row {number}" for number in itertools.count(1))
    for batch in (whole.slice(at, ROWS_AT_ONCE) for whole in batches for at in range(0, len(whole), ROWS_AT_ONCE)):
        nested = [(f.name, f.type) for f in batch.schema if f.type.num_fields or hasattr(f.type, "extension_name")]
        names = class_names(features, batch.schema)
        for fields, where in zip(batch.to_pylist(), places, strict=False):
            fields |= {column: _restored(fields[column], kind) for column, kind in nested}
            yield row_of(with_class_names(fields, names).items(), where)


def _hub_split(builder: Any, split: str, name: str, read_file: Callable[[str], Iterator[Row]]) -> Iterator[Row]:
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
        for number, row in enumerate(_hub_split(builder, split, name, read_file), 1):  # noqa: B007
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
