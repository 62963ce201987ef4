"""Which edges a circuit of a given size should have, judged by their traced effects."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tl_circuits.core.graph import LOGITS, Edge, Wiring

Indices = NDArray[np.int64]
Effects = NDArray[np.float64]

# Many small edges work against the answer, and by size alone they would crowd out the small ones that help. But a
# circuit that hides a large one explains nothing, so the nodes that work most against it are kept at every size.
_WEIGHT_AGAINST = 0.25
_LARGE_SHARE = 0.1  # Of the whole difference.
_MOST_PROTECTED = 8

_EMBEDDING = 0  # Its number among the nodes.


@dataclass(frozen=True)
class Evidence:
    """Sums over some pairs, for each edge. Effects are signed so that positive helps the answer."""

    n_pairs: int
    effects: Effects
    helpful: Effects  # Of the positive effects alone.
    squares: Effects

    @classmethod
    def of_means(cls, n_pairs: int, mean: Effects, standard_error: Effects, helpful_mean: Effects) -> "Evidence":
        variance = (n_pairs - 1) * np.nan_to_num(standard_error) ** 2  # One pair has no error, and no variance.
        return cls(n_pairs, n_pairs * mean, n_pairs * helpful_mean, n_pairs * (variance + mean**2))

    @classmethod
    def pooled(cls, parts: list["Evidence"]) -> "Evidence":
        return cls(
            n_pairs=sum(part.n_pairs for part in parts),
            effects=np.sum([part.effects for part in parts], axis=0),
            helpful=np.sum([part.helpful for part in parts], axis=0),
            squares=np.sum([part.squares for part in parts], axis=0),
        )

    @property
    def mean(self) -> Effects:
        return self.effects / self.n_pairs

    @property
    def standard_error(self) -> Effects:
        if self.n_pairs == 1:
            return np.full_like(self.effects, np.nan)
        variance = (self.squares / self.n_pairs - self.mean**2).clip(min=0)
        return np.sqrt(variance / (self.n_pairs - 1))


class EdgeIndex:
    """Every edge, with its ends as numbers: the writers in order from the embedding, and then the logits."""

    def __init__(self, wiring: Wiring) -> None:
        self.edges: list[Edge] = wiring.edges()
        number = {node: index for index, node in enumerate([*wiring.writers(), LOGITS])}
        self.n_nodes = len(number)
        self.sources = np.array([number[edge.source] for edge in self.edges])
        self.targets = np.array([number[edge.target] for edge in self.edges])

    def named(self, indices: Indices) -> list[Edge]:
        return [self.edges[index] for index in indices]


class Ranking:
    """The edges in order of their worth to a circuit."""

    def __init__(self, index: EdgeIndex, evidence: Evidence) -> None:
        self.sources, self.targets, self.n_nodes = index.sources, index.targets, index.n_nodes
        self._logits = index.n_nodes - 1
        self.effects = evidence.mean
        self.node_effects = np.bincount(self.sources, weights=self.effects, minlength=self.n_nodes)
        # An edge that helps some pairs is needed for their like, even if it averages to nothing.
        worth = np.maximum(evidence.helpful, -_WEIGHT_AGAINST * evidence.effects)
        self._order = np.argsort(-worth, kind="stable")
        self._protected = self._edges_of_nodes_against()

    def _edges_of_nodes_against(self) -> Indices:
        whole_difference = abs(self.node_effects[_EMBEDDING])
        edges = []
        for node in np.argsort(self.node_effects)[:_MOST_PROTECTED]:
            if self.node_effects[node] < -_LARGE_SHARE * whole_difference:
                edges += self._route_through(node)
        return np.array(edges, dtype=np.int64)

    def _strongest(self, ends: Indices, node: int) -> int:
        """Of the edges that have this node at one end. `ends` is `sources` or `targets`."""
        candidates = np.flatnonzero(ends == node)
        return int(candidates[np.abs(self.effects[candidates]).argmax()])

    def _route_through(self, node: int) -> list[int]:
        """The strongest edges back to the embedding and on to the logits, which keep this node connected."""
        route = []
        earlier = node
        while earlier != _EMBEDDING:
            route.append(self._strongest(self.targets, earlier))
            earlier = self.sources[route[-1]]
        later = node
        while later != self._logits:
            route.append(self._strongest(self.sources, later))
            later = self.targets[route[-1]]
        return route

    def _connected(self, kept: Indices) -> Indices:
        """Those on some route from the embedding to the logits. Ablating the others changes nothing at all."""
        while True:  # Dropping one dead end may leave another.
            sources, targets = self.sources[kept], self.targets[kept]
            is_fed = np.isin(sources, targets) | (sources == _EMBEDDING)
            is_read = np.isin(targets, sources) | (targets == self._logits)
            is_live = is_fed & is_read
            if is_live.all():
                return kept
            kept = kept[is_live]

    def best(self, count: int) -> Indices:
        """What stays connected of the best `count`, largest first."""
        kept = self._connected(np.union1d(self._order[:count], self._protected))
        return kept[np.argsort(-np.abs(self.effects[kept]), kind="stable")]
