"""The best rows by `max(A B^T) * max(C D^T) * weight`, without computing most of either product.

A cheap ceiling on each maximum rules most rows out. The rest are computed exactly, so the answer is the
one that the dense products give.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.devices import CPU
from tl_circuits.core.topk import row_maxima

_SMALL = 2**24  # Entries of a product that is quicker to compute than to bound.
_OUTLIERS = 16  # One column in this many is too long to bound well, and is multiplied out.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Product:
    rows: Float[Tensor, "rows rank"]
    columns: Float[Tensor, "columns rank"]

    def maxima(self, chosen: Int[Tensor, " n"] | slice = slice(None)) -> Float[Tensor, " n"]:
        """Floored at 0, so that two negative maxima don't make a positive score."""
        return row_maxima(self.rows[chosen], self.columns).clamp(min=0)

    def ceilings(self) -> Float[Tensor, " rows"]:
        """Cauchy-Schwarz, about the columns' mean and in the basis that makes them round."""
        mean = self.columns.mean(0)
        spread = self.columns - mean
        variances, axes = torch.linalg.eigh((spread.T @ spread).to(CPU).double())
        widths = variances.clamp(min=float(variances[-1]) * 1e-6 + 1e-30).sqrt()
        lengths, order = (spread @ (axes / widths).to(spread)).norm(dim=1).sort(descending=True)
        cut = len(order) // _OUTLIERS
        reach = (self.rows @ (axes * widths).to(spread)).norm(dim=1) * lengths[cut]
        middle = self.rows @ mean
        ceiling = torch.maximum(middle + reach, row_maxima(self.rows, self.columns[order[: cut + 1]]))
        return (ceiling + _ROUNDING * (middle.abs() + reach + ceiling.abs())).clamp(min=0)


def best_rows(first: Product, second: Product, weights: Float[Tensor, " rows"], n: int) -> Int[Tensor, " n"]:
    """The `n` best rows, best first."""
    alive = torch.arange(len(weights), device=weights.device)
    if len(weights) > 8 * n and len(weights) * max(len(first.columns), len(second.columns)) > _SMALL:
        first_ceiling, second_ceiling = first.ceilings(), second.ceilings()
        hopeful = (first_ceiling * second_ceiling * weights).topk(max(4 * n, len(weights) // 100)).indices
        bar = (first.maxima(hopeful) * second.maxima(hopeful) * weights[hopeful]).topk(n).values[-1]
        bar = bar * (1 - _ROUNDING)
        alive = alive[first_ceiling * second_ceiling * weights >= bar]
        partial = second.maxima(alive) * weights[alive]
        still = partial * first_ceiling[alive] >= bar
        alive, partial = alive[still], partial[still]
    else:
        partial = second.maxima() * weights
    return alive[(partial * first.maxima(alive)).argsort(descending=True, stable=True)[:n]]
