"""The numbers of an explanation as results, so that they print, plot and save like any other."""

import pandas as pd

from tl_circuits.model.view import View
from tl_circuits.results.display import Display
from tl_circuits.results.tables import Table, columns_of


def as_table(view: View, frame: pd.DataFrame, title: str, *, value: str, unit: str, names: list[str]) -> Table:
    """`value` is the main column, and `names` are the columns that say which row is which."""
    return Table(
        title=title,
        tensor=columns_of(frame, value, view.empty),
        rows=frame.reset_index(drop=True),
        display=Display(
            value, unit, label=" ".join(f"{{{name}}}" for name in names), of=" and ".join(names), signed=True
        ),
    )
