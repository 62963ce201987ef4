"""Eigenvalues of circuits that map tokens to tokens.

The non-zero eigenvalues of a product don't change when its factors are cycled, so those of the OV circuit
`X W_V W_O W_U` are those of the small matrix `W_O (W_U X) W_V`, and all heads share `W_U X`.
"""

from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core import lowrank
from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError, check_choice, check_count
from tl_circuits.core.heads import HeadLike, HeadsLike
from tl_circuits.core.progress import progress
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.support import read
from tl_circuits.results.spectrum import Spectrum
from tl_circuits.results.tables import Table, columns_of
from tl_circuits.weights.bases import through
from tl_circuits.weights.circuits import offset_convention, parts_for
from tl_circuits.weights.omissions import OF_LOGITS, OF_OV, OF_QK, left_out

Square = Float[Tensor, "d_model d_model"]


def round_trip(X: Embedding, layer: int) -> Square:
    """`W_U X`, a tile of the vocabulary at a time, with `W_U` folded and centred afterwards."""
    view, unembedding = X.view, X.view.unembedding
    product = unembedding.raw_bias.new_zeros(view.d_model, view.d_model)
    total = unembedding.raw_bias.new_zeros(view.d_model)
    for part in X.tiles():
        rows = X.rows(part, layer)
        product.addmm_(unembedding.raw[:, part].to(view.dtype), rows)
        total += rows.sum(0)
    return unembedding.norm.fold(product) - unembedding.mean_direction[:, None] * total


def gram(X: Embedding, left: int, right: int) -> Square:
    """`X^T X`, with each side as the given layer sees it."""
    product = torch.zeros(X.view.d_model, X.view.d_model, dtype=X.view.dtype, device=X.view.device)
    for part in X.tiles():
        rows = X.rows(part, left)
        product.addmm_(rows.T, rows if X.kind(left) == X.kind(right) else X.rows(part, right))
    return product


def once_per_kind(X: Embedding, compute: Callable[..., Square]) -> Callable[..., Square]:
    """`compute(X, *layers)`, shared between layers that see the same token matrix."""
    known: dict[tuple[str, ...], Square] = {}

    def shared(*layers: int) -> Square:
        key = tuple(map(X.kind, layers))
        if key not in known:
            known[key] = compute(X, *layers)
        return known[key]

    return shared


@analysis
def ov_eigenvalues(model: Any, *, basis: str = "tokens", embedding: str = "auto") -> Spectrum:
    """Each head's OV eigenvalues. Positive ones mean that attending to a token raises that same token.

    `basis="residual"` leaves the vocabulary out, and takes the eigenvalues of `W_V W_O`.
    """
    check_choice("basis", basis, ("tokens", "residual"))
    view = read(model, "ov", "embed", "unembed") if basis == "tokens" else read(model, "ov")
    view.heads.need_layers(1, "ov_eigenvalues")
    if basis == "tokens":
        view.need_square("ov_eigenvalues", "Use basis='residual', or see the circuit itself with circuit_table.")
    X, layers = Embedding(view, embedding), range(view.heads.n_layers)
    trip = once_per_kind(X, round_trip)
    small = []
    for layer in progress(layers, "OV eigenvalues"):
        attention = view.attention(layer)
        small.append((attention.W_O @ trip(layer) if basis == "tokens" else attention.W_O) @ attention.V.W)
    return Spectrum(
        title="OV eigenvalues",
        tensor=lowrank.eigenvalues(torch.stack(small)),
        conventions={"basis": basis} | ({"embedding": X.label(*layers)} if basis == "tokens" else {}),
        notes=X.notes + left_out(view, *OF_OV, *OF_LOGITS) if basis == "tokens" else left_out(view, *OF_OV),
    )


@analysis
def qk_eigenvalues(
    model: Any,
    *,
    key_via: HeadsLike | None = None,
    query_via: HeadsLike | None = None,
    embedding: str = "auto",
    offset: int = 0,
) -> Spectrum:
    """Each head's QK eigenvalues. Positive ones mean that a token attends to its like.

    With `key_via` a previous-token head, they show induction: attending to what follows its like. Heads
    that are not after the `via` heads are NaN. See `qk_circuit` for the options.
    """
    view = read(model, *parts_for(key_via, query_via))
    view.heads.need_layers(1, "qk_eigenvalues")
    key_path, query_path = view.heads.chain(key_via), view.heads.chain(query_via)
    first = max((head.layer + 1 for head in key_path + query_path), default=0)
    if first == view.heads.n_layers:
        raise CircuitsError(f"No head can read {max(key_path + query_path)}, which is in the last layer.")
    X, conventions = Embedding(view, embedding), offset_convention(view, offset)
    grams, small, seen_by = once_per_kind(X, gram), [], set()
    for layer in progress(range(first, view.heads.n_layers), "QK eigenvalues"):
        attention = view.attention(layer)
        origins = [path[0].layer if path else layer for path in (key_path, query_path)]
        queries = through(view, query_path, attention.at_offset(attention.Q.W, offset))
        small.append(through(view, key_path, attention.K.W).mT @ grams(*origins) @ queries)
        seen_by.update(origins)
    values = lowrank.eigenvalues(torch.stack(small))
    vias = {name: list(path) for name, path in (("key_via", key_path), ("query_via", query_path)) if path}
    return Spectrum(
        title="QK eigenvalues",
        tensor=torch.cat([values.new_full((first, *values.shape[1:]), complex("nan+nanj")), values]),
        conventions={"embedding": X.label(*seen_by), **vias, **conventions},
        notes=X.notes + left_out(view, *OF_QK, *(OF_OV if vias else ())),
    )


@analysis
def ov_eigenvectors(model: Any, head: HeadLike, *, k: int = 5, embedding: str = "auto") -> Table:
    """A head's OV eigenvectors, read as their `k` heaviest tokens.

    Attending to that mixture of tokens adds the same mixture to the logits, times the eigenvalue. Each
    vector has unit length, and is turned to make its heaviest entry real and positive.
    """
    view = read(model, "ov", "embed", "unembed")
    view.need_square("ov_eigenvectors")
    check_count("k", k)
    layer, index = chosen = view.heads.one(head)
    X, attention = Embedding(view, embedding), view.attention(layer)
    outs = view.unembedding.table(attention.W_O[index])
    small = (outs @ X.times(attention.V.W[index], layer)).to(CPU)
    values, left = torch.linalg.eig(small.T)
    order = values.abs().argsort(descending=True, stable=True)
    values, left = values[order], left[:, order].T.to(view.device)
    vectors = torch.complex(left.real @ outs, left.imag @ outs)
    ids = vectors.abs().topk(min(k, view.vocabulary.size)).indices
    weights = vectors.gather(1, ids) / vectors.norm(dim=1, keepdim=True).clamp(min=1e-30)
    weights = (weights * weights[:, :1].sgn().conj()).flatten().to(CPU)
    frame = pd.DataFrame(
        {
            "eigenvector": [number for number in range(len(ids)) for _ in range(ids.shape[1])],
            "eigenvalue": values.repeat_interleave(ids.shape[1]).tolist(),
            "token": view.vocabulary.texts(ids.flatten().tolist()),
            "token_id": ids.flatten().tolist(),
            "weight": weights.real.tolist(),
            "imaginary": weights.imag.tolist(),
        }
    )
    return Table(
        title=f"OV eigenvectors of {chosen}",
        tensor=columns_of(frame, "weight", outs).view(ids.shape),
        conventions={"embedding": X.label(layer)},
        notes=X.notes + left_out(view, *OF_OV, *OF_LOGITS),
        _frame=frame,
        _value="weight",
        _unit="weight",
        _label="{eigenvector}: {token}",
        _of="eigenvector: token",
        _in_order=True,
    )
