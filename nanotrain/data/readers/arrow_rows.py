"""Parquet and Arrow files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nanotrain.common import UserError
from nanotrain.data.readers.row import Row, by_plain_name

PARQUET_MAGIC, ARROW_FILE_MAGIC = b"PAR1", b"ARROW1"
_ROWS_AT_ONCE = 256


def _batches(file: Any) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    magic = file.read(6)
    file.seek(0)
    if magic.startswith(PARQUET_MAGIC):
        yield from parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(_ROWS_AT_ONCE)
    elif magic == ARROW_FILE_MAGIC:
        reader = ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from ipc.open_stream(file)


def arrow_rows(path: Path) -> Iterator[Row]:
    import pyarrow

    number = 0
    try:
        with path.open("rb") as file:
            for batch in _batches(file):
                for first in range(0, len(batch), _ROWS_AT_ONCE):
                    for fields in batch.slice(first, _ROWS_AT_ONCE).to_pylist():
                        number += 1
                        where = f"{path}, row {number}"
                        yield Row(by_plain_name(fields.items(), where), where)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Download or copy it again.") from None
