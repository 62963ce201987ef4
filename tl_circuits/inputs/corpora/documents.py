"""Whatever a user calls a corpus, as a stream of documents."""

import os
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tl_circuits.core.atomic import protect
from tl_circuits.core.corpus import File, Source
from tl_circuits.core.errors import CircuitsError, is_integer
from tl_circuits.inputs.corpora import arrow, cells, delimited, in_memory
from tl_circuits.inputs.corpora.cells import Document, Text, documents_of, documents_of_array, numbered
from tl_circuits.inputs.corpora.columns import Column, column_of_rows
from tl_circuits.inputs.corpora.files import Finder, names_files, standard_library
from tl_circuits.inputs.corpora.formats import codec_name, naming_damage, open_text, unpacked
from tl_circuits.inputs.corpora.json_rows import json_rows
from tl_circuits.inputs.corpora.notes import Notes, shown


class Documents:
    """It can be read more than once: to train a tokenizer, and then to tokenise.

    Each document comes with its `Source`, which is new at each reading, for the reader to count in.
    """

    def __init__(
        self, source: Any, column: str | int | None, split: str | None, header: bool, encoding: str | None = None
    ) -> None:
        if not (isinstance(column, str | None) or is_integer(column)):
            raise CircuitsError(f"column is the name of one column; got {column!r}.")
        if not isinstance(split, str | None):
            raise CircuitsError(f"split is the name of one split; got {split!r}.")
        codec_name(encoding)
        self.column = None if column is None else str(column)
        self.header, self.notes = header, Notes()
        self.sources: list[Source] = []
        self.files: list[File] = []
        self.object: Any = None

        finder = Finder(self.column, split, encoding, self.notes)
        if isinstance(source, Iterator):
            source = _repeatable(source)
        is_list = isinstance(source, list | tuple) and len(source) > 0
        if is_list and isinstance(source[0], File):
            self.files = source
        elif isinstance(source, str | os.PathLike):
            self.files = finder.find([source])
        elif is_list and names_files(source):
            self.files = finder.find(source)
        elif (part := in_memory.one_split(source, split)) is None:
            self.files = finder.find(standard_library())
        elif isinstance(part, Iterable | pa.Table) and not isinstance(part, bytes | str):
            part = in_memory.narrowed(part, self.column)
            # Without a length it may be a stream, which gives each row only once.
            self.object = part if isinstance(part, Sized | in_memory.Replayed) else in_memory.Replayed(part)
        else:
            raise CircuitsError(
                "A source is a path, a list of paths or of texts, an array of ids, a pandas data frame or a dataset; "
                f"got {type(part).__name__}."
            )
        protect(file.path for file in self.files)

    def __iter__(self) -> Iterator[tuple[Source, Document]]:
        self.sources = []
        if self.object is not None:
            kind = "iterator" if isinstance(self.object, in_memory.Replayed) else type(self.object).__name__
            source = self._begin(f"the {kind}")
            yield from ((source, document) for document in self._of_object(source))
        for file in self.files:
            source = self._begin(shown(file.path), file)
            with naming_damage(file.path):
                yield from ((source, document) for document in self._of_file(file, source))
        if self.column is not None and all(source.column is None for source in self.sources):
            self.notes.warn(f"The source has no columns, so column={self.column!r} was not used.")

    def _begin(self, name: str, file: File | None = None) -> Source:
        self.sources.append(Source(name, file=file))
        return self.sources[-1]

    def _of_object(self, source: Source) -> Iterator[Document]:
        name = source.name.replace("the", "The", 1)
        if (array := in_memory.as_array(self.object)) is not None:
            return documents_of_array(lambda: array, name, self.notes)
        return self._of_column(in_memory.column_of_object(self.object, self.column, name), source, name)

    def _of_column(self, column: Column, source: Source, name: str) -> Iterator[Document]:
        source.column = column.name
        return documents_of(column, name, self.notes)

    def _of_file(self, file: File, source: Source) -> Iterator[Document]:
        name = source.name
        if file.format == "text":
            yield Text(_pieces(file))
        elif file.format in ("csv", "tsv"):
            with delimited.column_of_file(file, self.column, self.header, self.notes) as column:
                yield from self._of_column(column, source, name)
        elif file.format in ("json", "jsonl"):
            column = column_of_rows(lambda: json_rows(file, self.column), self.column, name)
            yield from self._of_column(column, source, name)
        elif file.format == "npy":
            with unpacked(file.path) as path:
                yield from documents_of_array(lambda: _open_npy(path, name), name, self.notes)
        else:
            rows = arrow.parquet_rows if file.format == "parquet" else arrow.arrow_rows
            with unpacked(file.path) as path:
                column = column_of_rows(lambda: numbered(rows(path, self.column, name), name), self.column, name)
                yield from self._of_column(column, source, name)


def _repeatable(items: Iterator[Any]) -> Any:
    """Names of files and flat ids are few or small enough for a list. Documents wait on disk."""
    first = list(islice(items, 1000))
    if names_files(first) or all(map(is_integer, first)):
        return [*first, *items]
    return in_memory.Replayed(chain(first, items))


def _pieces(file: File) -> Iterator[str]:
    with naming_damage(file.path), open_text(file) as stream:
        while piece := stream.read(cells.PIECE):
            yield piece


def _open_npy(path: Path, name: str) -> Any:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise CircuitsError(
            f"{name} is damaged, or holds Python objects, which are never unpickled ({shown(error)}). "
            "Save one array of whole numbers with numpy.save."
        ) from None
