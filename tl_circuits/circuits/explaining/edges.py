"""The effect of each edge and node, and the order in which a diagram draws them."""

import numpy as np
import pandas as pd

from tl_circuits.circuits.explaining.one_run import Effects
from tl_circuits.core.graph import LOGITS
from tl_circuits.core.wiring import Wiring
from tl_circuits.results.effects import by_size
from tl_circuits.results.graphs import with_plain_kinds

_MOST_EDGES, _MOST_HEADS = 120, 48  # More can't be read in one diagram, and each head adds a panel to the page.
_NEGLIGIBLE = 1e-4  # Of the largest edge into the logits.
_WORTH_NAMING = 0.05  # Of the effect of the head that an edge leads into.


def edge_frame(wiring: Wiring, effects: Effects) -> pd.DataFrame:
    """Every edge that has an effect, largest first."""
    frame = pd.DataFrame(wiring.edge_columns() | {"effect": effects.edges.cpu().numpy()})
    return with_plain_kinds(by_size(frame.dropna(subset="effect"))).reset_index(drop=True)


def node_frame(wiring: Wiring, effects: Effects) -> pd.DataFrame:
    """Every writer, largest first. `direct` is its edge into the logits, and `position` is where it matters most."""
    writers = wiring.writers
    columns = {
        "node": list(map(str, writers)),
        "layer": list(map(wiring.layer, writers)),
        "position": effects.writers.abs().argmax(1).cpu().numpy(),
        "direct": effects.edges[-len(writers) :].cpu().numpy(),
        "effect": effects.writers.sum(1).cpu().numpy(),
    }
    return by_size(pd.DataFrame(columns)).reset_index(drop=True)


def leading_edges(wiring: Wiring, edges: pd.DataFrame, total: float) -> pd.DataFrame:
    """The edge of the head that writes most of `total`, and then the edges that most help its query and its key."""
    helping = edges[edges["effect"] > 0] if total >= 0 else edges[edges["effect"] < 0]
    is_from_head = helping["source"].isin(list(map(str, wiring.heads.all())))
    first = helping[is_from_head & (helping["target"] == LOGITS)].head(1)
    if first.empty:
        return first
    head, floor = first["source"].iloc[0], _WORTH_NAMING * abs(first["effect"].iloc[0])
    into_head = helping[(helping["target"] == head) & (helping["effect"].abs() >= floor)]
    return pd.concat([first, *(into_head[into_head["kind"] == kind].head(1) for kind in "QK")])


def drawing_order(wiring: Wiring, edges: pd.DataFrame, leading: pd.DataFrame) -> pd.DataFrame:
    """After `leading`, each edge is the largest that leads into what is drawn. So any first few reach the logits."""
    head_names = set(map(str, wiring.heads.all()))
    sizes, sources = edges["effect"].abs().to_numpy(), edges["source"].to_numpy()
    rows_into = edges.groupby("target").indices
    floor = _NEGLIGIBLE * sizes[rows_into[LOGITS][0]]
    is_open = np.zeros(len(edges), dtype=bool)
    is_open[rows_into[LOGITS]] = True
    drawn: list[int] = []
    nodes: set[str] = set()

    def draw(row: int) -> None:
        drawn.append(row)
        is_open[row] = False
        if sources[row] not in nodes:
            nodes.add(sources[row])
            is_open[rows_into.get(sources[row], [])] = True

    for row in leading.index:
        draw(row)
    while is_open.any() and len(drawn) < _MOST_EDGES and len(nodes & head_names) < _MOST_HEADS:
        largest = int(is_open.argmax())  # The edges are sorted, so that is the first.
        if drawn and sizes[largest] <= floor:
            break
        draw(largest)
    return edges.iloc[drawn].reset_index(drop=True)
