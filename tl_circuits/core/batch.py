"""Rows of token ids, padded on the right. Attention is causal, so padding never reaches a real token."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    tokens: Int[Tensor, "batch seq"]
    real: Bool[Tensor, "batch seq"]

    @classmethod
    def unpadded(cls, tokens: Int[Tensor, "batch seq"]) -> "Batch":
        return cls(tokens, torch.ones_like(tokens, dtype=torch.bool))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(self.tokens[rows], self.real[rows])

    @property
    def length(self) -> int:
        return self.tokens.shape[1]

    @property
    def targets(self) -> Int[Tensor, "batch seq-1"]:
        return self.tokens[:, 1:]

    @property
    def predicts(self) -> Bool[Tensor, "batch seq-1"]:
        """The positions that have a real next token."""
        return self.real[:, 1:]
