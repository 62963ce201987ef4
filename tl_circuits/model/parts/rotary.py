"""Rotary positions: each pair of a query's or key's dimensions is rotated by its position, at its own rate.

A score then depends on how far apart the query and the key are, and not on where they are.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

Table = Float[Tensor, "position pair"]


@dataclass(frozen=True)
class Rotary:
    """The rates follow from `base`, unless the model keeps `rates` or a `table` of cosines and sines.

    What it keeps is the truth: it may be rescaled for long contexts, or rounded to half precision.
    """

    dims: int
    base: float
    adjacent_pairs: bool
    rates: Float[Tensor, " pair"] | None = None
    table: tuple[Table, Table] | None = None
    stretch: float = 1.0  # YaRN and LongRoPE also lengthen what they rotate. A table has that in it.

    def _cos_and_sin(self, start: int, count: int, like: Tensor) -> tuple[Table, Table]:
        if self.table is not None and start + count <= len(self.table[0]):
            cos, sin = (part[start : start + count] for part in self.table)
            return cos.to(like), sin.to(like)
        exact = torch.float64 if like.dtype == torch.float64 else torch.float32
        if self.rates is None:
            rates = self.base ** (-torch.arange(0, self.dims, 2, device=like.device, dtype=exact) / self.dims)
        else:
            rates = self.rates.to(like.device, exact)
        angles = torch.arange(start, start + count, device=like.device)[:, None] * rates
        return (angles.cos() * self.stretch).to(like.dtype), (angles.sin() * self.stretch).to(like.dtype)

    def _rotated(self, x: Tensor, cos: Table, sin: Table) -> Tensor:
        paired, rest = x[..., : self.dims], x[..., self.dims :]
        if self.adjacent_pairs:
            a, b = paired[..., 0::2], paired[..., 1::2]
        else:  # Each dimension of the first half is paired with its match in the second.
            a, b = paired.chunk(2, dim=-1)
        pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1 if self.adjacent_pairs else -2)
        return torch.cat([pairs.flatten(-2), rest], dim=-1)

    def rotate(self, x: Float[Tensor, "... seq d_head"]) -> Float[Tensor, "... seq d_head"]:
        """Rotate each row by its position."""
        return self._rotated(x, *self._cos_and_sin(0, x.shape[-2], x))

    def at_offset(self, queries: Float[Tensor, "... d_head"], offset: int) -> Float[Tensor, "... d_head"]:
        """Queries that meet unrotated keys as if those lay `offset` places back."""
        if offset == 0 and self.stretch == 1:
            return queries
        cos, sin = self._cos_and_sin(offset, 1, queries)
        return self._rotated(queries, cos * self.stretch, sin * self.stretch)
