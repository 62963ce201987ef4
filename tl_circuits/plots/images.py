"""A figure as a PNG, SVG or PDF file's contents, drawn by kaleido."""

import textwrap
import warnings
from collections.abc import Sequence
from importlib import metadata

from tl_circuits.core.errors import CircuitsError
from tl_circuits.plots.style import Figure, plain_label

_WIDTH, _LINE_HEIGHT, _TICK_ROOM = 900, 15, 64  # In pixels.
_LINE_LENGTH = 140
_OTHERWISE = "Or save as .html, which needs nothing more."


def _with_footnote(figure: Figure, remarks: Sequence[str]) -> Figure:
    lines = [plain_label(line) for remark in remarks for line in textwrap.wrap(remark, _LINE_LENGTH)]
    figure = Figure(figure)
    if not lines:
        return figure
    # It hangs from the bottom of the image, since tick labels take as much of the margin as they need.
    room = _LINE_HEIGHT * len(lines) + _TICK_ROOM
    figure.update_layout(height=figure.layout.height + room, margin_b=figure.layout.margin.b + room)
    figure.add_annotation(
        text="<br>".join(lines),
        font={"size": 11, "color": "#5B6472"},
        align="left",
        showarrow=False,
        xref="paper",
        yref="paper",
        x=1,
        y=0,
        xanchor="right",
        yanchor="bottom",
        yshift=6 - figure.layout.margin.b,
    )
    return figure


def _drawn_in_chrome(figure: Figure, format: str, scale: int) -> bytes:
    """Asked directly, kaleido 1 works with plotly 5 too, whose own `to_image` knows only kaleido 0.2."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of just that.
        import kaleido
    from kaleido.errors import ChromeNotFoundError

    options = {"format": format, "width": _WIDTH, "height": figure.layout.height, "scale": scale}
    try:
        # MathJax would be fetched from the network, and no label uses it.
        return bytes(kaleido.calc_fig_sync(figure.to_dict(), opts=options, kopts={"mathjax": False}))
    except ChromeNotFoundError:
        raise CircuitsError(
            "kaleido, from tl-circuits[images], draws images in Chrome or Chromium, and found neither. "
            f"Install one, as by running kaleido_get_chrome. {_OTHERWISE}"
        ) from None


def image_bytes(figure: Figure, format: str, remarks: Sequence[str]) -> bytes:
    """`remarks` are printed under the figure."""
    try:
        has_own_browser = metadata.version("kaleido").startswith("0.")
    except metadata.PackageNotFoundError:
        raise CircuitsError(
            f'Saving a {format.upper()} needs kaleido: pip install "tl-circuits[images]". {_OTHERWISE}'
        ) from None
    figure, scale = _with_footnote(figure, remarks), 2 if format == "png" else 1
    try:
        if has_own_browser:
            return bytes(figure.to_image(format=format, width=_WIDTH, height=figure.layout.height, scale=scale))
        return _drawn_in_chrome(figure, format, scale)
    except CircuitsError:
        raise
    except Exception as error:  # kaleido and its browser share no type of error.
        raise CircuitsError(
            f"kaleido could not draw the figure ({' '.join(str(error).split())[:200]}). "
            f'Try pip install --upgrade kaleido, which "tl-circuits[images]" uses. {_OTHERWISE}'
        ) from error
