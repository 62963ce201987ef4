"""Losses, and means over tokens with standard errors, gathered a batch at a time."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_circuits.core.devices import CPU


def token_losses(logits: Float[Tensor, "... vocab"], targets: Int[Tensor, "..."]) -> Float[Tensor, "..."]:
    """Minus the log-probability of each target."""
    return -logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]


class TokenMean:
    """The mean of one or more per-token figures.

    Tokens of one sequence are correlated, so the error is taken over sequences. A lone sequence has
    nothing to be compared with, and falls back on its tokens.
    """

    def __init__(self) -> None:
        self._parts: list[Tensor] = []

    def add(self, values: Float[Tensor, "... batch seq"], counted: Bool[Tensor, "batch seq"]) -> None:
        values = values.where(counted, 0)
        sums = values.sum(-1)
        counts = counted.sum(-1).to(sums.dtype).expand_as(sums)
        self._parts.append(torch.stack([sums, values.square().sum(-1), counts]))

    def result(self) -> tuple[Float[Tensor, "..."], Float[Tensor, "..."]]:
        """The means and their standard errors, in float64 on the CPU. One value has a NaN error."""
        sums, squares, counts = torch.cat(self._parts, dim=-1).to(CPU).double()
        n_tokens, n_rows = counts.sum(-1), (counts > 0).sum(-1)
        mean = sums.sum(-1) / n_tokens
        # Two estimates of the mean's variance.
        deviations = sums - mean[..., None] * counts
        over_rows = deviations.square().sum(-1) * n_rows / (n_rows - 1) / n_tokens**2
        over_tokens = (squares.sum(-1) / n_tokens - mean**2).clamp(min=0) / (n_tokens - 1)
        variance = over_rows.where(n_rows > 1, over_tokens).where(n_tokens > 1, torch.nan)
        return mean, variance.sqrt()


class RowMean:
    """The mean over rows of many figures, in memory that does not grow with the rows."""

    def __init__(self) -> None:
        self.count = 0
        self._mean: Tensor
        self._squares: Tensor

    def add(self, values: Float[Tensor, "row ..."]) -> None:
        mean = values.mean(0)
        squares = (values - mean).square().sum(0)
        if self.count:  # Merging deviations, unlike summing squares, loses no precision.
            shift, share = mean - self._mean, len(values) / (self.count + len(values))
            mean = self._mean + shift * share
            squares = self._squares + squares + shift.square() * self.count * share
        self._mean, self._squares = mean, squares
        self.count += len(values)

    def result(self) -> tuple[Float[Tensor, "..."], Float[Tensor, "..."]]:
        """The means and their standard errors. One row has a NaN error."""
        if self.count == 1:
            return self._mean, torch.full_like(self._mean, torch.nan)
        return self._mean, (self._squares / (self.count * (self.count - 1))).sqrt()
