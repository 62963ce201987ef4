"""A head's attention scores as a sum over pairs of paths.

Its query and its key are each a sum over the paths that reach it, and a score is their dot product.
"""

from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from einops import einsum
from torch import Tensor

from tl_circuits.activations.frozen import Frozen, check_terms, count_paths, frozen_pieces, highest_order
from tl_circuits.activations.logits import spelt
from tl_circuits.core.devices import check_fits
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.folded import causal_softmax, future
from tl_circuits.core.heads import Head, HeadLike, path_label
from tl_circuits.host.inputs import Input, Run
from tl_circuits.host.support import read_linear
from tl_circuits.host.view import View
from tl_circuits.results.expansion import Expansion


def _sides(view: View, frozen: Frozen, head: Head, order: int) -> dict[str, Tensor]:
    """Each path's part of the query and of the key, side by side: [batch, seq, 2 * d_head]."""
    layer, index = head
    attention, length = frozen.layers[layer], frozen.batch.length
    reader = torch.cat([attention.Q.W[index], attention.K.W[index]], 1)

    def read(x: Tensor) -> Tensor:
        return x @ reader / frozen.scales[layer]

    sides = {"token": read(view.take(view.raw_W_E[frozen.batch.tokens]))}
    if attention.shortformer is not None:
        raw = torch.cat([attention.Q.raw[index], attention.K.raw[index]], 1)
        sides["position"] = (attention.shortformer[:length] @ raw).expand_as(sides["token"])
    elif view.W_pos is not None:
        sides["position"] = read(view.W_pos[:length])
    paths = {}
    for earlier, writer, z in frozen.walk(layer, order):
        for source, part in enumerate((z @ (frozen.layers[writer].W_O @ reader)).unbind(1)):
            paths[(*earlier, Head(writer, source))] = part / frozen.scales[layer]
    sides |= {path_label(path): paths[path] for path in sorted(paths, key=lambda path: (len(path), path))}
    biases = frozen.of_biases(layer)
    if order < layer:
        sides["remainder"] = read(frozen.streams[layer] - frozen.embedded - biases) - sum(paths.values())
    return sides | {"bias": read(biases) + torch.cat([attention.Q.b[index], attention.K.b[index]])}


def _order(query: str, key: str) -> int | str:
    return "remainder" if "remainder" in (query, key) else (query + key).count("H")


def expand_attention(
    model: Any, input: Input, head: HeadLike, *, max_order: int | None = None, cache: Any = None
) -> Expansion:
    """A head's scores as terms [term, batch, destination, source]; the softmax of their sum is its pattern.

    A term is labelled `(query side, key side)`. A side is `token`, `position`, a path of earlier heads, or
    `bias`. Paths through more than `max_order` heads go into one `remainder`. Over 10,000 terms are refused.
    """
    view = read_linear(model, "expand_attention")
    chosen, run = view.heads.one(head), Run.of(view, input, cache)
    order, length = highest_order(chosen.layer, max_order), run.batch.length
    paths = count_paths(replace(view.heads, n_layers=chosen.layer), order)
    count = (paths + (view.W_pos is not None) + (order < chosen.layer) + 1) ** 2
    check_terms(count, "expand_attention")
    n_bytes = 3 * count * len(run.batch) * length**2 * view.dtype.itemsize
    check_fits("The expansion", n_bytes, view.device, "Set max_order lower, or shorten the input.")

    values = torch.empty(count, len(run.batch), length, length, dtype=view.dtype, device=view.device)
    errors = []
    for rows, frozen in frozen_pieces(run, "Expanding attention"):
        attention, sides = frozen.layers[chosen.layer], _sides(view, frozen, chosen, order)
        queries, keys = map(attention.turn, torch.stack(list(sides.values())).chunk(2, -1))
        terms = einsum(queries / attention.divisor, keys, "q b d e, k b s e -> q k b d s").flatten(0, 1)
        values[:, rows], scores = terms, terms.sum(0)
        error = (causal_softmax(scores) - frozen.patterns[chosen.layer][:, chosen.head]).abs().amax(-1)
        allowed = 1e-3 + 8 * view.rounding * (1 + scores.abs().amax())
        errors.append((error > allowed) & frozen.batch.real)
    if torch.cat(errors).any():
        raise CircuitsError(f"{chosen}'s pattern in this run is not what its weights give. Remove hooks that edit it.")
    pairs = [(f"({query}, {key})", query, key, _order(query, key)) for query in sides for key in sides]
    return Expansion(
        title=f"Terms (query side, key side) of {chosen}'s attention scores",
        tensor=values.masked_fill_(future(length, view.device) | ~run.batch.real[..., None], torch.nan),
        conventions={} if max_order is None else {"max_order": max_order},
        _terms=pd.DataFrame(pairs, columns=["term", "query", "key", "order"]),
        **spelt(run),
    )
