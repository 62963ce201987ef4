"""General charts. Labels arrive ready to show."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from plotly.subplots import make_subplots

from tl_circuits.pictures.style import BLUE, COLOURS, GREY, RED, SIGNED, UNSIGNED, Figure, blank, finish

_MOST_TICKS, _MOST_NUMBERED_TICKS = 32, 12


def _count_up(labels: Sequence[str]) -> bool:
    return all(str(label).isdecimal() and int(label) == int(labels[0]) + place for place, label in enumerate(labels))


def heatmap(
    values: ArrayLike,
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    title: str,
    x: str,
    y: str,
    unit: str,
    names: ArrayLike | None = None,
    signed: bool = False,
) -> Figure:
    """Rows and columns are placed by index, since two tokens can print alike. `names` head each cell's hover text."""
    z = np.asarray(values, dtype=float)
    scale = {"colorscale": SIGNED, "zmid": 0} if signed or (z < 0).any() else {"colorscale": UNSIGNED, "zmin": 0}
    text = np.array([[f"{y}: {row}<br>{x}: {column}" for column in columns] for row in rows], dtype=object)
    if names is not None:
        text = np.asarray(names).astype(str).astype(object) + "<br>" + text
    figure = blank().add_heatmap(
        z=z,
        text=text.tolist(),
        hovertemplate=f"%{{text}}<br>{unit}: %{{z:.3f}}<extra></extra>",
        hoverongaps=False,
        texttemplate="%{z:.2f}" if z.size <= 48 else None,
        colorbar={"title": {"text": unit, "side": "right"}, "thickness": 12},
        **scale,
    )
    for update, labels in ((figure.update_xaxes, columns), (figure.update_yaxes, rows)):
        # A reader can count between numbers, so they need fewer ticks than names do.
        most = _MOST_NUMBERED_TICKS if _count_up(labels) else _MOST_TICKS
        ticks = list(range(0, len(labels), -(-len(labels) // most) or 1))
        update(tickvals=ticks, ticktext=[labels[tick] for tick in ticks], showgrid=False, zeroline=False)
    figure.update_yaxes(autorange="reversed")
    return finish(figure, title, x=x, y=y, height=min(640, 190 + 22 * len(rows)))


def bars(
    labels: Sequence[str], values: ArrayLike, *, title: str, of: str, unit: str, errors: ArrayLike | None = None
) -> Figure:
    lengths = np.asarray(values, dtype=float)
    figure = blank().add_bar(
        x=lengths,
        y=list(range(len(labels))),
        orientation="h",
        marker_color=[BLUE if length >= 0 else RED for length in lengths],
        error_x=None if errors is None else {"array": np.asarray(errors, dtype=float), "thickness": 1.2},
        hovertext=list(labels),
        hovertemplate=f"%{{hovertext}}<br>{unit}: %{{x:.3f}}<extra></extra>",
    )
    figure.update_yaxes(tickvals=list(range(len(labels))), ticktext=list(labels), autorange="reversed")
    return finish(figure, title, x=unit, y=of, height=170 + 20 * len(labels))


def lines(x: ArrayLike, panels: Mapping[str, Mapping[str, ArrayLike]], *, title: str, x_title: str) -> Figure:
    """Panels that share an x axis, keyed by unit, each with its named series."""
    figure = make_subplots(rows=len(panels), cols=1, shared_xaxes=True, vertical_spacing=0.05)
    for row, (unit, series) in enumerate(panels.items(), start=1):
        for name, y in series.items():
            hover = f"{x_title} %{{x}}<br>{name}: %{{y:.3f}}<extra></extra>"
            figure.add_scatter(x=x, y=y, name=name, mode="lines", hovertemplate=hover, row=row, col=1)
        figure.update_yaxes(title_text=unit, row=row)
    figure.update_xaxes(title_text=x_title, row=len(panels))
    finish(figure, title, height=170 + 170 * len(panels))
    return figure.update_layout(margin_t=100) if len(figure.data) > 4 else figure


def courses(
    steps: Sequence[int], series: Mapping[str, ArrayLike], n_named: int, *, title: str, unit: str, is_logarithmic: bool
) -> Figure:
    """Lines over training. The first `n_named` are coloured and in the legend, over the rest in grey."""
    figure = blank()
    for rank, (name, values) in reversed(list(enumerate(series.items()))):
        is_named = rank < n_named
        figure.add_scatter(
            x=list(steps),
            y=values,
            name=name,
            mode="lines+markers" if is_named or len(steps) == 1 else "lines",
            line={"color": COLOURS[rank], "width": 2} if is_named else {"color": GREY, "width": 1},
            marker_size=4,
            opacity=1 if is_named else 0.4,
            showlegend=is_named,
            legendrank=rank + 1,
            hovertemplate=f"%{{fullData.name}}<br>step %{{x}}<br>{unit}: %{{y:.3f}}<extra></extra>",
        )
    figure.update_xaxes(type="log" if is_logarithmic else "linear")
    finish(figure, title, x="step", y=unit, height=420)
    return figure.update_layout(legend={"orientation": "v", "x": 1.01, "yanchor": "top"}, margin_t=44)


def histogram(
    labels: Sequence[str], values: ArrayLike, chance: tuple[float, float], *, title: str, unit: str
) -> Figure:
    """Heads by a score in [-1, 1], over a band for what chance gives."""
    bins = np.clip(((np.asarray(values) + 1) * 10).astype(int), 0, 19)
    members = [[label for label, at in zip(labels, bins, strict=True) if at == bin] for bin in range(20)]
    figure = blank().add_bar(
        x=np.linspace(-0.95, 0.95, 20),
        y=[len(heads) for heads in members],
        hovertext=[", ".join(heads[:8]) + ", …" * (len(heads) > 8) for heads in members],
        hovertemplate="%{y} heads: %{hovertext}<extra></extra>",
    )
    figure.add_vrect(
        *chance, fillcolor=GREY, opacity=0.2, line_width=0, layer="below", annotation_text="random weights"
    )
    figure.update_xaxes(range=[-1.02, 1.02])
    return finish(figure, title, x=unit, y="heads", height=300)
