"""What a training run measured as it went."""

from dataclasses import dataclass

import pandas as pd

from tl_circuits.plots import charts
from tl_circuits.plots.style import Figure
from tl_circuits.results.base import Ranking, ranked_by
from tl_circuits.results.tables import Table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class History(Table):
    """A row for each measurement of a training run; `tensor` is the held-out loss, which `by=` ranks."""

    def _ranked_by(self, by: Ranking) -> pd.DataFrame:
        return ranked_by(self.rows, "held_out_loss", by)

    def _shown(self) -> pd.DataFrame:
        return self.rows.iloc[::-1].dropna(axis=1, how="all")

    def plot(self) -> Figure:
        """The phase change shows as a jump in the induction score."""
        wanted = {
            "loss (nats)": ("loss", "held_out_loss"),
            "accuracy": ("held_out_accuracy",),
            "best head's score": ("previous_token", "induction", "positivity"),
            "in context (nats)": ("second_copy_gain", "in_context_score"),
        }
        measured = self.rows.dropna(axis=1, how="all")
        panels = {
            unit: {name.replace("_", " "): measured[name] for name in names if name in measured}
            for unit, names in wanted.items()
        }
        drawn = {unit: series for unit, series in panels.items() if series}
        return charts.lines(self.rows["step"], drawn, title=self.title, x_title="step")
