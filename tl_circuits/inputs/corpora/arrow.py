"""Parquet and Arrow, a batch of rows and only the columns needed at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.corpora.columns import ADVICE, IDS, MASK, Column, Kind, Rows, choose_column, without_padding
from tl_circuits.inputs.corpora.compression import unpacked
from tl_circuits.inputs.corpora.formats import File
from tl_circuits.inputs.corpora.notes import shown

_ROWS = 128
_BUFFER = 2**20  # Without one, Parquet's reader holds a whole row group, which is often the whole file.


def _kind(type: Any) -> Kind:
    if pa.types.is_dictionary(type):
        return _kind(type.value_type)
    if str(type) in ("string", "large_string", "string_view"):
        return "text"
    if hasattr(type, "value_type") and pa.types.is_integer(type.value_type):
        return "ids"
    if pa.types.is_nested(type) or "binary" in str(type):
        return "nested"
    return "other"


def _wanted(schema: Any, column: str | None, source: str) -> list[str]:
    """The corpus's column, and then its mask if it has one."""
    kinds: dict[str, set[Kind]] = {field.name: {_kind(field.type)} for field in schema}
    name = choose_column(schema.names, kinds, column, source)
    type = schema.field(name).type
    if _kind(type) not in ("text", "ids") and not pa.types.is_null(type):
        raise CircuitsError(
            f"{source} has {shown(type)} in {name!r}, which is neither text nor lists of ids. "
            f"Its columns are {schema.names}. {ADVICE}"
        )
    return [name, MASK] if name == IDS and MASK in kinds else [name]


def _cells(batches: Iterator[Any], names: list[str], source: str) -> Rows:
    number = 0
    for batch in batches:
        for first in range(0, len(batch), _ROWS):
            columns = [batch.column(name).slice(first, _ROWS).to_pylist() for name in names]
            for cell, *mask in zip(*columns, strict=True):
                number += 1
                where = f"{source}, row {number},"
                yield where, without_padding(cell, mask[0], where) if mask else cell


def column_of_table(table: Any, column: str | None, source: str) -> Column:
    names = _wanted(table.schema, column, source)
    return Column(names[0], _cells(iter(table.to_batches()), names, source))


def _open_arrow(path: Path, stream: Any) -> tuple[Any, Iterator[Any]]:
    """`datasets` writes Arrow's stream format, and Feather is its file format."""
    with path.open("rb") as file:
        is_stream = file.read(6) != b"ARROW1"
    if is_stream:
        reader = pa.ipc.open_stream(stream)
        return reader.schema, iter(reader)
    reader = pa.ipc.open_file(stream)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


@contextmanager
def column_of_file(file: File, column: str | None) -> Iterator[Column]:
    source = shown(file.path)
    with ExitStack() as stack:
        path = stack.enter_context(unpacked(file.path))
        stream = stack.enter_context(path.open("rb"))
        if file.format == "parquet":
            parquet = pq.ParquetFile(stream, buffer_size=_BUFFER, pre_buffer=False)
            names = _wanted(parquet.schema_arrow, column, source)
            batches = parquet.iter_batches(_ROWS, columns=names, use_threads=False)
        else:
            schema, batches = _open_arrow(path, stream)
            names = _wanted(schema, column, source)
        yield Column(names[0], _cells(batches, names, source))
