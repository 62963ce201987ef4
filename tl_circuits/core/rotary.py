"""Rotary positions: each pair of a query's or key's dimensions turns at its own rate."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class Rotary:
    dims: int
    base: float
    adjacent_pairs: bool
    stored_rates: Float[Tensor, " pair"] | None = None  # A model cast to half precision has them rounded.

    def rotate(self, x: Float[Tensor, "... seq d_head"], offset: int | None = None) -> Float[Tensor, "... seq d_head"]:
        """Turn each row by its own position, or every row by `offset`."""
        exact = torch.float64 if x.dtype == torch.float64 else torch.float32
        if self.stored_rates is None:
            rates = self.base ** (-torch.arange(0, self.dims, 2, device=x.device, dtype=exact) / self.dims)
        else:
            rates = self.stored_rates.to(x.device, exact)
        positions = torch.arange(x.shape[-2], device=x.device)[:, None] if offset is None else offset
        cos, sin = (positions * rates).cos().to(x.dtype), (positions * rates).sin().to(x.dtype)
        turned, rest = x[..., : self.dims], x[..., self.dims :]
        a, b = (turned[..., 0::2], turned[..., 1::2]) if self.adjacent_pairs else turned.chunk(2, dim=-1)
        pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1 if self.adjacent_pairs else -2)
        return torch.cat([pairs.flatten(-2), rest], dim=-1)
