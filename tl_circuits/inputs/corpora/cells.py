"""Documents, and how a column's cells and an array's rows become them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch

from tl_circuits.core.corpus import Ids
from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.corpora.columns import ADVICE, IDS, Column, Rows, is_sequence
from tl_circuits.inputs.corpora.notes import Notes

PIECE = 2**16  # Characters of a document that are read at a time.


@dataclass(frozen=True)
class Text:
    pieces: Iterable[str]  # Consecutive, and to be read before the next document is asked for.


@dataclass(frozen=True)
class Tokens:
    """One document that is already tokenised."""

    ids: Ids
    where: str


@dataclass(frozen=True)
class TokenStream:
    """Tokenised documents, already joined into one flat array."""

    pieces: Iterable[Ids]
    where: str


Document = Text | Tokens | TokenStream


def _text(text: str) -> Text:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.isascii():  # Half of a surrogate pair is no character, and becomes U+FFFD.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return Text(text[at : at + PIECE] for at in range(0, len(text), PIECE))


def _ids(value: Any, where: str) -> Ids:
    refusal = f"{where} holds a list that is not of whole numbers, so it is neither text nor ids. {ADVICE}"
    try:
        ids = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    except (ValueError, TypeError):
        raise CircuitsError(refusal) from None
    if ids.size and (ids.ndim != 1 or ids.dtype.kind not in "iu"):
        raise CircuitsError(refusal)
    return ids.astype(np.int64).ravel()


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)


def documents_of(column: Column, source: str, notes: Notes) -> Iterator[Document]:
    """A document for each cell. An empty cell gives an empty one, so that it is counted as skipped."""
    held = None  # What the column has held so far: "text" or "ids".
    numbers = 0
    for where, cell in column.cells:
        if is_sequence(cell) and held != "text" and not numbers:
            held = "ids"
            yield Tokens(_ids(cell, where), where)
        elif isinstance(cell, str) and held != "ids" and column.name != IDS:
            held = "text"
            yield _text(cell)
        elif pd.api.types.is_scalar(cell) and pd.isna(cell):
            yield Text(())
        elif _is_number(cell) and held != "ids" and column.name != IDS:
            numbers += 1  # Spreadsheets and pandas turn a text such as 1984 into a number.
            yield _text(str(cell))
        else:
            expected = "a list of ids" if held == "ids" or column.name == IDS else "text"
            raise CircuitsError(f"{where} holds {type(cell).__name__} where {expected} should be. Mend or remove it.")
    if numbers and held is None:
        raise CircuitsError(f"{source} has only numbers where text should be. Check which column it is in. {ADVICE}")
    if numbers:
        notes.warn(f"{source} has a number in place of text in {numbers:,} rows, and each was read as it is written.")


def documents_of_array(open_array: Callable[[], Any], source: str, notes: Notes) -> Iterator[Document]:
    """A flat array of ids, or rows of ids, or texts.

    The array is opened anew for each piece, because a memory map holds on to the pages that it has read.
    """
    shape, dtype = open_array().shape, open_array().dtype
    is_ids = dtype.kind in "iu" and len(shape) in (1, 2)
    is_texts = dtype.kind in "UO" and len(shape) == 1
    if not (is_ids or is_texts):
        raise CircuitsError(
            f"{source} is {dtype} shaped {list(shape)}. Ids are whole numbers, shaped [tokens] or [documents, tokens]."
        )
    row_bytes = max(1, dtype.itemsize * int(np.prod(shape[1:])))
    step = max(1, 8 * PIECE // row_bytes)
    blocks = (np.array(open_array()[at : at + step]) for at in range(0, shape[0], step))
    if is_ids and len(shape) == 1:
        yield TokenStream((block.astype(np.int64) for block in blocks), source)
    else:
        rows = numbered((row for block in blocks for row in block), source)
        yield from documents_of(Column(None, rows), source, notes)


def numbered(rows: Iterable[Any], source: str) -> Rows:
    return ((f"{source}, row {number},", row) for number, row in enumerate(rows, start=1))
