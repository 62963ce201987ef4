"""Weights with their norms folded in, so that a raw model and its processed twin read alike.

A norm is `centre(x) / scale(x) * gain + bias`. All of it is linear but the scale, so the centring, the
gain and the bias move into the matrices that read through it. Nothing here writes to a model's tensors.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_circuits.core.devices import tiles, vocabulary_tiles
from tl_circuits.core.rotary import Rotary

Stream = Float[Tensor, "... seq d_model"]
PerHead = Float[Tensor, "... head seq d_head"]
Pattern = Float[Tensor, "... head destination source"]


def centre(x: Tensor, dim: int = -1) -> Tensor:
    return x - x.mean(dim, keepdim=True)


def future(length: int, device: torch.device) -> Bool[Tensor, "destination source"]:
    return torch.ones(length, length, dtype=torch.bool, device=device).triu(1)


def causal_softmax(scores: Pattern) -> Pattern:
    return scores.masked_fill(future(scores.shape[-1], scores.device), -torch.inf).softmax(-1)


@dataclass(frozen=True)
class Norm:
    """LayerNorm (`centres`), RMSNorm, or with `eps` None no norm at all."""

    centres: bool = False
    eps: float | None = None
    gain: Float[Tensor, " d_model"] | None = None
    bias: Float[Tensor, " d_model"] | None = None

    def scale(self, x: Stream) -> Float[Tensor, "... seq 1"]:
        if self.eps is None:
            return torch.ones_like(x[..., :1])
        length = torch.linalg.vector_norm(centre(x) if self.centres else x, dim=-1, keepdim=True)
        return (length.square() / x.shape[-1] + self.eps).sqrt()

    def bare(self, x: Stream) -> Stream:
        """The norm without its gain and bias."""
        return (centre(x) if self.centres else x) / self.scale(x)

    def fold(self, reader: Float[Tensor, "... d_model n"]) -> Float[Tensor, "... d_model n"]:
        reader = reader if self.gain is None else reader * self.gain[:, None]
        return centre(reader, -2) if self.centres else reader


@dataclass(frozen=True)
class Reader:
    """A layer's query, key or value map. `raw` has a matrix for every head, shared or not."""

    raw: Float[Tensor, "head d_model d_head"]
    raw_bias: Float[Tensor, "head d_head"]
    norm: Norm

    @cached_property
    def W(self) -> Float[Tensor, "head d_model d_head"]:
        return self.norm.fold(self.raw)

    @cached_property
    def b(self) -> Float[Tensor, "head d_head"]:
        return self.raw_bias if self.norm.bias is None else self.raw_bias + self.norm.bias @ self.raw

    def linear(self, scaled: Stream) -> PerHead:
        """What the heads read from a stream that is already divided by the norm's scale."""
        return einsum(scaled, self.W, "... seq d, head d e -> ... head seq e")

    def affine(self, scaled: Stream) -> PerHead:
        return self.linear(scaled) + self.b[:, None]


@dataclass(frozen=True)
class Attention:
    norm: Norm
    Q: Reader
    K: Reader
    V: Reader
    raw_W_O: Float[Tensor, "head d_head d_model"]
    b_O: Float[Tensor, " d_model"]
    divisor: float
    centres_writers: bool
    rotary: Rotary | None
    shortformer: Float[Tensor, "n_ctx d_model"] | None

    @cached_property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return centre(self.raw_W_O) if self.centres_writers else self.raw_W_O

    @cached_property
    def constant(self) -> Float[Tensor, " d_model"]:
        """What the layer writes whatever it attends to, since a pattern's rows sum to one."""
        return self.b_O + einsum(self.V.b, self.W_O, "head e, head e d -> d")

    def reader(self, kind: str) -> Reader:
        return {"Q": self.Q, "K": self.K, "V": self.V}[kind]

    def turn(self, x: Tensor, offset: int | None = None) -> Tensor:
        return x if self.rotary is None or offset == 0 else self.rotary.rotate(x, offset)

    def position_term(self, reader: Reader, length: int) -> PerHead | float:
        """Shortformer positions join after the norm, so they meet the unfolded weights."""
        return 0.0 if self.shortformer is None else self.shortformer[:length] @ reader.raw

    def scores(self, query_side: Stream, key_side: Stream) -> Pattern:
        """Unmasked attention scores, from streams already divided by the norm's scale."""
        queries, keys = (
            self.turn(reader.affine(x) + self.position_term(reader, x.shape[-2]))
            for reader, x in ((self.Q, query_side), (self.K, key_side))
        )
        return queries @ keys.mT / self.divisor

    def pattern(self, stream: Stream) -> Pattern:
        scaled = stream / self.norm.scale(stream)
        return causal_softmax(self.scores(scaled, scaled))

    def write(self, z: PerHead) -> Stream:
        return einsum(z, self.W_O, "... head seq e, head e d -> ... seq d")


@dataclass(frozen=True)
class Unembedding:
    """`W_U` behind the final norm. It is large, so the folding is done on the other factor."""

    raw: Float[Tensor, "d_model vocab"]
    raw_bias: Float[Tensor, " vocab"]
    norm: Norm

    def _pieces(self) -> Iterator[Tensor]:
        """`raw` in working precision, upcast a piece at a time."""
        if self.raw.dtype == self.raw_bias.dtype:
            return iter([self.raw])
        columns = tiles(self.raw.shape[1], self.raw.shape[0], self.raw.device)
        return (self.raw[:, part].to(self.raw_bias.dtype) for part in columns)

    def _times(self, x: Tensor) -> Tensor:
        products = [x @ piece for piece in self._pieces()]
        return products[0] if len(products) == 1 else torch.cat(products, dim=-1)

    @cached_property
    def b(self) -> Float[Tensor, " vocab"]:
        return self.raw_bias if self.norm.bias is None else self.raw_bias + self._times(self.norm.bias)

    def linear(self, scaled: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """Logits without the bias, from a stream already divided by the norm's scale."""
        scaled = centre(scaled) if self.norm.centres else scaled
        return self._times(scaled if self.norm.gain is None else scaled * self.norm.gain)

    def logits(self, scaled: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        return self.linear(scaled).add_(self.b)

    def table(self, x: Float[Tensor, "... d_model"]) -> Float[Tensor, "... vocab"]:
        """`x W_U` centred over the vocabulary, which the softmax cannot tell from uncentred."""
        product = self.linear(x)
        return product.sub_(product.mean(-1, keepdim=True))

    def directions(self, ids: Int[Tensor, "..."] | slice) -> Float[Tensor, "... d_model"]:
        """The folded columns of these tokens."""
        return self.norm.fold(self.raw.T[ids].to(self.raw_bias.dtype)[..., None])[..., 0]

    @cached_property
    def mean_direction(self) -> Float[Tensor, " d_model"]:
        total = torch.stack([piece.sum(1) for piece in self._pieces()]).sum(0)
        return self.norm.fold(total[:, None] / self.raw.shape[1])[:, 0]

    def losses(self, scaled: Stream, targets: Int[Tensor, "... seq-1"]) -> Float[Tensor, "... seq-1"]:
        """Next-token losses, without ever holding every position's logits."""
        rows, wanted = scaled[..., :-1, :].flatten(0, -2), targets.flatten()
        losses = rows.new_empty(len(rows))
        for part in vocabulary_tiles(len(rows), self.raw.shape[1], rows.device):
            losses[part] = torch.nn.functional.cross_entropy(self.logits(rows[part]), wanted[part], reduction="none")
        return losses.view(targets.shape)
