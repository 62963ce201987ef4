"""The rows of a JSON file, whether it holds one a line or an array of them, read one at a time."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any

from tl_circuits.core.devices import CPU, check_fits
from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.corpora.columns import Rows, named_column
from tl_circuits.inputs.corpora.formats import File
from tl_circuits.inputs.corpora.notes import shown

_BLOCK = 2**18
_BLANK = re.compile("[ \t\n\ufeff\x1a]*")
_BYTES_A_CHARACTER = 16  # Once it is parsed into Python's objects.
_LONGEST_LITERAL = 32  # A block that ends inside a number, an escape or `null` fails this near its end.
_DECODER = json.JSONDecoder(strict=False, parse_float=Decimal)  # A Decimal keeps 3.10 as it was written.


class NotJson(CircuitsError):
    """A file that is named as JSON but does not parse."""


class _Window:
    """A stretch of the file, from which `json` takes one value at a time. By itself it only parses whole files."""

    def __init__(self, stream: IO[str], name: str) -> None:
        self.stream, self.name = stream, name
        self.text, self.at, self.line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line},"

    def _read_more(self) -> bool:
        unread = self.text[self.at :]
        if len(unread) > 16 * _BLOCK:
            needed = 2 * len(unread) * _BYTES_A_CHARACTER
            check_fits(f"The JSON value at {self.where}", needed, CPU, "Save it as JSON Lines, a document a line.")
        more = self.stream.read(max(_BLOCK, len(unread)))
        self.text, self.at = unread + more, 0
        return bool(more)

    def _move_to(self, place: int) -> None:
        self.line += self.text.count("\n", self.at, place)
        self.at = place

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end of the file."""
        while True:
            blank = _BLANK.match(self.text, self.at)
            self._move_to(blank.end() if blank else self.at)
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        if found:
            self.at += 1
        return found

    def invalid(self, reason: str) -> NotJson:
        return NotJson(f"{self.where} is not valid JSON ({reason}). Mend or remove it.")

    def value(self) -> tuple[str, Any]:
        self.peek()
        where = self.where
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                near_the_end = error.pos > len(self.text) - _LONGEST_LITERAL
                if (near_the_end or error.msg.startswith("Unterminated string")) and self._read_more():
                    continue
                raise self.invalid(error.msg) from None
            except (RecursionError, ValueError):
                raise self.invalid("it is nested too deeply, or has too long a number") from None
            length = end - self.at
            if end > len(self.text) - _LONGEST_LITERAL and self._read_more():
                continue  # A number may go on in the next block.
            self._move_to(self.at + length)
            return where, value


def _items(window: _Window) -> Rows:
    """The items of an array whose opening bracket has been taken."""
    if window.take("]"):
        return
    while True:
        yield window.value()
        if window.take("]"):
            return
        if not window.take(","):
            raise window.invalid("Expecting ',' or ']'")


def _values(window: _Window) -> Rows:
    while window.peek():
        yield window.value()


def json_rows(file: File, column: str | None) -> Rows:
    with file.open_text() as stream:
        window = _Window(stream, shown(file.path))
        if window.take("["):
            opening = window.peek()
            if not opening.isdigit():
                yield from _items(window)
                if window.peek():
                    raise window.invalid("more follows the array, but each row should be an object or a string")
                return
            # It was not an array of rows, but the first row of ids.
            yield window.where, [id for _, id in _items(window)]
            yield from _values(window)
            return
        rows = _values(window)
        first = list(islice(rows, 2))
        if len(first) == 1 and isinstance(first[0][1], dict) and file.format == "json":
            for number, row in enumerate(_unwrapped(first[0][1], column), start=1):
                yield f"{window.name}, row {number},", row
        else:
            yield from chain(first, rows)


def _unwrapped(whole: dict[str, Any], column: str | None) -> Iterator[Any]:
    """The rows of a file that is one object: a table by columns, a wrapper round a list of rows, or one row."""
    if (name := named_column(list(whole), column)) is not None:
        cells = whole[name]
        if isinstance(cells, dict) and all(key.isdigit() for key in cells):  # As pandas writes a column.
            whole = {key: list(value.values()) for key, value in whole.items() if isinstance(value, dict)}
            cells = whole[name]
        if not (isinstance(cells, list) and cells and isinstance(cells[0], str | list | None)):
            return iter([whole])
        columns = {key: value for key, value in whole.items() if isinstance(value, list) and len(value) == len(cells)}
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    lists = [value for value in whole.values() if isinstance(value, list)]
    wraps_rows = len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict)
    if wraps_rows and named_column(list(lists[0][0]), column) is not None:
        return iter(lists[0])
    return iter([whole])
