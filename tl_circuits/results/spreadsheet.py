"""Tables as CSV that pandas and a spreadsheet both read as it was meant."""

import csv
import os
import re
from functools import cache
from pathlib import Path

import pandas as pd

from tl_circuits.core.errors import CircuitsError, first_line

# Text that would be read as something else. It gets a leading apostrophe, which is a spreadsheet's mark for text.
# The pages use this pattern too, so it keeps to what Python and JavaScript share. Case is ignored.
MISREAD = "|".join(
    [
        r"^\s*[=+\-@']",  # A formula, or the mark itself.
        r"^[\t\r]",
        r"^[\s$€£(.]*[0-9][0-9\s.,:/%)e+\-]*$",  # A number, a price or a date.
        r"^\s*(true|false|none|null|nan|inf|infinity|n/?a|<na>|#n/?a.*|1\.#ind|1\.#qnan)\s*$",
        r"^(?![\s\S])",  # Nothing at all.
    ]
)
_MISREAD = re.compile(MISREAD, re.IGNORECASE)

# Control characters are spelt out, as \x1b. So is a backslash that would seem to begin such a spelling.
SPELT_OUT = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\\(?=x[0-9a-f]{2}|ud[89a-f][0-9a-f]{2})"
_SPELLING = re.compile(r"\\(x[0-9a-f]{2}|ud[89a-f][0-9a-f]{2})")


def _cell(value: str) -> str:
    text = re.sub(SPELT_OUT, lambda match: f"\\x{ord(match[0]):02x}", value)
    text = text.encode(errors="backslashreplace").decode()  # UTF-8 can't hold half of a surrogate pair.
    return f"'{text}" if _MISREAD.search(text) else text


def _text(cell: str) -> str:
    return _SPELLING.sub(lambda match: chr(int(match[1][1:], 16)), cell.removeprefix("'"))


def with_plain_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    """Each complex column as two real ones, and float32 with only the digits that it really has."""
    columns = {}
    for name, values in frame.items():
        if pd.api.types.is_complex_dtype(values):
            columns[f"{name}_real"], columns[f"{name}_imaginary"] = values.to_numpy().real, values.to_numpy().imag
        elif values.dtype == "float32":
            columns[name] = values.to_numpy().astype(str).astype(float)
        else:
            columns[name] = values
    return pd.DataFrame(columns, index=frame.index)


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """UTF-8, with the byte-order mark by which Excel knows it. All text is quoted."""
    plain, cell = with_plain_numbers(frame), cache(_cell)  # Most texts recur many times.
    for name in plain.select_dtypes(exclude=["number", "bool"]):
        plain[name] = plain[name].map(lambda value: cell(value) if isinstance(value, str) else value)
    plain.columns = [_cell(str(name)) for name in plain.columns]
    return str(plain.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\r\n")).encode("utf-8-sig")


def read_csv(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read a CSV that a result saved or a page downloaded, with every token exactly as it was.

    In the file, text that a spreadsheet would run or pandas would misread has an apostrophe before it, and control
    characters are spelt out. This undoes both.

    Args:
        path: The file.

    Returns:
        A data frame: the result's `df`, and then its conventions and notes.

    Example:
        >>> import tl_circuits as tlc
        >>> path = tlc.bigrams(tlc.load("mini-0l"), ["="], k=1).save("bigrams.csv")
        >>> tlc.read_csv(path)["token"].tolist()
        ['=']
    """
    try:
        frame = pd.read_csv(Path(path), low_memory=False)
    except (OSError, ValueError, TypeError) as error:
        raise CircuitsError(f"Cannot read {path} ({first_line(error)}). Name a CSV that `save` wrote.") from None
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].map(lambda cell: _text(cell) if isinstance(cell, str) else cell)
    return frame.rename(columns=_text)
