"""Effects along edges and paths, and the circuits that are chosen from them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.core.graph import Edge, Mlp, Path, Wiring
from tl_circuits.core.heads import Head
from tl_circuits.plots import charts
from tl_circuits.plots.circuit import circuit_diagram
from tl_circuits.plots.style import Figure
from tl_circuits.results.effects import NodeEffects, by_size
from tl_circuits.results.scores import Scores
from tl_circuits.results.tables import Table

_EDGES_DRAWN = 40


def with_plain_kinds(frame: pd.DataFrame) -> pd.DataFrame:
    """pandas would turn a missing kind into NaN. It stays None, so that a row is an edge."""
    kinds = frame["kind"].astype(object)
    return frame.assign(kind=kinds.where(kinds.notna(), None))


def _diagram(wiring: Wiring, frame: pd.DataFrame, k: int, title: str, unit: str) -> Figure:
    check_count("k", k)
    rows = by_size(frame).head(k)
    effects = {wiring.edge((row.source, row.target, row.kind)): row.effect for row in rows.itertuples()}
    title = title if len(frame) <= k else f"{title}: the {k} largest of {len(frame):,}"
    return circuit_diagram(effects, title=title, unit=unit)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NeuronEffects(Table):
    """A row for each neuron, largest first. A layer's add up to its MLP's effect."""

    def _ranked(self) -> pd.DataFrame:
        return by_size(self._frame)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PathEffects(Table):
    """A row for each end-to-end path, largest first."""

    _routes: Mapping[str, Path]
    _subtracts_shared_rows = True

    def _ranked(self) -> pd.DataFrame:
        return by_size(self._frame)

    def plot(self) -> Figure:
        """The edges that these paths use, each with the sum of the paths through it."""
        effects: dict[Edge, float] = defaultdict(float)
        for name, effect in zip(self._frame["path"], self._frame["effect"], strict=True):
            for edge in self._routes[name].edges:
                effects[edge] += effect
        return circuit_diagram(effects, title=self.title, unit=self._unit)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Graph(Scores):
    """Each edge's share of `total`, which is `clean` minus `corrupt`. `top` ranks edges by size, whatever their sign.

    `nodes` has all that each writer sends on, `neurons` the same inside the MLPs, and `paths` the largest routes from
    the embedding to the logits.
    """

    total: float
    total_error: float
    clean: float
    corrupt: float
    nodes: NodeEffects
    neurons: NeuronEffects
    paths: PathEffects
    _wiring: Wiring

    @property
    def df(self) -> pd.DataFrame:
        return with_plain_kinds(super().df)

    @property
    def positions(self) -> NodeEffects:
        """`nodes`, position by position."""
        if self.tensor.ndim == 1:
            raise CircuitsError("This trace has no positions. Make it with by_position=True.")
        return self.nodes

    def _ranked(self) -> pd.DataFrame:
        return by_size(self.df)

    def plot(self, k: int = _EDGES_DRAWN) -> Figure:
        """A circuit diagram of the `k` largest edges."""
        effects = self.tensor if self.tensor.ndim == 1 else self.tensor.sum(1)
        frame = pd.DataFrame(dict(self._axes[0]) | {"effect": effects.cpu().numpy()})
        return _diagram(self._wiring, frame, k, self.title, self._unit)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Curve(Table):
    """`faithfulness` by the number of `edges` kept, on the held-out pairs."""

    def plot(self) -> Figure:
        series = {"held-out pairs": self._frame["faithfulness"]}
        figure = charts.lines(self._frame["edges"], {"faithfulness": series}, title=self.title, x_title="edges kept")
        return figure.update_traces(mode="lines+markers", error_y={"array": self._frame["standard_error"]})


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Circuit(Table):
    """A set of `edges`, with a row for each and its traced effect. It is true if it keeps the share that was asked.

    `faithfulness` is `(kept - corrupt) / (clean - corrupt)` on held-out pairs, with every other edge ablated.
    `control` is the same for a random set of as many other edges. `heads` and `mlps` are its nodes, largest first.
    """

    edges: list[Edge]
    heads: list[Head]
    mlps: list[Mlp]
    faithfulness: float
    standard_error: float
    control: float
    curve: Curve
    _wiring: Wiring
    _is_faithful: bool

    def __bool__(self) -> bool:
        return self._is_faithful

    def _difference(self, other: Any) -> dict[str, Any]:
        raise CircuitsError("A circuit is a finding, and has no difference. Subtract two results of trace.")

    def _ranked(self) -> pd.DataFrame:
        return by_size(self._frame)

    def plot(self, k: int = _EDGES_DRAWN) -> Figure:
        """A circuit diagram of its `k` largest edges."""
        return _diagram(self._wiring, self._frame, k, self.title, self._unit)
