"""A result as plain data: what its JSON and its CSV hold."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from tl_circuits.results.base import Result
from tl_circuits.results.display import findings_of
from tl_circuits.results.spreadsheet import csv_bytes, with_plain_numbers


def plain(value: Any) -> Any:
    """Anything that a result holds, as valid JSON can: NaN and infinity become null, and a head its name."""
    if isinstance(value, Result):
        return record(value)
    if isinstance(value, pd.DataFrame):
        named = value.reset_index(names="name") if pd.api.types.is_string_dtype(value.index) else value
        return plain(with_plain_numbers(named).to_dict("records"))
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):  # A head is a tuple of its own type.
        return [plain(item) for item in value]
    if isinstance(value, complex):
        return {"real": plain(value.real), "imaginary": plain(value.imag)}
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def record(result: Result, rows: pd.DataFrame | None = None) -> dict[str, Any]:
    """Each finding but the tensor, whose numbers are in `rows`. Those are by default the result's `df`."""
    found = findings_of(result)
    del found["tensor"]
    return dict(plain(found | result._derived() | {"rows": result.df if rows is None else rows}))


def result_csv(result: Result, rows: pd.DataFrame | None = None) -> bytes:
    """The rows, then a column for each convention, then the title and notes in the first row of `notes`.

    Comment lines would have been shorter, but neither pandas nor a spreadsheet skips them unless told to.
    """
    frame = pd.DataFrame(result.df if rows is None else rows).reset_index(drop=True)
    for name, value in result.conventions.items():
        frame[f"convention: {name}"] = value if isinstance(value, int | float) else str(value)
    notes = "\n".join(line for line in (result.title, result._numbers_line(), *result.notes) if line)
    frame["notes"] = pd.Series([notes], dtype=object).reindex(frame.index)
    return csv_bytes(frame)
