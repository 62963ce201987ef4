"""Sums over the whole vocabulary that every head of a model shares. Each is [d_model, d_model]."""

from collections.abc import Callable
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.memory import tiles
from tl_circuits.model.embedding import Embedding
from tl_circuits.weights.bases import Basis

Square = Float[Tensor, "d_model d_model"]
Shared = TypeVar("Shared")


def unembed_times_embed(X: Embedding, layer: int) -> Square:
    """`W_U X`: from the stream to the logits, and back through the embedding that this layer sees.

    It is summed a tile of the vocabulary at a time. `W_U` is large, so it is folded and centred only afterwards.
    The answer is kept until the weights change.
    """
    view, unembedding, key = X.view, X.view.unembedding, f"W_U X, {X.kind(layer)}"
    if key not in view.reading.kept:
        product = torch.zeros(view.d_model, view.d_model, dtype=view.dtype, device=view.device)
        sum_of_rows = product.new_zeros(view.d_model)
        for part in X.tiles():
            rows = X.rows(part, layer)
            product.addmm_(unembedding.raw[:, part].to(view.dtype), rows)
            sum_of_rows += rows.sum(0)
        view.reading.kept[key] = unembedding.norm.fold(product) - unembedding.mean_direction[:, None] * sum_of_rows
    return view.take(view.reading.kept[key]).clone()


def gram(left: Basis, right: Basis, left_layer: int, right_layer: int) -> Square:
    """The one side's rows, transposed, times the other's. Each is as its layer sees it."""
    view = left.view
    is_same = left.name == right.name and left.X.kind(left_layer) == right.X.kind(right_layer)
    product = torch.zeros(view.d_model, view.d_model, dtype=view.dtype, device=view.device)
    for part in tiles(left.size, view.d_model, view.device):
        left_rows = left.rows(part, left_layer)
        product.addmm_(left_rows.T, left_rows if is_same else right.rows(part, right_layer))
    return product


def shared_gram(left: Basis, right: Basis) -> Callable[[int, int], Square]:
    return once_per_kind(left.X, lambda _, *layers: gram(left, right, *layers))


def once_per_kind(X: Embedding, compute: Callable[..., Shared]) -> Callable[..., Shared]:
    """`compute(X, *layers)`, shared between layers that see the same token matrix."""
    known: dict[tuple[str, ...], Shared] = {}

    def shared(*layers: int) -> Shared:
        key = tuple(map(X.kind, layers))
        if key not in known:
            known[key] = compute(X, *layers)
        return known[key]

    return shared
