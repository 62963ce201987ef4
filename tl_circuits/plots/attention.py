"""circuitsvis's attention view, embedded safely.

Its own embedding probes the network, leaves its container open, and puts tokens into the page as markup.
"""

import html
import json
import uuid
from collections.abc import Sequence
from importlib.resources import files

import circuitsvis
import numpy as np
from numpy.typing import ArrayLike

from tl_circuits.core.text import visible


def circuitsvis_library() -> str:
    source = (files(circuitsvis) / "dist" / "cdn" / "iife.js").read_text(encoding="utf-8")
    source = source.replace("</script", r"<\/script").replace("//# sourceMappingURL", "//")
    ours = (files("tl_circuits.plots") / "attention.js").read_text(encoding="utf-8")
    theirs = f"const circuitsvis = (() => {{\n{source}\nreturn CircuitsVis; }})();"
    return f"if (!window.tlcAttention) {{\n{theirs}\n{ours}}}"


def attention_html(
    tokens: Sequence[str],
    heads: Sequence[str],
    patterns: ArrayLike,
    *,
    second_copy: int | None = None,
    with_library: bool = True,
) -> str:
    """`patterns` is [head, destination, source], and `second_copy` the position where a repeat starts.

    A page with several views needs the library once.
    """
    properties = {
        "tokens": [html.escape(visible(token)) for token in tokens],
        "headLabels": list(heads),
        "attention": np.asarray(patterns, dtype=float).round(3).tolist(),
    }
    data = json.dumps(properties, separators=(",", ":")).replace("<", r"\u003c")
    name = f"attention-{uuid.uuid4().hex}"
    return (
        f'<div id="{name}" class="attention tex2jax_ignore mathjax_ignore"></div><script type="module">'
        f"{circuitsvis_library() if with_library else ''}\n"
        f'window.tlcAttention("{name}", {data}, {json.dumps(second_copy)});</script>'
    )
