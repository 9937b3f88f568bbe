"""Parquet and Arrow, without what a table's one schema adds to rows that were JSON."""

import datetime
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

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
