"""How many paths an expansion lists. A path's order is the number of heads that it passes through."""

from math import comb

from tl_circuits.core.errors import CircuitsError, check_count
from tl_circuits.core.graph import Mlp, Path
from tl_circuits.core.heads import Head
from tl_circuits.core.wiring import Wiring

MAX_TERMS = 10_000


def listing_key(path: Path) -> tuple[int, int, tuple[Head, ...]]:
    """Sorts by order, then by source, then by heads."""
    source_layer = path.source.layer if isinstance(path.source, Mlp) else -1
    return path.order, source_layer, path.heads


def count_paths(wiring: Wiring, stop: int, order: int) -> int:
    """How many paths of at most this order end below layer `stop`."""
    # The embedding has `stop` layers after it, MLP0 one fewer, and so on.
    layers_after_each_source = range(stop + 1) if Mlp(0) in wiring.writer_index else [stop]
    total = 0
    for n_layers in layers_after_each_source:
        for n_steps in range(order + 1):
            total += comb(n_layers, n_steps) * wiring.heads.n_heads**n_steps  # Choose the layers, then a head in each.
    return total


def highest_order(n_layers: int, max_order: int | None) -> int:
    """A path has at most one head from each layer."""
    if max_order is None:
        return n_layers
    check_count("max_order", max_order, minimum=0)
    return min(max_order, n_layers)


def check_terms(count: int, analysis: str) -> None:
    if count > MAX_TERMS:
        raise CircuitsError(
            f"{analysis} would list {count:,} terms, and its limit is {MAX_TERMS:,}. "
            "Set max_order lower, or leave it out: longer paths then go into one remainder, and the sum stays exact."
        )
