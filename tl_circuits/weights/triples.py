"""The search for each head's best (source, destination, out) triples. `skip_trigrams.py` has the formulas."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from tl_circuits.core.heads import Head, by_layer
from tl_circuits.core.progress import progress
from tl_circuits.core.search import Product, best_rows
from tl_circuits.model.embedding import Embedding
from tl_circuits.model.parts.attention import Attention
from tl_circuits.model.view import View

ROLES = ("source", "destination", "out")
ID_COLUMNS = [f"{role}_id" for role in ROLES]

ROW_LENGTH = 128  # Of the rows of text in which a triple's effect is measured, or for which it is estimated.

_SOURCES_AT_ONCE = 128

TokenRows = Iterable[Float[Tensor, "tile d_model"]]


@dataclass(frozen=True)
class Candidates:
    """The tokens that may take a role, and how many to list. None lists them all, in the order that they were named."""

    ids: Int[Tensor, " n"]
    wanted: int | None

    @property
    def are_named(self) -> bool:
        return self.wanted is None

    @property
    def n_listed(self) -> int:
        return len(self.ids) if self.wanted is None else min(self.wanted, len(self.ids))

    def best(self, scores: Float[Tensor, "source n"]) -> Int[Tensor, "source listed"]:
        """For each source, the places in `ids` of the tokens to list."""
        if self.wanted is None:
            return torch.arange(len(self.ids), device=scores.device).expand_as(scores)
        return scores.topk(self.n_listed).indices


class Roles(NamedTuple):
    sources: Candidates
    destinations: Candidates
    outs: Candidates

    @property
    def are_named(self) -> bool:
        return all(role.are_named for role in self)

    @property
    def n_triples(self) -> int:
        """How many are listed for each head."""
        return prod(role.n_listed for role in self)


class Triples(NamedTuple):
    ids: Int[Tensor, "triple 3"]  # Source, destination and out.
    values: Float[Tensor, "triple 2"]  # qk and ov.

    @classmethod
    def joined(cls, parts: list["Triples"]) -> "Triples":
        return cls(torch.cat([part.ids for part in parts]), torch.cat([part.values for part in parts]))


def _every_combination(*columns: Tensor) -> Tensor:
    """Columns that broadcast to [source, destination, out], as a row for each triple."""
    return torch.stack(torch.broadcast_tensors(*columns), -1).flatten(0, 2)


def _best_triples(qk: Product, ov: Product, weights: Float[Tensor, " vocab"], roles: Roles) -> Triples:
    sources, destinations, outs = roles
    if sources.wanted is None:
        chosen = torch.arange(len(sources.ids), device=weights.device)
    else:
        chosen = best_rows(qk, ov, weights[sources.ids], sources.n_listed)

    parts = []
    for some in chosen.split(_SOURCES_AT_ONCE):
        scores = qk.rows[some] @ qk.columns.T  # [source, destination]
        logits = ov.rows[some] @ ov.columns.T  # [source, out]
        best_destinations = destinations.best(scores * weights[destinations.ids])
        best_outs = outs.best(logits)
        ids = _every_combination(
            sources.ids[some][:, None, None],
            destinations.ids[best_destinations][:, :, None],
            outs.ids[best_outs][:, None, :],
        )
        values = _every_combination(
            scores.gather(1, best_destinations)[:, :, None],
            logits.gather(1, best_outs)[:, None, :],
        )
        parts.append(Triples(ids, values))
    return Triples.joined(parts)


def _rows_for_each(
    X: Embedding, heads: list[Head], ids: Int[Tensor, " n"]
) -> Iterator[tuple[int, list[int], TokenRows]]:
    """Each layer, its heads among these, and the rows of `X` that it sees."""
    layers = by_layer(heads)
    if len(heads) == 1:  # A lone head reads each row once, so the rows need not be held.
        layer = heads[0].layer
        yield layer, layers[layer], (rows for _, rows in X.in_tiles(ids, layer))
    else:
        for layer, rows in X.by_layer(layers, ids):
            yield layer, layers[layer], [rows]


def queries_keys_values(attention: Attention, head: int, rows: TokenRows) -> tuple[Tensor, ...]:
    """Each is [token, d_head]. Only the queries need their bias: the others' adds the same for every source."""
    W_QKV = torch.cat([attention.projection(kind).W[head] for kind in "QKV"], 1)
    parts = []
    for tile in rows:
        queries, keys, values = (tile @ W_QKV).chunk(3, 1)
        if attention.Q.head_norm.rescales:  # A token alone has its own scale, so a table can have QK norm whole.
            queries, keys = attention.Q.vectors(tile, head), attention.K.vectors(tile, head)
        else:
            queries = queries + attention.Q.b[head]
        parts.append((queries, keys, values))
    return tuple(torch.cat(vectors) for vectors in zip(*parts, strict=True))


def out_readers(view: View, W_O: Float[Tensor, "... d_head d_model"], outs: Int[Tensor, " n"]) -> Tensor:
    """[..., d_head, n]: what a head's value adds to each of these logits, over what it adds to the average logit."""
    return W_O @ view.unembedding.centred(outs).T


def _written(view: View, W_O: Float[Tensor, "d_head d_model"], outs: Int[Tensor, " n"]) -> Float[Tensor, "n d_head"]:
    """For most of the vocabulary, one product with all of `W_U` is quicker than gathering its columns."""
    if 8 * len(outs) < view.n_outputs:
        return out_readers(view, W_O, outs).T.contiguous()
    return view.unembedding.table(W_O).T[outs]


def find_triples(
    X: Embedding, heads: list[Head], roles: Roles, weights: Float[Tensor, " vocab"], offset: int, suppressed: bool
) -> Triples:
    """Each head's triples in turn. A token's weight multiplies its score as a source or as a destination."""
    view = X.view
    # Each token that is read gets one row, in rising order of id. The start token's row comes last.
    ids = torch.cat([roles.sources.ids, roles.destinations.ids]).unique()
    source_rows = torch.searchsorted(ids, roles.sources.ids)
    destination_rows = torch.searchsorted(ids, roles.destinations.ids)
    ids = torch.cat([ids, ids.new_tensor([view.vocabulary.start])])
    # The outs that are lowered most are those that the opposite circuit raises most.
    sign = -1 if suppressed else 1

    found: dict[Head, Triples] = {}
    with progress(None, "Skip-trigrams", total=len(heads)) as bar:
        for layer, indices, rows in _rows_for_each(X, heads, ids):
            attention = view.attention(layer)
            for index in indices:
                queries, keys, values = queries_keys_values(attention, index, rows)
                queries = attention.at_offset(queries[destination_rows], offset) / attention.divisor
                qk = Product(keys[source_rows] - keys[-1], queries)
                ov = Product(values[source_rows], _written(view, sign * attention.W_O[index], roles.outs.ids))
                found[Head(layer, index)] = _best_triples(qk, ov, weights, roles)
                bar.update()

    triples = Triples.joined([found[head] for head in heads])
    triples.values[:, 1] *= sign
    return triples


def look_up(X: Embedding, row_heads: list[Head], ids: Int[Tensor, "triple 3"], offset: int) -> Triples:
    """The `qk` and `ov` of these triples, each for its own head. A head's triples are together."""
    view, counts = X.view, Counter(row_heads)
    if not counts:
        return Triples(ids, view.unembedding.b.new_zeros(0, 2))
    tokens = pad(ids[:, :2], (0, 1), value=view.vocabulary.start)
    needed, places = tokens.unique(return_inverse=True)
    places_of, outs_of = (
        dict(zip(counts, part.split([*counts.values()]), strict=True)) for part in (places, ids[:, 2])
    )

    found, layers = {}, by_layer(list(counts))
    for layer, rows in X.by_layer(layers, needed):
        attention = view.attention(layer)
        for head in (Head(layer, index) for index in layers[layer]):
            # Each is [triple, (source, destination, start), d_head].
            vectors = queries_keys_values(attention, head.head, [rows[places_of[head].flatten()]])
            queries, keys, values = (part.unflatten(0, (-1, 3)) for part in vectors)
            queries = attention.at_offset(queries[:, 1], offset) / attention.divisor
            qk = (queries * (keys[:, 0] - keys[:, 2])).sum(1)
            ov = (values[:, 0] * out_readers(view, attention.W_O[head.head], outs_of[head]).T).sum(1)
            found[head] = torch.stack([qk, ov], 1)
    return Triples(ids, torch.cat([found[head] for head in counts]))
