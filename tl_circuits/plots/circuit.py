"""A circuit as a diagram: the embedding at the bottom, the logits at the top, and a row for each layer between."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tl_circuits.core.graph import EMBED, LOGITS, Added, Edge, End, Mlp, Node
from tl_circuits.core.heads import Head
from tl_circuits.plots.style import BLUE, GREEN, GREY, ORANGE, Figure, blank, finish

Point = tuple[float, float]
Places = dict[Node, Point]
Units = str | Mapping[Edge, str]  # What the numbers are: one name for all, or one for each edge.

_COLOURS = {"Q": ORANGE, "K": BLUE, "V": GREEN, None: "#555B63"}
_NAMES = {"Q": "query", "K": "key", "V": "value", None: "MLP or logits"}
_PORTS = {"Q": -0.018, "K": 0.0, "V": 0.018, None: 0.0}  # Where on a head each kind of edge arrives.
_OF_STREAMS = {"resid_pre": -0.1, "resid_mid": 0.25, "resid_post": 0.75}
_ROW_HEIGHT, _NEAREST = 44, 0.115
_CLEAR, _BOWS = 0.055, [side * step / 50 for step in range(13) for side in (-1, 1)]


def _level(node: Node) -> float:
    if isinstance(node, End):
        return -1 if node == EMBED else np.inf
    within_layer = _OF_STREAMS[node.point] if isinstance(node, Added) else isinstance(node, Mlp) / 2
    return node.layer + within_layer


def _spread(wanted: list[float]) -> list[float]:
    """Rising places in [0, 1], near these, that leave room for the labels."""
    gap = min(_NEAREST, 1 / len(wanted))
    places: list[float] = []
    for x in wanted:
        places.append(max(x, places[-1] + gap) if places else x)
    # Any that were pushed past the right edge come back.
    return [min(x, 1 - gap * (len(places) - 1 - index)) for index, x in enumerate(places)]


def _layout(effects: Mapping[Edge, float]) -> Places:
    """Heads keep their order in the layer. Rows with one node are staggered, so that edges don't hide each other."""
    rows: dict[float, list[Node]] = defaultdict(list)
    for node in dict.fromkeys(end for edge in effects for end in (edge.source, edge.target)):
        rows[_level(node)].append(node)
    widest = max((node.head for row in rows.values() for node in row if isinstance(node, Head)), default=0)
    places: Places = {}
    for y, level in enumerate(sorted(rows)):
        heads = sorted(node for node in rows[level] if isinstance(node, Head))
        wanted = [0.2 + 0.8 * (head.head + 0.5) / (widest + 1) for head in heads]
        places |= {head: (x, y) for head, x in zip(heads, _spread(wanted) if heads else [], strict=True)}
        for node in rows[level]:
            if not isinstance(node, Head):
                places[node] = (0.5 if node in (EMBED, LOGITS) else 0.03 + 0.07 * (y % 2), y)
    return places


def _curve(start: Point, end: Point, others: list[Point]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """It bows out as little as will keep it from passing behind another node, which would look like a link."""
    t = np.linspace(0, 1, 41)
    direct, y = start[0] + (end[0] - start[0]) * (3 * t**2 - 2 * t**3), start[1] + (end[1] - start[1]) * t
    choices = [direct + bow * np.sin(np.pi * t) for bow in _BOWS]

    def clearance(x: NDArray[np.float64]) -> float:
        gaps = [np.abs(x - other_x)[np.abs(y - other_y) < 0.3].min(initial=_CLEAR) for other_x, other_y in others]
        return min(gaps, default=_CLEAR) if x.min() > -0.08 and x.max() < 1.06 else 0.0

    return max(choices, key=clearance), y


def _draw_edges(figure: Figure, effects: Mapping[Edge, float], places: Places, unit: Units) -> None:
    largest = max(map(abs, effects.values()), default=0) or 1.0
    for edge, effect in sorted(effects.items(), key=lambda item: abs(item[1])):
        target_x, target_y = places[edge.target]
        others = [place for node, place in places.items() if node not in (edge.source, edge.target)]
        x, y = _curve(places[edge.source], (target_x + _PORTS[edge.kind], target_y), others)
        measure = unit if isinstance(unit, str) else unit[edge]
        share = (abs(effect) / largest) ** 0.5
        line = {"color": _COLOURS[edge.kind], "width": 0.5 + 6 * share, "dash": "dot" if effect < 0 else "solid"}
        figure.add_scatter(
            x=x,
            y=y,
            mode="lines",
            line=line,
            opacity=0.35 + 0.55 * share,
            hovertemplate=f"{edge.source} → {edge.reader}<br>{measure}: {effect:+.3f}<extra></extra>",
            legendgroup=_NAMES[edge.kind],
            showlegend=False,
        )
    for kind in (kind for kind in _NAMES if any(edge.kind == kind for edge in effects)):
        line = {"color": _COLOURS[kind], "width": 3}
        figure.add_scatter(x=[None], y=[None], mode="lines", line=line, name=_NAMES[kind], legendgroup=_NAMES[kind])
    if any(effect < 0 for effect in effects.values()):
        figure.add_scatter(x=[None], y=[None], mode="lines", line={"color": GREY, "dash": "dot"}, name="against")


def circuit_diagram(effects: Mapping[Edge, float], *, title: str, unit: Units) -> Figure:
    """An edge's colour is the input that it feeds, its width its size, and a dotted one works against the answer."""
    figure, places = blank(), _layout(effects)
    _draw_edges(figure, effects, places, unit)
    for node, (x, y) in places.items():
        box = {"bgcolor": "white" if isinstance(node, Head) else "#EEF0F3", "bordercolor": GREY, "borderpad": 3}
        figure.add_annotation(x=x, y=y, text=str(node), showarrow=False, font_size=11, **box)
    n_rows = 1 + max((int(y) for _, y in places.values()), default=0)
    figure.update_xaxes(range=[-0.08, 1.06], showgrid=False, zeroline=False, showticklabels=False)
    figure.update_yaxes(range=[-0.5, n_rows - 0.5], showgrid=False, zeroline=False, showticklabels=False)
    return finish(figure, title, x="head", y="layer", height=max(320, 140 + _ROW_HEIGHT * n_rows))
