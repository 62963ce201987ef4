"""The text column of JSON Lines, CSV and TSV files, and of datasets."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

from tl_circuits.core.errors import CircuitsError

_DELIMITERS = ",\t;|"
_TITLE_LINES = 20


def _named(names: Iterable[str], column: str | None) -> list[str]:
    exact = [name for name in names if name == column]
    return exact or [name for name in names if name.strip().casefold() == (column or "text").strip().casefold()]


def choose_column(names: Sequence[str], column: str | None, where: object) -> str:
    """The named column, else `text`, else the only candidate."""
    found = _named(names, column) or (list(names) if column is None else [])
    if len(found) != 1:
        problem = f"has no single column {column!r}" if column else "does not show which column holds the text"
        raise CircuitsError(f"{where} {problem}: it has {list(names)}. Name one with column= (--column).")
    return found[0]


def from_mappings(rows: Iterable[tuple[str, Any]], column: str | None) -> Iterator[str]:
    """Each row comes with where it is, for errors. A row may also be a bare string."""
    chosen = None
    for where, row in rows:
        if isinstance(row, Mapping):
            candidates = [str(k) for k, v in row.items() if column or isinstance(v, str) or v is None]
            chosen = chosen or choose_column(candidates, column, where)
            if chosen not in row:
                raise CircuitsError(f"{where} has no {chosen!r}. Mend or remove it.")
            row = row[chosen]
        if not isinstance(row, str | None):
            raise CircuitsError(f"{where} holds {type(row).__name__} where text should be. Mend or remove it.")
        yield row or ""


def from_json_lines(file: IO[str], path: Path, column: str | None) -> Iterator[str]:
    def rows() -> Iterator[tuple[str, Any]]:
        for number, line in enumerate(file, start=1):
            where = f"{path}, line {number},"
            if line := line.strip("\ufeff\x1a \t\n"):
                try:
                    yield where, json.loads(line, strict=False)
                except json.JSONDecodeError as error:
                    raise CircuitsError(f"{where} is not valid JSON ({error.msg}). Mend or remove it.") from None

    return from_mappings(rows(), column)


def _header(lines: list[str], usual: str, column: str | None) -> tuple[int, str]:
    """The header's line and the delimiter. Spreadsheets may put a title or a `sep=` line above it."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
    delimiters = declared[1] if declared else usual + _DELIMITERS
    filled = [number for number, line in enumerate(lines) if line.strip(_DELIMITERS + " \n")][bool(declared) :]
    for number in filled:
        for delimiter in delimiters:
            if _named(next(csv.reader([lines[number]], delimiter=delimiter, skipinitialspace=True)), column):
                return number, delimiter
    return (filled[0], max(delimiters, key=lines[filled[0]].count)) if filled else (len(lines), usual)


def _rows(file: IO[str], skip: int, **dialect: Any) -> Any:
    file.seek(0)
    return csv.reader(islice(file, skip, None), strict=True, **dialect)


def _is_quoted_properly(file: IO[str], skip: int, delimiter: str) -> bool:
    try:
        return len({len(row) for row in _rows(file, skip, delimiter=delimiter) if any(row)}) <= 1
    except csv.Error:
        return False


def from_table(file: IO[str], path: Path, column: str | None, usual: str) -> Iterator[str]:
    limit = csv.field_size_limit(2**31 - 1)
    try:
        lines = list(islice(file, _TITLE_LINES))
        skip, delimiter = _header(lines, usual, column)
        # Many tools write TSV with no quoting, so that a quotation mark is only text.
        bare = delimiter == "\t" and not _is_quoted_properly(file, skip, delimiter)
        padded = skip < len(lines) and f"{delimiter} " in lines[skip]
        quoting = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
        yield from _cells(
            _rows(file, skip, delimiter=delimiter, quoting=quoting, skipinitialspace=padded), path, column, skip
        )
    finally:
        csv.field_size_limit(limit)


def _cells(rows: Any, path: Path, column: str | None, skip: int) -> Iterator[str]:
    if (header := next(rows, None)) is None:
        return
    index = header.index(choose_column([name for name in header if name.strip()], column, path))
    while True:
        where = f"{path}, line {skip + rows.line_num + 1},"
        try:
            row = next(rows, None)
        except csv.Error as error:
            raise CircuitsError(f"{where} is broken ({error}). Check its quotation marks.") from None
        if row is None:
            return
        if not "".join(row).strip("\x1a \t") or row == header:
            continue
        if len(row) < len(header) and not any(header[len(row) :]):
            row += [""] * (len(header) - len(row))
        if len(row) < len(header) or any(row[len(header) :]):
            raise CircuitsError(
                f"{where} has {len(row)} fields where the header has {len(header)}. Quote any delimiter in the text."
            )
        yield row[index]
