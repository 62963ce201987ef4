"""Random circuits of the same size as a real one, to show what size alone is worth."""

import random

from tl_circuits.circuits.search.masks import Edges, Mask
from tl_circuits.core.devices import CPU

N_CONTROLS = 4
_TRIES = 20  # For each edge.


def _connected_edges(edges: Edges, size: int, draw: random.Random) -> list[int]:
    """Routes are drawn backwards from a node that the circuit has, until they reach another.

    Edges drawn one by one would seldom join the embedding to the logits, and would score 0 whatever the model did.
    """
    sources, targets = edges.sources.tolist(), edges.targets.tolist()
    into: dict[int, list[int]] = {}
    for edge, target in enumerate(targets):
        into.setdefault(target, []).append(edge)
    chosen: set[int] = set()
    readers = [max(targets)]
    reached = {0}
    for _ in range(_TRIES * size):
        if len(chosen) == size:
            break
        route = [draw.choice(into[draw.choice(readers)])]
        while sources[route[-1]] not in reached:
            route.append(draw.choice(into[sources[route[-1]]]))
        if len(chosen) + len(route) <= size:
            chosen.update(route)
            readers += [sources[edge] for edge in route[:-1]]
            reached.update(readers)
    if len(chosen) == size:
        return list(chosen)
    # A circuit that has nearly every edge is slow to finish by chance.
    reached.add(readers[0])
    spare = [edge for edge in range(edges.size) if edge not in chosen and {sources[edge], targets[edge]} <= reached]
    return [*chosen, *draw.sample(spare, min(len(spare), size - len(chosen)))]


def random_circuits(mask: Mask, seed: int) -> list[Mask]:
    """Random nodes take the real ones' positions. Random edges get every position, or they would not be connected."""
    parts, kept, draw = mask.parts, mask.kept.to(CPU), random.Random(seed)
    used = kept.any(0)
    labels = (None,) if isinstance(parts, Edges) else mask.labels
    drawn = kept.new_zeros(N_CONTROLS, len(labels), parts.size)
    for control in drawn:
        if isinstance(parts, Edges):
            control[0, _connected_edges(parts, int(used.sum()), draw)] = 1
            continue
        for kind in dict.fromkeys(map(type, parts.nodes)):  # As many heads for heads, and MLPs for MLPs.
            alike = [place for place, node in enumerate(parts.nodes) if type(node) is kind]
            control[:, draw.sample(alike, len(alike))] = kept[:, alike]
    return [Mask(parts, control, labels) for control in parts.view.take(drawn)]
