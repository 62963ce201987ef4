"""Tables that carry a conclusion of their own."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.heads import Head, HeadGrid
from tl_circuits.pictures import charts, paper
from tl_circuits.results.base import Summary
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
