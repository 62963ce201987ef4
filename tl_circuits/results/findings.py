"""Tables that carry a conclusion of their own."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from tl_circuits.core.heads import Head
from tl_circuits.pictures import charts, paper
from tl_circuits.results.scores import Scores
from tl_circuits.results.tables import Table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TermImportance(Table):
    """Each order's `loss`, and its `reduction` of the loss in nats, which is the `tensor`.

    `split` divides order 1 by layer or by head, if that was asked for.
    """

    split: Table | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InContextScore(Table):
    """`score` is late loss minus early loss, so learning in context makes it negative.

    `tensor` is the loss by position, from position 1.
    """

    score: float
    standard_error: float

    def plot(self) -> Any:
        panels = {"loss (nats)": {"loss": self._frame["loss"]}}
        return charts.lines(self._frame["position"], panels, title=self.title, x_title="position")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PositivityPlane(Table):
    """[head, (QK, OV)] positivity. Induction heads sit where both are near 1."""

    def plot(self) -> Any:
        heads, qk, ov = (list(self._frame[name]) for name in ("head", "qk_positivity", "ov_positivity"))
        return paper.positivity_plane(heads, qk, ov, title=self.title)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InductionCircuit(Table):
    """The circuit's heads, with a row of evidence for each and for each control head.

    `ablations` has the second-copy loss when whole groups of heads or edges are removed. If no head was
    found the result is false, and `reason` says why.
    """

    heads: list[Head]
    previous_token_heads: list[Head]
    suppressors: list[Head]
    control_heads: list[Head]
    ablations: Table
    reason: str | None = None

    def __bool__(self) -> bool:
        return bool(self.heads)

    def plot(self) -> Any:
        return self.ablations.plot()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ResidualSubspaces(Table):
    """For each head, the dimensions that it reads and writes, and its overlap with the two embeddings.

    `spectra` has the singular values of the embedding and the unembedding, and `overlap` compares those
    two, from 0 to 1. `deletion` scores how far each head writes the opposite of what it reads.
    """

    spectra: pd.DataFrame
    overlap: float
    deletion: Scores

    def plot(self) -> Any:
        series = {name: self.spectra[name] / self.spectra[name].max() for name in ("embedding", "unembedding")}
        title = "Singular values of the embedding and unembedding"
        return charts.lines(
            self.spectra["dimension"], {"share of the largest": series}, title=title, x_title="dimension"
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class History(Table):
    """A row for each measurement of a training run; `tensor` is the held-out loss."""

    def _shown(self) -> pd.DataFrame:
        return self._frame.iloc[::-1].dropna(axis=1, how="all")

    def plot(self) -> Any:
        """The phase change shows as a jump in the induction score."""
        wanted = {
            "loss (nats)": ("loss", "held_out_loss"),
            "best head's score": ("previous_token", "induction", "positivity"),
            "in context (nats)": ("second_copy_gain", "in_context_score"),
        }
        panels = {
            unit: {name.replace("_", " "): self._frame[name] for name in names if self._frame[name].notna().any()}
            for unit, names in wanted.items()
        }
        drawn = {unit: series for unit, series in panels.items() if series}
        return charts.lines(self._frame["step"], drawn, title=self.title, x_title="step")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reproduction(Table):
    """The paper's findings, measured afresh. It is true if all of them hold."""

    def __bool__(self) -> bool:
        return bool(self._frame["holds"].all())

    def _preview(self) -> tuple[pd.DataFrame, list[str]]:
        return self._frame, self._remarks()

    def __repr__(self) -> str:
        entry = "{verdict}  {claim}\n       paper: {paper}\n       ours:  {ours}\n       bar:   {bar}"
        rows = self._frame.to_dict("records")
        return "\n".join(
            [*(entry.format(verdict="holds" if row["holds"] else "FAILS", **row) for row in rows), self.title]
        )
