"""Which edges a circuit of a given size should have, judged by their traced effects."""

import numpy as np
from numpy.typing import NDArray

from tl_circuits.core.graph import Edge, Wiring

Indices = NDArray[np.int64]

# Many small edges work against the answer, and by size alone they would crowd out the small ones that help. But a
# circuit that hides a large one explains nothing, so those are kept at every size.
_WEIGHT_AGAINST = 0.25
_LARGE_SHARE = 0.1  # Of the whole difference, for a node.
_MOST_PROTECTED = 8


class Ranking:
    """`effects` are in the order of `Wiring.edges`, and signed so that positive helps the answer."""

    def __init__(self, wiring: Wiring, effects: NDArray[np.floating]) -> None:
        self.edges: list[Edge] = wiring.edges()
        self.effects, self.n_nodes = effects, len(wiring.writers()) + 1  # The logits are the last node.
        number = {node: index for index, node in enumerate(wiring.writers())}
        self.sources = np.array([number[edge.source] for edge in self.edges])
        self.targets = np.array([number.get(edge.target, self.n_nodes - 1) for edge in self.edges])
        self.node_effects = np.bincount(self.sources, effects, self.n_nodes)
        self._order = np.argsort(-np.where(effects > 0, effects, -_WEIGHT_AGAINST * effects), kind="stable")
        against = np.argsort(self.node_effects)[:_MOST_PROTECTED]
        against = against[self.node_effects[against] < -_LARGE_SHARE * self.node_effects[0]]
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
