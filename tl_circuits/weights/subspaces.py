"""Who uses which part of the residual stream.

A reader or writer `M` is summed up by `G = M M^T` over the stream. No measure depends on the basis:

    dimensions = tr(G)^2 / tr(G G)                       (n, for n equal singular values)
    overlap    = tr(G G') / (norm(G) norm(G'))           (0 for disjoint subspaces, 1 for the same)
    deletion   = -cos(S, S OV_b), for a writer S         (1 if head b writes the exact opposite)
"""

from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.attention import Attention
from tl_circuits.core.devices import CPU, tiles
from tl_circuits.core.lowrank import Thin, pair_norms, pair_products, reduce_outer, unit
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.support import EVERY_PART, read
from tl_circuits.host.view import View
from tl_circuits.results.findings import ResidualSubspaces
from tl_circuits.results.scores import Scores, head_axis
from tl_circuits.results.tables import columns_of
from tl_circuits.weights.composition import layer_groups, reader, writer
from tl_circuits.weights.eigenvalues import Square, gram
from tl_circuits.weights.omissions import OF_OV, left_out

_ROLES = ("Q", "K", "V", "write")
_COLUMNS = [f"{role.lower()}_{measure}" for measure in ("dimensions", "embedding", "unembedding") for role in _ROLES]


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    return top / bottom.where(bottom != 0, 1)


def _usage(thin: Thin, embeddings: list[Square]) -> Float[Tensor, "3 head"]:
    size = torch.linalg.matrix_norm(thin @ thin.mT)
    overlaps = [_ratio(((thin @ unit(G)) * thin).sum((1, 2)), size) for G in embeddings]
    return torch.stack([_ratio(thin.square().sum((1, 2)), size).square(), *overlaps])


def _head_deletion(written: Thin, attention: Attention) -> Float[Tensor, "a b"]:
    agreement = (pair_products(written, attention.V.W.mT) * pair_products(written, attention.W_O)).sum((1, 3))
    return -_ratio(agreement, pair_norms(written, reduce_outer(attention.V.W, attention.W_O.mT)))


def _embedding_deletion(G: Square, attention: Attention) -> Float[Tensor, " b"]:
    W_V, W_O = attention.V.W, attention.W_O
    moved = ((W_V.mT @ G @ W_V) * (W_O @ W_O.mT)).sum((1, 2)).clamp(min=0)
    return -_ratio(((W_O @ G) * W_V.mT).sum((1, 2)), (moved * G.trace()).sqrt())


def _unembedding_gram(X: Embedding) -> Square:
    view, unembedding = X.view, X.view.unembedding
    parts = tiles(view.n_outputs, view.d_model, view.device)
    columns = (unembedding.directions(part) - unembedding.mean_direction for part in parts)
    return sum((part.T @ part for part in columns), start=unembedding.raw_bias.new_zeros(()))


def _deletion(view: View, of_embedding: list[Tensor]) -> Scores:
    n_layers, n_heads = view.heads.n_layers, view.heads.n_heads
    scores = torch.full((1 + n_layers * n_heads, n_layers, n_heads), torch.nan, dtype=view.dtype, device=view.device)
    for layer, row in enumerate(of_embedding):
        scores[0, layer] = row
    for sources, writers, targets in layer_groups(view, "Deletion"):
        for target in targets:
            attention = view.attention(target)
            for source, written in zip(range(sources.start, target), writers, strict=False):
                scores[1 + source * n_heads :][:n_heads, target] = _head_deletion(written, attention)
    writers_axis = {"writer": ["embedding", *map(str, view.heads.all())]}
    title = "Deletion of what was written earlier"
    return Scores(
        title=title, tensor=scores, _axes=(writers_axis, head_axis(view.heads)), _value="deletion", _unit="deletion"
    )


@analysis
def residual_subspaces(model: Any) -> ResidualSubspaces:
    """How the embedding, the unembedding and each head share the residual stream.

    For each head's `q`, `k`, `v` and `write`, `df` has its effective `dimensions` and its overlap with the
    `embedding` and the `unembedding`. See `ResidualSubspaces` for the rest.
    """
    view = read(model, *EVERY_PART)
    X = Embedding(view, "plain")
    embeddings = [gram(X, 0, 0), _unembedding_gram(X)]
    usage, of_embedding = [embeddings[0].new_zeros(0, len(_COLUMNS))], []
    for layer in range(view.heads.n_layers):
        attention = view.attention(layer)
        thins = [*(reader(attention, kind) for kind in "QKV"), writer(attention)]
        usage.append(torch.stack([_usage(thin, embeddings) for thin in thins], 1).flatten(0, 1).T)
        of_embedding.append(_embedding_deletion(embeddings[0], attention))
    frame = pd.DataFrame(torch.cat(usage).cpu().numpy(), columns=_COLUMNS)
    frame.insert(0, "head", list(map(str, view.heads.all())))
    singular = torch.linalg.eigvalsh(torch.stack(embeddings).to(CPU).double()).flip(1).clamp(min=0).sqrt()
    return ResidualSubspaces(
        title="Use of the residual stream",
        tensor=columns_of(frame, _COLUMNS, embeddings[0]).view(view.heads.n_layers, view.heads.n_heads, len(_COLUMNS)),
        spectra=pd.DataFrame(
            {"dimension": range(view.d_model), "embedding": singular[0].numpy(), "unembedding": singular[1].numpy()}
        ),
        overlap=float((unit(embeddings[0]) * unit(embeddings[1])).sum()),
        deletion=_deletion(view, of_embedding),
        conventions={"embedding": "plain"},
        notes=X.notes + left_out(view, "QK norm", *OF_OV),
        _frame=frame,
        _value="write_dimensions",
        _unit="dimensions",
        _label="{head}",
        _of="head",
    )
