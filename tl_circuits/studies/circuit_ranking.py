"""Which edges a circuit of a given size should have, judged by their traced effects."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tl_circuits.core.graph import Edge, Wiring

Indices = NDArray[np.int64]
Effects = NDArray[np.float64]

# Many small edges work against the answer, and by size alone they would crowd out the small ones that help. But a
# circuit that hides a large one explains nothing, so the nodes that work most against it are kept at every size.
_WEIGHT_AGAINST = 0.25
_LARGE_SHARE = 0.1  # Of the whole difference.
_MOST_PROTECTED = 8


@dataclass(frozen=True)
class Evidence:
    """Sums over some pairs, for each edge. Effects are signed so that positive helps the answer."""

    n_pairs: int
    effects: Effects
    helpful: Effects  # Of the positive effects alone.
    squares: Effects

    @classmethod
    def of(cls, by_pair: Effects) -> "Evidence":
        return cls(len(by_pair), by_pair.sum(0), by_pair.clip(min=0).sum(0), np.square(by_pair).sum(0))

    def __add__(self, other: "Evidence") -> "Evidence":
        sums = self.effects + other.effects, self.helpful + other.helpful, self.squares + other.squares
        return Evidence(self.n_pairs + other.n_pairs, *sums)

    @property
    def mean(self) -> Effects:
        return self.effects / self.n_pairs

    @property
    def standard_error(self) -> Effects:
        variance = (self.squares / self.n_pairs - self.mean**2).clip(min=0)
        return np.sqrt(variance / (self.n_pairs - 1 or np.nan))


class EdgeIndex:
    """Every edge, with its ends as numbers: the writers in order from the embedding, and then the logits."""

    def __init__(self, wiring: Wiring) -> None:
        self.edges: list[Edge] = wiring.edges()
        number = {node: index for index, node in enumerate(wiring.writers())}
        self.n_nodes = len(number) + 1
        self.sources = np.array([number[edge.source] for edge in self.edges])
        self.targets = np.array([number.get(edge.target, len(number)) for edge in self.edges])

    def named(self, indices: Indices) -> list[Edge]:
        return [self.edges[index] for index in indices]


class Ranking:
    def __init__(self, index: EdgeIndex, evidence: Evidence) -> None:
        self.sources, self.targets, self.n_nodes = index.sources, index.targets, index.n_nodes
        self.effects = evidence.mean
        self.node_effects = np.bincount(self.sources, self.effects, self.n_nodes)
        # An edge that helps some pairs is needed for their like, even if it averages to nothing.
        worth = np.maximum(evidence.helpful, -_WEIGHT_AGAINST * evidence.effects)
        self._order = np.argsort(-worth, kind="stable")
        against = np.argsort(self.node_effects)[:_MOST_PROTECTED]
        against = against[self.node_effects[against] < -_LARGE_SHARE * abs(self.node_effects[0])]
        self._protected = np.array([edge for node in against for edge in self._route_through(node)], dtype=np.int64)

    def _strongest(self, ends: Indices, node: int) -> int:
        candidates = np.flatnonzero(ends == node)
        return int(candidates[np.abs(self.effects[candidates]).argmax()])

    def _route_through(self, node: int) -> list[int]:
        """The strongest edges back to the embedding and on to the logits, which keep this node connected."""
        route, earlier, later = [], node, node
        while earlier != 0:
            route.append(self._strongest(self.targets, earlier))
            earlier = self.sources[route[-1]]
        while later != self.n_nodes - 1:
            route.append(self._strongest(self.sources, later))
            later = self.targets[route[-1]]
        return route

    def connected(self, kept: Indices) -> Indices:
        """Those on some route from the embedding to the logits. Ablating the others changes nothing at all."""
        while True:
            is_fed, is_read = np.zeros((2, self.n_nodes), dtype=bool)
            is_fed[self.targets[kept]] = is_fed[0] = True
            is_read[self.sources[kept]] = is_read[-1] = True
            is_live = is_fed[self.sources[kept]] & is_read[self.targets[kept]]
            if is_live.all():
                return kept
            kept = kept[is_live]

    def best(self, count: int) -> Indices:
        """What stays connected of the best `count`, largest first."""
        kept = self.connected(np.union1d(self._order[:count], self._protected))
        return kept[np.argsort(-np.abs(self.effects[kept]), kind="stable")]
