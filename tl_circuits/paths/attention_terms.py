"""A head's attention scores as a sum over pairs of paths.

Its query and its key are each a sum over the paths that reach it, and a score is their dot product. QK norm only
adds a gain, and one more frozen scale.
"""

from typing import Any, NamedTuple

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from tl_circuits.activations.labels import token_labels
from tl_circuits.core.devices import check_fits
from tl_circuits.core.graph import EMBED, Path
from tl_circuits.core.heads import Head, HeadLike
from tl_circuits.core.positions import one_for_each_row
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.inputs import Input
from tl_circuits.host.runs import Run
from tl_circuits.host.support import read
from tl_circuits.host.view import View
from tl_circuits.paths.frozen import (
    MAX_TERMS,
    Frozen,
    check_terms,
    count_paths,
    frozen_pieces,
    highest_order,
    path_order,
)
from tl_circuits.results.expansion import Expansion

QueryAndKey = Float[Tensor, "batch seq 2*d_head"]


class _Side(NamedTuple):
    """A part of the query or of the key."""

    label: str
    group: str  # What `.by("query")` and `.by("key")` put it under.
    order: int | None = 0  # None where it holds paths of many orders.


class _Sides:
    """Each side's part of one head's query and key, next to each other."""

    def __init__(self, view: View, frozen: Frozen, head: Head) -> None:
        self.view, self.frozen, (self.layer, self.index) = view, frozen, head
        self.attention = frozen.layers[self.layer]
        self.reader = torch.cat([self.attention.Q.W[self.index], self.attention.K.W[self.index]], 1)

    def _read(self, x: Tensor) -> QueryAndKey:
        return x @ self.reader / self.frozen.scales[self.layer]

    def _read_heads(self, layer: int, z: Tensor) -> dict[Head, QueryAndKey]:
        parts = z @ (self.frozen.layers[layer].W_O @ self.reader) / self.frozen.scales[self.layer][:, None]
        return {Head(layer, head): part for head, part in enumerate(parts.unbind(1))}

    def _embedding(self) -> dict[_Side, QueryAndKey]:
        attention, length = self.attention, self.frozen.batch.length
        token = self._read(self.view.token_stream(self.frozen.batch.tokens))
        sides = {_Side("token", "token"): token}
        if attention.shortformer is not None:  # These positions join after the norm, so they meet unfolded weights.
            parts = [
                p.head_norm.linear(attention.shortformer[:length] @ p.of(self.index))
                for p in (attention.Q, attention.K)
            ]
            sides[_Side("position", "position")] = torch.cat(parts, 1).expand_as(token)
        elif self.view.W_pos is not None:
            sides[_Side("position", "position")] = self._read(self.view.W_pos[:length])
        return sides

    def _bias(self, in_stream: Tensor) -> dict[_Side, QueryAndKey]:
        own = torch.cat([self.attention.Q.b[self.index], self.attention.K.b[self.index]])
        return {_Side("bias", "bias"): self._read(in_stream) + own}

    def of_paths(self, order: int) -> dict[_Side, QueryAndKey]:
        frozen, layer = self.frozen, self.layer
        paths = {Path(node): self._read(x) for node, x in frozen.sources_before(layer).items() if node != EMBED}
        for earlier, writer, z in frozen.walk(layer, order):
            paths |= {earlier.then(head): part for head, part in self._read_heads(writer, z).items()}
        sides, biases = self._embedding(), frozen.of_biases(layer)
        for path in sorted(paths, key=path_order):
            sides[_Side(path.label, str(path.last) if self.view.has_mlps else path.label, path.order)] = paths[path]
        if order < layer:
            unlisted = self._read(frozen.streams[layer] - frozen.embedded - biases) - sum(paths.values())
            sides[_Side("remainder", "remainder", None)] = unlisted
        return sides | self._bias(biases)

    def of_writers(self) -> dict[_Side, QueryAndKey]:
        frozen, parts = self.frozen, {node: self._read(x) for node, x in self.frozen.sources_before(self.layer).items()}
        for layer in range(self.layer):
            parts.update(self._read_heads(layer, frozen.z(layer, frozen.streams[layer])).items())
        earlier = self.view.wiring.writers()[1 : len(parts)]
        sides = {_Side(str(node), str(node), None): parts[node] for node in earlier}
        constants = sum(frozen.constants[: self.layer], start=torch.zeros_like(frozen.embedded))
        return self._embedding() | sides | self._bias(constants)

    def placed(
        self, kind: str, parts: Float[Tensor, "side batch seq d_head"]
    ) -> Float[Tensor, "side batch seq d_head"]:
        """The sides of the query or of the key, through QK norm and rotation. The last side is the bias."""
        attention, norm = self.attention, self.attention.projection(kind).head_norm
        if norm.rescales:
            whole = attention.project(kind, attention.norm(self.frozen.streams[self.layer]))[:, self.index]
            parts = parts / norm.scale(whole)
            parts[-1] += 0 if norm.bias is None else norm.bias
        return attention.rotate(parts)


def _count_sides(view: View, layer: int, order: int | None) -> int:
    """With no order, a side is a writer."""
    fixed = 1 + (view.W_pos is not None)  # The bias, and the position.
    if order is None:
        return fixed + view.wiring.n_writers_before(Head(layer, 0))
    return fixed + count_paths(view.wiring, layer, order) + (order < layer)


def _chosen_order(view: View, layer: int, max_order: int | None) -> int | None:
    order = highest_order(layer, max_order)
    count = _count_sides(view, layer, order) ** 2
    if max_order is None and (view.has_mlps or count > MAX_TERMS):
        return None
    check_terms(count, "expand_attention")
    return order


def _labels(sides: list[_Side], of_writers: bool) -> pd.DataFrame:
    pairs = [(query, key) for query in sides for key in sides]
    columns: dict[str, list[Any]] = {
        "term": [f"({query.label}, {key.label})" for query, key in pairs],
        "query": [query.group for query, _ in pairs],
        "key": [key.group for _, key in pairs],
    }
    if not of_writers:
        columns["order"] = ["remainder" if q.order is None or k.order is None else q.order + k.order for q, k in pairs]
    return pd.DataFrame(columns)


def _notes(view: View, layer: int, of_writers: bool) -> list[str]:
    notes, cap = [], view.adapter.score_cap(layer)
    if of_writers:
        notes.append("Each side is all that one writer wrote. Set max_order to divide it into paths.")
    if cap is not None:
        notes.append(f"The terms sum to what enters the soft cap, which then gives {cap} * tanh(score / {cap}).")
    if view.positions == "alibi":
        notes.append("ALiBi's penalty for distance is added to the sum of the terms.")
    return notes


@analysis
def expand_attention(
    model: Any,
    input: Input,
    head: HeadLike,
    *,
    destination: int | list[int] | None = None,
    max_order: int | None = None,
    cache: Any = None,
) -> Expansion:
    """A head's scores as terms [term, batch, destination, source]; the softmax of their sum is its pattern.

    A term is labelled `(query side, key side)`. A side is `token`, `position`, a path of earlier heads, or `bias`.
    Paths through more than `max_order` heads go into one `remainder`, and over 10,000 pairs of paths are refused.
    So on a model with MLPs or with many layers, a side is by default all that one head or MLP wrote.

    `destination` keeps one position of each row, so that that axis has length 1. Sources that the head can't see,
    being later or outside its window, are NaN.
    """
    view = read(model, "heads", "qk", "ov", "embed")
    chosen, run = view.heads.one(head), Run.of(view, input, cache)
    order, length = _chosen_order(view, chosen.layer, max_order), run.batch.length
    places = None if destination is None else one_for_each_row("destination", destination, run.batch.lengths)
    shape = _count_sides(view, chosen.layer, order) ** 2, len(run.batch), length if places is None else 1, length
    n_bytes = 3 * torch.Size(shape).numel() * view.dtype.itemsize
    check_fits("The expansion", n_bytes, view.device, "Give destination=, set max_order lower, or shorten the input.")

    values = torch.empty(shape, dtype=view.dtype, device=view.device)
    for rows, frozen in frozen_pieces(run, "Expanding attention", stop=chosen.layer + 1):
        reading, attention = _Sides(view, frozen, chosen), frozen.layers[chosen.layer]
        sides = reading.of_writers() if order is None else reading.of_paths(order)
        queries, keys = map(reading.placed, "QK", torch.stack(list(sides.values())).chunk(2, -1))
        impossible = attention.hidden(attention.distances(length, length)) | ~frozen.batch.real[..., None]
        if places is not None:
            at = torch.arange(len(frozen.batch), device=view.device), places[rows]
            queries, impossible = queries[:, at[0], at[1], None], impossible[at][:, None]
        terms = einsum(queries / attention.divisor, keys, "q b d e, k b s e -> q k b d s").flatten(0, 1)
        values[:, rows] = terms.masked_fill_(impossible, torch.nan)
        frozen.gaps.append(frozen.pattern_gap(chosen.layer, run.rounding, chosen.head))
    title = f"Terms (query side, key side) of {chosen}'s attention scores"
    return Expansion(
        title=title if destination is None else f"{title}, at position {destination}",
        tensor=values,
        conventions={} if max_order is None else {"max_order": max_order},
        notes=(*run.notes, *_notes(view, chosen.layer, order is None)),
        _terms=_labels(list(sides), order is None),
        _positions=places,
        **token_labels(run),
    )
