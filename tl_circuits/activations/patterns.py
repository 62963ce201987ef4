"""Attention patterns, of heads and of virtual heads.

A virtual head's pattern is the product of its heads', last first. Value weighting multiplies each source's
attention by the length of the vector that the head would move from it, biases left out.
"""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.activations.labels import token_labels
from tl_circuits.core.attention import for_every_head, future
from tl_circuits.core.devices import check_fits
from tl_circuits.core.errors import check_count
from tl_circuits.core.graph import Path
from tl_circuits.core.heads import Head, HeadsLike
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.checks import projection_gap, refuse_unless_close
from tl_circuits.host.hooks import hook_name
from tl_circuits.host.inputs import Input
from tl_circuits.host.runs import Run
from tl_circuits.host.support import read
from tl_circuits.host.view import View
from tl_circuits.results.attention import AttentionView
from tl_circuits.results.scores import counting_axis

Chain = tuple[Head, ...]
Matrix = Float[Tensor, "batch destination source"]


def _chains(view: View, heads: Any) -> list[Chain]:
    items = [heads] if isinstance(heads, str) or not isinstance(heads, Iterable) else list(heads)
    if any(isinstance(item, str) and "->" in item for item in items):
        return [view.heads.chain(item) for item in items]
    return [(head,) for head in view.heads.many(None if heads is None else items)]


def _plain(chain: Chain, seen: dict[str, Tensor]) -> Matrix:
    steps = [seen[hook_name("pattern", layer)][:, head] for layer, head in chain]
    pattern = steps[0]
    for step in steps[1:]:
        pattern = step @ pattern
    return pattern


class _Weighted:
    """A head's values are the run's own, so they feel the user's hooks. A cache need not hold them."""

    def __init__(self, run: Run, chains: list[Chain]) -> None:
        layers = sorted({head.layer for chain in chains for head in chain})
        self.layers = {layer: run.view.attention(layer) for layer in layers}
        names = [hook_name(kind, layer) for kind in ("pattern", "resid_pre") for layer in layers]
        self.seen = run.named(names + [name for layer in layers if run.has(name := hook_name("v", layer))])
        self._values = {layer: self._read_values(layer) for layer in layers}
        self._output_scales = {layer: self._output_scale(layer) for layer in layers}
        # A virtual head's later steps come from the weights alone, so those must hold in this run.
        later = {head.layer for chain in chains for head in chain[1:] if hook_name("v", head.layer) in self.seen}
        gaps = [projection_gap(i, self.layers[i], "V", self.seen, run.rounding, run.batch.real) for i in sorted(later)]
        refuse_unless_close(gaps, "a virtual head's weights would be wrong")

    def _read_values(self, layer: int) -> Float[Tensor, "batch head seq d_head"]:
        attention, name = self.layers[layer], hook_name("v", layer)
        if name in self.seen:
            return for_every_head(self.seen[name].transpose(1, 2), attention.V.n_heads, dim=1)
        return attention.project("V", attention.norm(self.seen[hook_name("resid_pre", layer)]))

    def _output_scale(self, layer: int) -> Float[Tensor, "batch destination 1"] | float:
        attention = self.layers[layer]
        if not attention.output_norm.rescales:
            return 1.0
        z = self.seen[hook_name("pattern", layer)] @ self._values[layer]
        return attention.output_norm.scale(attention.summed(z))

    def _step(self, head: Head) -> Matrix:
        return self.seen[hook_name("pattern", head.layer)][:, head.head] / self._output_scales[head.layer]

    def __call__(self, chain: Chain) -> Matrix:
        (layer, index), pattern = chain[0], self._step(chain[0])
        moved = (self._values[layer][:, index] - self.layers[layer].V.b[index]) @ self.layers[layer].W_O[index]
        for head in chain[1:]:
            attention = self.layers[head.layer]
            scale = attention.norm.scale(self.seen[hook_name("resid_pre", head.layer)])
            pattern = self._step(head) @ (pattern / scale)
            moved = moved @ attention.V.W[head.head] @ attention.W_O[head.head]
        return pattern * moved.norm(dim=-1)[:, None]


@analysis
def attention(
    model: Any, input: Input, *, heads: HeadsLike | None = None, weighted: bool = True, cache: Any = None
) -> AttentionView:
    """Patterns [batch, head, destination, source], which a notebook shows with circuitsvis.

    `heads` may include virtual heads, written `"L0H7 -> L1H2"`. `weighted` scales each source by how much
    the head moves from it, so that a head resting on the start token looks at rest. Each head is then
    divided by its largest value in the sequence, to lie in [0, 1], and `df` has the model's own weight beside it,
    as `real_attention`.
    """
    view = read(model, "heads", "ov") if weighted else read(model, "heads")
    view.heads.need_layers(1, "attention")
    chains, run = _chains(view, heads), Run.of(view, input, cache)
    check_count("The number of heads", len(chains))
    length, used = run.batch.length, sorted({head.layer for chain in chains for head in chain})
    n_bytes = (
        ((2 + weighted) * len(chains) + len(used) * view.heads.n_heads)
        * len(run.batch)
        * length**2
        * view.dtype.itemsize
    )
    check_fits("The patterns", n_bytes, view.device, "Name fewer heads, or shorten the input.")
    if weighted:
        weigh = _Weighted(run, chains)
        values = torch.stack([weigh(chain) for chain in chains], 1)
        extras = {"real_attention": torch.stack([_plain(chain, weigh.seen) for chain in chains], 1)}
    else:
        seen = run.named(hook_name("pattern", layer) for layer in used)
        values, extras = torch.stack([_plain(chain, seen) for chain in chains], 1), {}
    impossible = future(length, view.device) | ~run.batch.real[:, None, :, None]
    values.masked_fill_(impossible, 0)
    run.check_finite(values.sum())
    if weighted:
        largest = values.amax((2, 3), keepdim=True)
        values /= largest.where(largest > 0, 1)
    return AttentionView(
        title="Value-weighted attention" if weighted else "Attention",
        tensor=values.masked_fill_(impossible, torch.nan),
        conventions={"weighted": weighted},
        notes=run.notes,
        _axes=(
            counting_axis("batch", len(values)),
            {"head": [Path.through(chain).label for chain in chains]},
            counting_axis("destination", length),
            counting_axis("source", length),
        ),
        _value="attention",
        _unit="scaled attention" if weighted else "attention",
        _extras=extras,
        **token_labels(run),
    )
