"""Tables that carry a conclusion of their own."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.heads import Head, HeadGrid
from tl_circuits.pictures import charts, paper
from tl_circuits.results.base import Ranking, Summary, ranked_by
from tl_circuits.results.differences import check_shapes, frame_difference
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

    def _difference(self, other: Any) -> dict[str, Any]:
        """The tensor has a place for every position, and the table only for those that count."""
        check_shapes(self.tensor, other.tensor)
        by_row = [replace(result, tensor=result.tensor[result.tensor.isfinite()]) for result in (self, other)]
        return {"_frame": Table._difference(*by_row)["_frame"]}

    def plot(self) -> Any:
        panels = {"loss (nats)": {"loss": self._frame["loss"]}}
        return charts.lines(self._frame["position"], panels, title=self.title, x_title="position")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PositivityPlane(Table):
    """[head, (QK, OV)] positivity. Induction heads sit where both are near 1."""

    def plot(self) -> Any:
        if self._is_difference:
            return super().plot()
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

    def _summary(self) -> Summary:
        heads = HeadGrid(*self.tensor.shape).all()
        return Summary(pd.Series(self.tensor.flatten().tolist(), list(map(str, heads))), "head", "induction score")

    def _difference(self, other: Any) -> dict[str, Any]:
        raise CircuitsError("A circuit is a finding, and has no difference. Subtract two .ablations, or head_scores.")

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

    def _difference(self, other: Any) -> dict[str, Any]:
        return super()._difference(other) | {"spectra": frame_difference(self.spectra, other.spectra, ["dimension"])}

    def plot(self) -> Any:
        if self._is_difference:
            return super().plot()
        series = {name: self.spectra[name] / self.spectra[name].max() for name in ("embedding", "unembedding")}
        title = "Singular values of the embedding and unembedding"
        return charts.lines(
            self.spectra["dimension"], {"share of the largest": series}, title=title, x_title="dimension"
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class History(Table):
    """A row for each measurement of a training run; `tensor` is the held-out loss, which `by=` ranks."""

    def _ranked_by(self, by: Ranking) -> pd.DataFrame:
        return ranked_by(self._frame, "held_out_loss", by)

    def _shown(self) -> pd.DataFrame:
        return self._frame.iloc[::-1].dropna(axis=1, how="all")

    def plot(self) -> Any:
        """The phase change shows as a jump in the induction score."""
        wanted = {
            "loss (nats)": ("loss", "held_out_loss"),
            "accuracy": ("held_out_accuracy",),
            "best head's score": ("previous_token", "induction", "positivity"),
            "in context (nats)": ("second_copy_gain", "in_context_score"),
        }
        measured = self._frame.dropna(axis=1, how="all")
        panels = {
            unit: {name.replace("_", " "): measured[name] for name in names if name in measured}
            for unit, names in wanted.items()
        }
        drawn = {unit: series for unit, series in panels.items() if series}
        return charts.lines(self._frame["step"], drawn, title=self.title, x_title="step")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reproduction(Table):
    """The paper's findings, measured afresh. It is true if all of them hold."""

    def __bool__(self) -> bool:
        return bool(self._frame["holds"].all())

    def _difference(self, other: Any) -> dict[str, Any]:
        raise CircuitsError("Verdicts have no difference. Compare the two .df, or subtract the analyses behind them.")

    def _preview(self) -> tuple[pd.DataFrame, list[str]]:
        return self._frame, self._remarks()

    def __repr__(self) -> str:
        entry = "{verdict}  {claim}\n       paper: {paper}\n       ours:  {ours}\n       bar:   {bar}"
        rows = self._frame.to_dict("records")
        return "\n".join(
            [*(entry.format(verdict="holds" if row["holds"] else "FAILS", **row) for row in rows), self.title]
        )
