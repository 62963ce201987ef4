"""The parts of `a - b` that all results share."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.results.display import findings_of

_ERRORS_NOTE = "Standard errors are combined as if the two results were independent."


def refuse(what_differs: str, remedy: str = "Run the same analysis, with the same options, on both.") -> CircuitsError:
    return CircuitsError(f"Only like results can be subtracted, and these differ in {what_differs}. {remedy}")


def check_shapes(ours: Tensor, theirs: Tensor) -> None:
    if ours.shape != theirs.shape:
        raise refuse(f"shape: {list(ours.shape)} and {list(theirs.shape)}")


def difference(name: str, ours: Any, theirs: Any) -> Any:
    """Of two numbers, columns or tensors. Errors don't cancel: their squares add."""
    if isinstance(theirs, Tensor):
        theirs = theirs.to(ours.device)
    if name.endswith("error"):
        return (ours**2 + theirs**2) ** 0.5
    return ours - theirs


def extras_difference(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A verdict of true or false has no difference, and is dropped."""
    numeric = [name for name, values in ours.items() if name in theirs and values.dtype != torch.bool]
    return {name: difference(name, ours[name], theirs[name]) for name in numeric}


def frame_difference(ours: pd.DataFrame, theirs: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Of two frames whose rows line up. Words that differ are both shown."""
    columns = {}
    for name in ours.columns.intersection(theirs.columns, sort=False):
        first, second = ours[name], theirs[name]
        if name in keys:
            columns[name] = first
        elif pd.api.types.is_numeric_dtype(first) and first.dtype != bool and not name.endswith("_id"):
            columns[name] = difference(name, first, second)
        elif first.equals(second):
            columns[name] = first
        else:
            columns[name] = [a if a == b else f"{a} vs {b}" for a, b in zip(first, second, strict=True)]
    return pd.DataFrame(columns)


def shared_fields(ours: Any, theirs: Any, but_for: Collection[str]) -> dict[str, Any]:
    """The title, conventions and notes of a difference, and the difference of each public number."""
    changes: dict[str, Any] = {}
    for name, first in findings_of(ours).items():
        second = getattr(theirs, name)
        is_number = isinstance(first, float | Tensor) or hasattr(first, "conventions")
        if is_number and name not in but_for:
            changes[name] = None if second is None else difference(name, first, second)

    conventions = {}
    for name in {**ours.conventions, **theirs.conventions}:
        first, second = ours.conventions.get(name), theirs.conventions.get(name)
        conventions[name] = first if first == second else f"{first} vs {second}"
    is_same_title = ours.title == theirs.title
    has_errors = "standard_error" in getattr(ours, "extras", getattr(ours, "rows", ())) or "standard_error" in changes
    notes = (*ours.notes, *theirs.notes, *([_ERRORS_NOTE] if has_errors else []))
    return changes | {
        "title": f"{ours.title}: first minus second" if is_same_title else f"({ours.title}) minus ({theirs.title})",
        "conventions": conventions,
        "notes": tuple(dict.fromkeys(notes)),
        "is_difference": True,
    }


def token_notes(ours: Tensor, theirs: Tensor) -> tuple[str, ...]:
    if torch.equal(ours, theirs):
        return ()
    return ("The two inputs differ. Positions are labelled with the first one's tokens.",)
