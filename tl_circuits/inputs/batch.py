"""Rows of token ids, padded on the right. Attention is causal, so padding never reaches a real token."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    tokens: Int[Tensor, "batch seq"]
    real: Bool[Tensor, "batch seq"]  # False at padding.
    shifts: Int[Tensor, " batch"] | None = None  # How much padding each row had on its left, as the user gave it.
    notes: tuple[str, ...] = ()

    @classmethod
    def unpadded(cls, tokens: Int[Tensor, "batch seq"]) -> "Batch":
        return cls(tokens, torch.ones_like(tokens, dtype=torch.bool))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Int[Tensor, " n"]) -> "Batch":
        return Batch(self.tokens[rows], self.real[rows], None if self.shifts is None else self.shifts[rows])

    def to(self, device: torch.device) -> "Batch":
        shifts = None if self.shifts is None else self.shifts.to(device)
        return Batch(self.tokens.to(device), self.real.to(device), shifts, self.notes)

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @property
    def lengths(self) -> Int[Tensor, " batch"]:
        return self.real.sum(1)

    @property
    def targets(self) -> Int[Tensor, "batch seq-1"]:
        return self.tokens[:, 1:]

    @property
    def predicts(self) -> Bool[Tensor, "batch seq-1"]:
        """The positions that have a real next token."""
        return self.real[:, 1:]

    def aligned(self, values: Tensor, dim: int = 1) -> Tensor:
        """Values that are laid out as the user's rows were, moved to line up with these."""
        return values if self.shifts is None else rolled(values, self.shifts, dim)

    def as_given(self, values: Tensor, dim: int = 1) -> Tensor:
        """The reverse of `aligned`."""
        return values if self.shifts is None else rolled(values, -self.shifts, dim)


def rolled(values: Tensor, shifts: Int[Tensor, " batch"], dim: int) -> Tensor:
    """Each row moved left along `dim` by its own shift."""
    length = values.shape[dim]
    places = (torch.arange(length, device=values.device) + shifts.to(values.device)[:, None]) % length
    shape = [1] * values.ndim
    shape[0], shape[dim] = len(values), length
    return values.gather(dim, places.view(shape).expand_as(values))
