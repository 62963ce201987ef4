"""The token matrix `X` [vocab, d_model]: each token as a reader of the residual stream sees it."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.errors import CircuitsError, check_choice
from tl_circuits.core.memory import may_hold, tiles
from tl_circuits.model.parts.mlp import FeedForward
from tl_circuits.model.parts.norms import Stream
from tl_circuits.model.support import require
from tl_circuits.model.view import View

_KEPT, _MOST_KEPT = "token matrix", 2**26  # Numbers: 268 MB in float32. A larger one is made afresh, a tile at a time.


class Embedding:
    """One `embedding` option for one model. Layer `n_layers` stands for the unembedding.

    "plain" is `W_E` as it is. "normed" divides each row by its own size, as a reader's norm would. "mlp0" first adds
    what the first MLP makes of the token. "auto" is "mlp0" for a layer that comes after that MLP, and else "normed".
    """

    def __init__(self, view: View, option: str = "auto") -> None:
        check_choice("embedding", option, ("auto", "plain", "normed", "mlp0"))
        if option == "mlp0" and not view.has_mlps:
            raise CircuitsError("embedding='mlp0' needs a model with MLPs. Use 'auto', 'normed' or 'plain'.")
        self.view, self.option = view, option

    def kind(self, layer: int) -> str:
        if self.option != "auto":
            return self.option
        return "mlp0" if self.view.has_mlps and layer > 0 else "normed"

    def label(self, *layers: int) -> str:
        kinds = list(dict.fromkeys(map(self.kind, sorted(layers)))) or [self.kind(0)]
        return kinds[0] if len(kinds) == 1 else "normed in layer 0, then mlp0"

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.view.has_mlps:
            return ()
        ignored = "every MLP but the first" if self.option in ("auto", "mlp0") else "every MLP"
        return (f"This model has MLPs, and these figures ignore {ignored}. They describe direct paths only.",)

    def seen(self, stream: Stream, layer: int) -> Stream:
        """Embedded tokens as this layer's readers see them."""
        kind = self.kind(layer)
        if kind == "plain":
            return self.view.written(stream)
        if kind == "mlp0":
            stream = stream + self._first_mlp(stream)
        return self.view.first_norm.bare(stream)

    def rows(self, ids: Int[Tensor, "..."] | slice, layer: int) -> Float[Tensor, "... d_model"]:
        """A slice is taken to be one of `tiles()`, with the others to follow."""
        if isinstance(ids, slice):
            self._keep_matrix(layer)
        if self.kind(layer) == "mlp0" and _KEPT in self.view.reading.kept:
            return self.view.take(self.view.reading.kept[_KEPT])[ids].clone()
        return self.seen(self.view.token_stream(ids), layer)

    def _keep_matrix(self, layer: int) -> None:
        """Passing the whole vocabulary through the first MLP is most of some analyses' cost, so it is done once."""
        view = self.view
        size = view.vocabulary.size * view.d_model
        is_wanted = self.kind(layer) == "mlp0" and _KEPT not in view.reading.kept
        if is_wanted and size <= _MOST_KEPT and may_hold(size, view.empty):
            matrix = view.empty.new_empty(view.vocabulary.size, view.d_model)
            for part in self.tiles():
                matrix[part] = self.seen(view.token_stream(part), layer)
            view.reading.kept[_KEPT] = matrix

    def tiles(self) -> Iterator[slice]:
        return tiles(self.view.vocabulary.size, self.view.d_model, self.view.device)

    def in_tiles(self, ids: Int[Tensor, " n"], layer: int) -> Iterator[tuple[slice, Float[Tensor, "some d_model"]]]:
        """These rows, some at a time, each time with their places among `ids`."""
        if 2 * len(ids) > self.view.vocabulary.size:
            self._keep_matrix(layer)
        for part in tiles(len(ids), self.view.d_model, self.view.device):
            yield part, self.rows(ids[part], layer)

    def _fill(self, out: Float[Tensor, "n d_model"], ids: Int[Tensor, " n"], layer: int) -> None:
        for part, rows in self.in_tiles(ids, layer):
            out[part] = rows

    def matrix(self, layer: int, ids: Int[Tensor, " n"] | None = None) -> Float[Tensor, "n d_model"]:
        """Many rows of `X`, or all of them, with no larger temporaries."""
        view = self.view
        ids = torch.arange(view.vocabulary.size, device=view.device) if ids is None else ids
        matrix = torch.empty(len(ids), view.d_model, dtype=view.dtype, device=view.device)
        self._fill(matrix, ids, layer)
        return matrix

    def by_layer(
        self, layers: Iterable[int], ids: Int[Tensor, " n"]
    ) -> Iterator[tuple[int, Float[Tensor, "n d_model"]]]:
        """Each layer with these rows of its `X`. One matrix is held, and refilled when the kind changes."""
        kind, matrix = None, None
        for layer in layers:
            if matrix is None:
                matrix = self.matrix(layer, ids)
            elif self.kind(layer) != kind:
                self._fill(matrix, ids, layer)
            kind = self.kind(layer)
            yield layer, matrix

    def times(self, reader: Float[Tensor, "d_model n"], layer: int) -> Float[Tensor, "vocab n"]:
        """`X @ reader`, without holding `X`."""
        return torch.cat([self.rows(part, layer) @ reader for part in self.tiles()])

    @cached_property
    def _first_mlp(self) -> FeedForward:
        require(self.view, "mlp")
        return self.view.mlp(0)
