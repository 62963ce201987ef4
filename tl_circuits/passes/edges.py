"""Sets of edges as changes. Readers that lose the same sources share one change, so it is worked out only once."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tl_circuits.core.graph import LOGITS, Edge, Mlp, Node, Reader, Wiring
from tl_circuits.model.probe import Part
from tl_circuits.model.support import require
from tl_circuits.model.view import View
from tl_circuits.passes.changes import Change


def require_edges(view: View, readers: Iterable[Reader]) -> None:
    """Refuses a model whose weights can't carry a change to these readers."""
    parts: list[Part] = ["ov"]
    for node, kind in readers:
        if isinstance(node, Mlp):
            parts.append("mlp")
        elif node == LOGITS:
            parts.append("unembed")
        elif kind != "V" or view.has_grouped_queries:
            parts.append("qk")
    require(view, *dict.fromkeys(parts))


def edges_between(wiring: Wiring, sources: list[Node], readers: list[Reader], **options: Any) -> list[Change]:
    """Changes to each reader's edges from those sources that come before it. `options` are `Change`'s."""
    by_depth: dict[int, list[Reader]] = defaultdict(list)
    for reader in readers:
        by_depth[wiring.depth(reader.node)].append(reader)
    changes = []
    for depth, alike in by_depth.items():
        earlier = tuple(source for source in sources if wiring.depth(source) < depth)
        if earlier:
            changes.append(Change(earlier, tuple(alike), **options))
    return changes


def all_but(wiring: Wiring, kept: Iterable[Edge]) -> list[Change]:
    """Changes, as yet without a replacement, to every edge that is not kept."""
    spared_for: dict[Reader, set[Node]] = defaultdict(set)
    for edge in kept:
        spared_for[edge.reader].add(edge.source)
    alike: dict[tuple[int, frozenset[Node]], list[Reader]] = defaultdict(list)
    for reader in wiring.readers():
        alike[wiring.n_writers_before(reader.node), frozenset(spared_for[reader])].append(reader)

    writers, changes = wiring.writers(), []
    for (n_sources, spared), readers in alike.items():
        cut = tuple(source for source in writers[:n_sources] if source not in spared)
        if cut:
            changes.append(Change(cut, tuple(readers)))
    return changes
