"""Corpora that are Python objects: lists, arrays, data frames, datasets and generators."""

import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from tl_circuits.core.errors import CircuitsError, is_integer
from tl_circuits.inputs.corpora.arrow import batch_rows
from tl_circuits.inputs.corpora.cells import numbered
from tl_circuits.inputs.corpora.columns import IDS, MASK, Column, column_of_rows, is_sequence, needed_columns


class Replayed:
    """What an iterator gave, kept in a private temporary file so that it can be read again."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        for item in items:
            try:
                pickled = pickle.dumps(item)
            except (pickle.PicklingError, TypeError, AttributeError):
                raise CircuitsError(f"A row is text, ids or a dictionary; got {type(item).__name__}.") from None
            self._file.write(pickled)
        self._end = self._file.tell()

    def __iter__(self) -> Iterator[Any]:
        place = 0
        while place < self._end:
            self._file.seek(place)
            item = pickle.load(self._file)
            place = self._file.tell()
            yield item


def one_split(source: Any, split: str | None) -> Any:
    """A `DatasetDict` gives the split that is named. A tokenizer's output is a table of its own."""
    if not isinstance(source, Mapping):
        if split is not None:
            raise CircuitsError(f"The source has no splits, so none is {split!r}. Leave split out.")
        return source
    if split in source:
        return source[split]
    if split is None and IDS in source:
        ids = source[IDS]
        if not is_sequence(ids) or (len(ids) and not is_sequence(ids[0])):
            return [source]
        masks = source.get(MASK, [None] * len(ids))
        return [{IDS: row, MASK: mask} for row, mask in zip(ids, masks, strict=True)]
    raise CircuitsError(
        f"The source has several parts, {list(source)}. Pass one, such as source['train'], or name it with split=."
    )


def as_array(source: Any) -> Any:
    """A NumPy array if the source is an array, a tensor or a flat list of ids, and otherwise None."""
    if isinstance(source, torch.Tensor):
        source = source.detach().cpu()
        return (source.float() if source.is_floating_point() else source).numpy()
    if isinstance(source, list | tuple | range) and len(source) and all(map(is_integer, source)):
        return np.asarray(source)
    if isinstance(source, np.ndarray) and source.dtype.kind != "O":
        return source
    return None


def _rows(source: Any, column: str | None, name: str) -> Iterable[Any]:
    if isinstance(source, pd.DataFrame):
        names = list(map(str, source.columns))
        needed = source.set_axis(names, axis="columns")[needed_columns(names, column, name)]
        return (dict(zip(needed.columns, row, strict=True)) for row in needed.itertuples(index=False, name=None))
    if isinstance(source, pa.Table):
        return batch_rows(source.to_batches(), column, name)
    return source


def column_of_object(source: Any, column: str | None, name: str) -> Column:
    return column_of_rows(lambda: numbered(_rows(source, column, name), name), column, name)


def narrowed(source: Any, column: str | None) -> Any:
    """A dataset decodes every column that it has, so it keeps only what is needed."""
    names = getattr(source, "column_names", None)
    if names and hasattr(source, "select_columns"):
        return source.select_columns(needed_columns(names, column, "The dataset"))
    return source
