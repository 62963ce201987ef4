"""What a side of a QK circuit is written in: tokens, positions, or the unembedding's directions."""

from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.devices import CPU, tiles
from tl_circuits.core.errors import CircuitsError, check_choice
from tl_circuits.core.heads import Head
from tl_circuits.core.positions import as_positions
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.view import View

BasisName = Literal["tokens", "positions", "unembedding"]


def through(
    view: View, path: tuple[Head, ...], reader: Float[Tensor, "... d_model n"]
) -> Float[Tensor, "... d_model n"]:
    """`OV_a OV_b ... reader`: the reader as seen from before these heads."""
    for layer, head in reversed(path):
        attention = view.attention(layer)
        reader = attention.V.W[head] @ (attention.W_O[head] @ reader)
    return reader


class Basis:
    """`option` is the argument that named it, for messages."""

    def __init__(self, X: Embedding, name: BasisName, option: str) -> None:
        check_choice(option, name, ("tokens", "positions", "unembedding"))
        self.X, self.view, self.name = X, X.view, name
        if name == "positions" and self.view.W_pos is None:
            raise CircuitsError(
                f"{option}='positions' needs position embeddings, and this model's positions are "
                f"{self.view.positions}. position_preferences shows where its heads look."
            )
        self.vocabulary = self.view.outputs if name == "unembedding" else self.view.vocabulary

    @property
    def size(self) -> int:
        if self.name == "positions" and self.view.W_pos is not None:
            return min(self.view.n_ctx, len(self.view.W_pos))
        return self.vocabulary.size

    def ids(self, chosen: Any, option: str) -> list[int]:
        """Tokens by text or id, positions by number, a slice of either, or None for all."""
        if chosen is None or isinstance(chosen, slice):
            ids = list(range(self.size)[chosen or slice(None)])
        elif self.name != "positions":
            ids = self.vocabulary.ids(chosen)
        else:
            places = as_positions(chosen)
            if not isinstance(places, list) or not all(-self.size <= place < self.size for place in places):
                raise CircuitsError(f"{option} are positions here, from 0 to {self.size - 1}; got {chosen!r}.")
            ids = [place % self.size for place in places]
        if not ids:
            raise CircuitsError(f"{option}={chosen!r} holds nothing. This side has {self.size:,} {self.name}.")
        return ids

    def rows(self, ids: Int[Tensor, " n"], layer: int) -> Float[Tensor, "n d_model"]:
        """Only tokens are divided by their size, since no position or output direction is ever in the stream alone."""
        view = self.view
        if self.name == "tokens":
            return self.X.rows(ids, layer)
        if self.name == "unembedding":
            return view.unembedding.directions(ids) - view.unembedding.mean_direction
        assert view.W_pos is not None
        return view.W_pos[ids]

    def times(self, reader: Float[Tensor, "d_model n"], layer: int, ids: list[int] | None) -> Float[Tensor, "rows n"]:
        """These rows, or all of them, times `reader`, without holding them all."""
        view = self.view
        chosen = torch.arange(self.size, device=CPU) if ids is None else torch.tensor(ids, device=CPU)
        chosen = chosen.to(view.device)
        parts = tiles(len(chosen), view.d_model, view.device)
        return torch.cat([self.rows(chosen[part], layer) @ reader for part in parts])

    def read_by(
        self, kind: str, path: tuple[Head, ...], offset: int = 0, ids: list[int] | None = None
    ) -> Float[Tensor, "rows d_head"]:
        """The queries or keys of the last head of `path`, for rows that came through the heads before it."""
        view, (layer, index) = self.view, path[-1]
        attention = view.attention(layer)
        projection = attention.projection(kind)
        reader = projection.W[index]
        if self.name == "positions" and view.positions == "shortformer":
            if len(path) > 1:
                raise CircuitsError(
                    "This model's positions never enter the residual stream, so no head can pass them on. "
                    "Leave out query_via or key_via on the side of the positions."
                )
            reader = projection.head_norm.linear(projection.of(index))  # They join after the layer's norm.
        if kind == "Q":
            reader = attention.at_offset(reader, offset)
        return self.times(through(view, path[:-1], reader), path[0].layer, ids)
