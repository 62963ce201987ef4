"""The best rows by `max(A B^T) * max(C D^T) * weight`, without computing most of either product.

Columns are visited longest first. Cauchy-Schwarz caps what the rest could add, and a row is dropped as soon
as its cap is below the scores already found. So the answer is the one that the dense products give.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.topk import row_maxima

_SMALL = 2**24  # Entries of a product that is quicker to compute than to bound.
_STAGES = [n / 64 for n in (0, 1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64)]  # Shares of the columns.
_ROUNDING = 1e-3

Chosen = Int[Tensor, " n"] | slice


@dataclass(frozen=True)
class Product:
    rows: Float[Tensor, "rows rank"]
    columns: Float[Tensor, "columns rank"]

    def maxima(self, chosen: Chosen = slice(None)) -> Float[Tensor, " n"]:
        """Floored at 0, so that two negative maxima don't make a positive score."""
        return row_maxima(self.rows[chosen], self.columns).clamp(min=0)


def _roots(vectors: Float[Tensor, "n rank"]) -> tuple[Tensor, Tensor]:
    """`R` with `R R^T` near `vectors^T vectors`, and the transpose of its inverse."""
    variances, axes = torch.linalg.eigh((vectors.T @ vectors).double())
    widths = variances.clamp(min=float(variances[-1]) * 1e-6 + 1e-30).sqrt()
    return axes * widths, axes / widths


def _lengths(vectors: Float[Tensor, "n rank"], basis: Float[Tensor, "rank rank"]) -> Float[Tensor, " n"]:
    """In float64, since the basis may be ill-conditioned."""
    return torch.cat([(part.double() @ basis).norm(dim=1) for part in vectors.split(2048)]).to(vectors)


class Bounds:
    """A `floor` and a `ceiling` on each of a product's `maxima`, which meet once every column is visited."""

    def __init__(self, product: Product) -> None:
        self.rows, mean = product.rows, product.columns.mean(0)
        spread = product.columns - mean
        # Any basis gives a true bound. The tightest shares each singular value evenly between the factors.
        (row_root, _), (root, inverse) = _roots(self.rows), _roots(spread)
        axes, values, _ = torch.linalg.svd(root.T @ row_root)
        self.reach = _lengths(self.rows, root @ axes / values.sqrt())
        self.lengths, order = _lengths(spread, inverse @ axes * values.sqrt()).sort(descending=True)
        self.columns, self.middle = product.columns[order], self.rows @ mean
        self.floor, self.ceiling = torch.zeros_like(self.middle), torch.full_like(self.middle, torch.inf)

    def visit(self, alive: Chosen, start: float, stop: float) -> None:
        """Multiply these rows by the columns between these two shares."""
        first, last = (round(share * len(self.columns)) for share in (start, stop))
        floor = self.floor[alive].maximum(row_maxima(self.rows[alive], self.columns[first:last]))
        self.floor[alive] = self.ceiling[alive] = floor
        if last < len(self.columns):
            middle, reach = self.middle[alive], self.reach[alive] * self.lengths[last]
            self.ceiling[alive] = floor.maximum(middle + reach + _ROUNDING * (middle.abs() + reach))


def _pruned_scores(first: Product, second: Product, weights: Float[Tensor, " rows"], n: int) -> Float[Tensor, " rows"]:
    """Exact for the `n` best rows, and too low for those that were dropped."""
    a, b, alive = Bounds(first), Bounds(second), torch.arange(len(weights), device=weights.device)
    for start, stop in pairwise(_STAGES):
        a.visit(alive, start, stop)
        b.visit(alive, start, stop)
        scores = a.floor * b.floor * weights
        if start == 0:  # A few likely rows, multiplied out, set a high bar early.
            leaders = scores.topk(16 * n).indices
            bar = (first.maxima(leaders) * second.maxima(leaders) * weights[leaders]).topk(n).values[-1]
        bar = bar.maximum(scores.topk(n).values[-1])
        alive = alive[(a.ceiling * b.ceiling * weights)[alive] >= bar * (1 - _ROUNDING)]
    return scores


def best_rows(first: Product, second: Product, weights: Float[Tensor, " rows"], n: int) -> Int[Tensor, " n"]:
    """The `n` best rows, best first."""
    large = len(weights) > 64 * n and len(weights) * max(len(first.columns), len(second.columns)) > _SMALL
    if large and weights.device.type == "cpu":  # Pruning would make a GPU wait for the CPU at every stage.
        scores = _pruned_scores(first, second, weights, n)
    else:
        scores = first.maxima() * second.maxima() * weights
    return scores.argsort(descending=True, stable=True)[:n]
