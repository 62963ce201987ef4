"""Attention patterns, of heads and of virtual heads.

A virtual head's pattern is the product of its heads', last first. Value weighting multiplies each source's
attention by the length of the vector that the head would move from it, biases left out.
"""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.activations.logits import spelt
from tl_circuits.core.devices import check_fits
from tl_circuits.core.errors import check_count
from tl_circuits.core.folded import Attention, future
from tl_circuits.core.heads import HeadsLike, Path, path_label
from tl_circuits.host.hooks import hook_name
from tl_circuits.host.inputs import Input, Run
from tl_circuits.host.support import read
from tl_circuits.host.view import View
from tl_circuits.results.attention import AttentionView
from tl_circuits.results.scores import counting_axis


def _paths(view: View, heads: Any) -> list[Path]:
    items = [heads] if isinstance(heads, str) or not isinstance(heads, Iterable) else list(heads)
    if any(isinstance(item, str) and "->" in item for item in items):
        return [view.heads.path(item) for item in items]
    return [(head,) for head in view.heads.many(None if heads is None else items)]


def _pattern(
    path: Path, patterns: dict[int, Tensor], streams: dict[int, Tensor], layers: dict[int, Attention]
) -> Float[Tensor, "batch destination source"]:
    """Weighted if there are `streams`."""
    pattern, moved = None, streams.get(path[0].layer)
    for layer, head in path:
        step = patterns[layer][:, head]
        if moved is not None:
            step = step / layers[layer].norm.scale(streams[layer]).mT
            moved = moved @ layers[layer].V.W[head] @ layers[layer].W_O[head]
        pattern = step if pattern is None else step @ pattern
    assert pattern is not None
    return pattern if moved is None else pattern * moved.norm(dim=-1)[:, None]


def attention(
    model: Any, input: Input, *, heads: HeadsLike | None = None, weighted: bool = True, cache: Any = None
) -> AttentionView:
    """Patterns [batch, head, destination, source], which a notebook shows with circuitsvis.

    `heads` may include virtual heads, written `"L0H7 -> L1H2"`. `weighted` scales each source by how much
    the head moves from it, so that a head resting on the start token looks at rest. Each head is then
    divided by its largest value in the sequence, to lie in [0, 1].
    """
    view = read(model, "ov") if weighted else View(model)
    view.heads.need_layers(1, "attention")
    paths, run = _paths(view, heads), Run.of(view, input, cache)
    check_count("The number of heads", len(paths))
    length, used = run.batch.length, sorted({head.layer for path in paths for head in path})
    n_bytes = (2 * len(paths) + len(used) * view.heads.n_heads) * len(run.batch) * length**2 * view.dtype.itemsize
    check_fits("The patterns", n_bytes, view.device, "Name fewer heads, or shorten the input.")
    kinds = ("pattern", "resid_pre") if weighted else ("pattern",)
    recorded = run.get(hook_name(kind, layer) for kind in kinds for layer in used)
    patterns, streams = (dict(zip(used, recorded[at:], strict=False)) for at in (0, len(used)))
    layers = {layer: view.attention(layer) for layer in streams}
    impossible = future(length, view.device) | ~run.batch.real[:, None, :, None]
    values = torch.stack([_pattern(path, patterns, streams, layers) for path in paths], 1).masked_fill_(impossible, 0)
    if weighted:
        largest = values.amax((2, 3), keepdim=True)
        values /= largest.where(largest > 0, 1)
    return AttentionView(
        title="Value-weighted attention" if weighted else "Attention",
        tensor=values.masked_fill_(impossible, torch.nan),
        conventions={"weighted": weighted},
        _axes=(
            counting_axis("batch", len(values)),
            {"head": [path_label(path) for path in paths]},
            counting_axis("destination", length),
            counting_axis("source", length),
        ),
        _value="attention",
        _unit="attention",
        **spelt(run),
    )
