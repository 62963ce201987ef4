"""Signed effects of nodes, perhaps position by position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tl_circuits.core.graph import Node, Wiring
from tl_circuits.core.heads import Head
from tl_circuits.plots import charts
from tl_circuits.plots.style import Figure, token_label
from tl_circuits.results.scores import Axis, Scores

_MOST_ROWS = 32


def node_axis(wiring: Wiring, nodes: Sequence[Node]) -> Axis:
    return {"layer": [wiring.layer(node) for node in nodes], "node": [str(node) for node in nodes]}


def position_axis(positions: Sequence[int]) -> Axis:
    return {"position": list(positions)}


def by_size(frame: pd.DataFrame, column: str = "effect") -> pd.DataFrame:
    return frame.sort_values(column, key=abs, ascending=False, kind="stable")


def _layer_label(layer: int) -> str:
    return "embed" if layer < 0 else str(layer)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NodeEffects(Scores):
    """Effects [node] or [node, position]. `top` ranks them by size, whatever their sign."""

    _nodes: tuple[Node, ...]
    _first_row: Sequence[str]  # The tokens that label the positions.

    def _ranked(self) -> pd.DataFrame:
        return by_size(self.df)

    def plot(self) -> Figure:
        """A map by layer and head, or by layer and position. There each cell is its layer's strongest node."""
        return self._by_head() if self.tensor.ndim == 1 else self._by_position()

    def _by_head(self) -> Figure:
        frame = self.df
        frame = frame[frame["layer"] >= 0] if len(frame) > 1 else frame  # The embedding's would drown the rest.
        column_of = {str(node): node.head if isinstance(node, Head) else np.inf for node in self._nodes}
        frame = frame.assign(column=frame["node"].map(column_of))
        grid, names = (frame.pivot(index="layer", columns="column", values=name) for name in ("effect", "node"))
        columns = ["MLP" if column == np.inf else str(int(column)) for column in grid.columns]
        rows = list(map(_layer_label, grid.index))
        options: dict[str, Any] = {"title": self.title, "x": "head", "y": "layer", "unit": self._unit}
        return charts.heatmap(grid.to_numpy(), rows, columns, names=names.to_numpy(), signed=True, **options)

    def _by_position(self) -> Figure:
        frame, title, row = self.df, self.title, "node"
        if len(self._nodes) > _MOST_ROWS:
            frame, title, row = by_size(frame), f"{title}: each layer's strongest", "layer"
            frame = frame[frame["layer"] >= 0].drop_duplicates(["layer", "position"])
        frame = frame.assign(row=frame[row])
        order = sorted(set(frame["layer"])) if row == "layer" else list(map(str, self._nodes))
        grid, names = (frame.pivot(index="row", columns="position", values=n).loc[order] for n in ("effect", "node"))
        columns = [f"{token_label(self._first_row[position])} {position}" for position in grid.columns]
        options: dict[str, Any] = {"title": title, "x": "position", "y": row, "unit": self._unit}
        return charts.heatmap(
            grid.to_numpy(), list(map(str, order)), columns, names=names.to_numpy(), signed=True, **options
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Patching(NodeEffects):
    """What is lost by patching each node. `clean` and `corrupt` are the measure on the two inputs, unpatched."""

    clean: float
    corrupt: float
