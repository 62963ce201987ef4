"""The effect of each edge and node, and the order in which a diagram draws them."""

import numpy as np
import pandas as pd

from tl_circuits.core.graph import EMBED, LOGITS, Wiring
from tl_circuits.results.effects import by_size
from tl_circuits.results.graphs import with_plain_kinds
from tl_circuits.studies.explaining.one_run import Effects

_MOST_EDGES, _MOST_HEADS = 120, 48  # More can't be read in one diagram, and each head adds a panel to the page.
_NEGLIGIBLE = 1e-4  # Of the largest edge into the logits.


def edge_frame(wiring: Wiring, effects: Effects) -> pd.DataFrame:
    """Every edge that has an effect, largest first."""
    frame = pd.DataFrame(wiring.edge_columns() | {"effect": effects.edges.cpu().numpy()})
    return with_plain_kinds(by_size(frame.dropna(subset="effect"))).reset_index(drop=True)


def node_frame(wiring: Wiring, effects: Effects) -> pd.DataFrame:
    """Every writer, largest first. `direct` is its edge into the logits, and `position` is where it matters most."""
    writers = wiring.writers()
    columns = {
        "node": list(map(str, writers)),
        "layer": list(map(wiring.layer, writers)),
        "position": effects.writers.abs().argmax(1).cpu().numpy(),
        "direct": effects.edges[-len(writers) :].cpu().numpy(),
        "effect": effects.writers.sum(1).cpu().numpy(),
    }
    return by_size(pd.DataFrame(columns)).reset_index(drop=True)


def drawing_order(wiring: Wiring, edges: pd.DataFrame) -> pd.DataFrame:
    """Each next edge is the largest that leads into what is already drawn, so any first few reach the logits."""
    head_names = set(map(str, wiring.heads.all()))
    sizes, sources = edges["effect"].abs().to_numpy(), edges["source"].to_numpy()
    rows_into = edges.groupby("target").indices
    floor = _NEGLIGIBLE * sizes[rows_into[LOGITS][0]]
    is_open = np.zeros(len(edges), dtype=bool)
    is_open[rows_into[LOGITS]] = True
    drawn: list[int] = []
    nodes = {str(EMBED)}
    while is_open.any() and len(drawn) < _MOST_EDGES and len(nodes & head_names) < _MOST_HEADS:
        row = int(is_open.argmax())  # The edges are sorted, so the first is the largest.
        if drawn and sizes[row] <= floor:
            break
        drawn.append(row)
        is_open[row] = False
        if sources[row] not in nodes:
            nodes.add(sources[row])
            is_open[rows_into.get(sources[row], [])] = True
    return edges.iloc[drawn].reset_index(drop=True)
