"""Eigenvalues of each head's circuit."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from tl_circuits.core import lowrank
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.heads import HeadGrid, HeadsLike
from tl_circuits.pictures import paper
from tl_circuits.results.base import Result
from tl_circuits.results.scores import Scores, counting_axis, head_axis, tidy

_MOST_PANELS = 24


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Spectrum(Result):
    """Complex eigenvalues [layer, head, d_head], largest first. `top` ranks heads by positivity."""

    @property
    def _grid(self) -> HeadGrid:
        return HeadGrid(*self.tensor.shape[:2])

    @property
    def positivity(self) -> Scores:
        """`Re sum(lambda) / sum(abs(lambda))` for each head, from -1 to 1."""
        return Scores(
            title=f"Positivity of {self.title}",
            tensor=lowrank.positivity(self.tensor),
            conventions=self.conventions,
            notes=self.notes,
            _axes=(head_axis(self._grid),),
            _value="positivity",
            _unit="positivity",
        )

    @property
    def df(self) -> pd.DataFrame:
        axes = head_axis(self._grid), counting_axis("eigenvalue", self.tensor.shape[2])
        return tidy(axes, {"real": self.tensor.real, "imaginary": self.tensor.imag, "size": self.tensor.abs()})

    def _ranked(self) -> pd.DataFrame:
        return self.positivity._ranked()

    def plot(self, heads: HeadsLike | None = None) -> Any:
        """A panel for each head. Unless `heads` names them, a large model shows its 24 most extreme."""
        values, positivity = self.tensor.cpu(), lowrank.positivity(self.tensor).cpu()
        chosen = [head for head in self._grid.many(heads) if not positivity[head].isnan()]
        if not chosen:
            raise CircuitsError("None of these heads has eigenvalues to draw. Name a head of a later layer.")
        title = self.title
        if heads is None and len(chosen) > _MOST_PANELS:
            chosen.sort(key=lambda head: float(positivity[head]))
            chosen = sorted(chosen[: _MOST_PANELS // 2] + chosen[-_MOST_PANELS // 2 :])
            title += f": the {_MOST_PANELS} most extreme"
        panels = {f"{head} {positivity[head]:+.2f}": values[head].numpy() for head in chosen}
        return paper.eigenvalue_panels(panels, title=title)
