"""Tables as CSV that pandas and a spreadsheet both read as it was meant."""

import csv
import re
from functools import cache

import pandas as pd

from tl_circuits.core.text import printable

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
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def _cell(value: str) -> str:
    text = _CONTROL.sub(lambda match: printable(match[0]), value)
    return f"'{text}" if _MISREAD.search(text) else text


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
