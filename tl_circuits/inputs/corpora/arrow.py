"""The rows of Parquet and Arrow, a batch and only the columns needed at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tl_circuits.inputs.corpora.columns import needed_columns

_ROWS = 128
_BUFFER = 2**20  # Without one, Parquet's reader holds a whole row group, which is often the whole file.


def batch_rows(batches: Iterable[Any], column: str | None, source: str) -> Iterator[dict[str, Any]]:
    for batch in batches:
        needed = batch.select(needed_columns(batch.schema.names, column, source))
        for first in range(0, len(needed), _ROWS):
            yield from needed.slice(first, _ROWS).to_pylist()


def parquet_rows(path: Path, column: str | None, source: str) -> Iterator[dict[str, Any]]:
    with path.open("rb") as stream:
        parquet = pq.ParquetFile(stream, buffer_size=_BUFFER, pre_buffer=False)
        names = needed_columns(parquet.schema_arrow.names, column, source)
        yield from batch_rows(parquet.iter_batches(_ROWS, columns=names, use_threads=False), column, source)


def arrow_rows(path: Path, column: str | None, source: str) -> Iterator[dict[str, Any]]:
    """Arrow has two layouts: Feather's has an index, and the one that `datasets` writes has none."""
    with path.open("rb") as stream:
        try:
            indexed = pa.ipc.open_file(stream)
            batches = map(indexed.get_batch, range(indexed.num_record_batches))
        except pa.ArrowInvalid:
            stream.seek(0)
            batches = pa.ipc.open_stream(stream)
        yield from batch_rows(batches, column, source)
