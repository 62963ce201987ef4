"""Which column of a table holds the corpus. It is named, or it is the only one that could be, in any row."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tl_circuits.core.errors import CircuitsError, is_integer

Kind = Literal["text", "ids", "nested", "other"]  # A nested cell may have text somewhere inside it.
Rows = Iterator[tuple[str, Any]]  # Each value comes with where it is, for errors.

IDS, MASK = "input_ids", "attention_mask"
ADVICE = "Name one with column= (--column)."

_BOOKKEEPING = re.compile(
    r"(.*[_ ])?(id|uid|uuid|guid|idx|index|key|hash|url|path|date|timestamp|labels?|mask|split)|__.*__",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Column:
    name: str | None  # None where the rows are bare values.
    cells: Rows


def matching(names: Sequence[str], wanted: str) -> list[str]:
    """The names that are `wanted`, or else those that differ from it only in case and spaces."""
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().casefold() == wanted.strip().casefold()]


def named_column(names: Sequence[str], column: str | None) -> str | None:
    """The column that the user named, else `text`, else `input_ids`."""
    for wanted in ("text", IDS) if column is None else (column,):
        if found := matching(names, wanted):
            return found[0] if len(found) == 1 else None
    return None


def needed_columns(names: Sequence[str], column: str | None, source: str) -> list[str]:
    """The named column and its mask, so that pictures and sound are never decoded. With none named, all of them."""
    if len(set(names)) < len(names):
        raise CircuitsError(f"{source} has two columns of one name: {list(names)}. Rename one.")
    if (name := named_column(names, column)) is None:
        return list(names)
    return [name, MASK] if name == IDS and MASK in names else [name]


def choose_column(names: Sequence[str], kinds: Mapping[str, set[Kind]], column: str | None, where: str) -> str:
    """`kinds` is what each column holds, over all of its rows."""
    if (named := named_column(names, column)) is not None:
        return named
    if column is not None:
        raise CircuitsError(f"{where} has no single column {column!r}: it has {list(names)}. {ADVICE}")
    candidates = [name for name in names if kinds[name] - {"other"}]
    if len(candidates) == 1:
        only = candidates[0]
        # A list of whole numbers might be anything, so ids are read only from a column that is named.
        if kinds[only] - {"other"} == {"text"} and not _BOOKKEEPING.fullmatch(only.strip()):
            return only
    raise CircuitsError(f"{where} does not show which column holds the text: it has {list(names)}. {ADVICE}")


def is_sequence(value: Any) -> bool:
    """A list, or an array or tensor with at least one axis."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def kind_of(value: Any) -> Kind:
    if isinstance(value, str):
        return "text"
    if isinstance(value, Mapping | bytes):
        return "nested"
    if is_sequence(value) and len(value):
        return "ids" if is_integer(value[0]) else "nested"
    return "other"


def without_padding(ids: Any, mask: Any, where: str) -> Any:
    """A tokenizer's `attention_mask` is 0 where it padded the ids."""
    if not (is_sequence(ids) and is_sequence(mask)):
        return ids
    if len(ids) != len(mask):
        raise CircuitsError(f"{where} has {len(ids)} ids, and {len(mask)} in its {MASK}. Mend or remove it.")
    return np.asarray(ids)[np.asarray(mask) != 0]


def column_of_rows(read_rows: Callable[[], Rows], column: str | None, source: str) -> Column:
    """The corpus in rows that have no schema. `read_rows` starts again from the first each time."""
    first = next((row for _, row in read_rows() if row is not None), None)
    if not isinstance(first, Mapping):
        return Column(None, read_rows())
    name = named_column([str(key) for key in first], column)
    if name is None:
        kinds: dict[str, set[Kind]] = defaultdict(set)
        for _, row in read_rows():
            if isinstance(row, Mapping):
                for key, value in row.items():
                    kinds[str(key)].add(kind_of(value))
        name = choose_column(list(kinds), kinds, column, source)
    return Column(name, _cells(read_rows(), name))


def _cells(rows: Rows, name: str) -> Rows:
    for where, row in rows:
        if not isinstance(row, Mapping):
            yield where, row
            continue
        cells = {str(key): value for key, value in row.items()}
        if name not in cells:
            raise CircuitsError(f"{where} has no {name!r}. Mend or remove it.")
        if name == IDS:
            yield where, without_padding(cells[name], cells.get(MASK), where)
        else:
            yield where, cells[name]
