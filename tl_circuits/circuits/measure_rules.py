"""The last rule of `rules.py`'s chain: from the difference in what is measured, back to the final norm's output."""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.circuits.rules import Pair, cap_slope, delta
from tl_circuits.core.errors import CircuitsError
from tl_circuits.model.parts.norms import Stream, soft_capped
from tl_circuits.passes.measures import Answer, UsersMetric

Logits = Float[Tensor, "batch seq vocab"]

_POINTS_ON_THE_LINE = 4


def measure_rule(measure: Answer | UsersMetric, scaled: Pair, rows: slice) -> tuple[Pair, Stream]:
    """The measure in both runs, and `g` at the final norm's output. `scaled` is the final stream over its scale."""
    if isinstance(measure, Answer):
        return _answer_rule(measure, scaled, rows)
    return _metric_rule(measure, scaled, rows)


def _answer_rule(measure: Answer, scaled: Pair, rows: slice) -> tuple[Pair, Stream]:
    """`g` is the unembedding of the target, less that of its rival, at each row's last position."""
    unembedding, batch = measure.view.unembedding, measure.batch[rows]
    uncapped = torch.stack([measure.uncapped(measure.last_of(run, rows), unembedding, rows) for run in scaled])
    values = soft_capped(uncapped, unembedding.soft_cap) @ measure.signs

    g_logits = measure.signs.expand_as(uncapped[0])  # [batch, token]
    slope = cap_slope(uncapped, unembedding.soft_cap)
    if slope is not None:
        g_logits = g_logits * slope
    direction = g_logits[:, None] @ unembedding.columns(measure.ids[rows])  # [batch, 1, d_model]
    is_last = torch.arange(batch.length, device=scaled.device) == batch.lengths[:, None] - 1
    return values, direction * is_last[..., None]


def _mean_gradient(metric: Callable[[Logits], Tensor], logits: Pair) -> Logits:
    """Along the line between the two runs' logits, by Gauss-Legendre quadrature."""
    clean, corrupt = logits
    places, weights = np.polynomial.legendre.leggauss(_POINTS_ON_THE_LINE)  # For a line from -1 to 1.
    total = torch.zeros_like(clean)
    for place, weight in zip((places + 1) / 2, weights / 2, strict=True):
        with torch.enable_grad():
            point = torch.lerp(corrupt, clean, float(place)).requires_grad_()
            value = metric(point)
            if not value.requires_grad:
                raise CircuitsError(
                    "This metric has no gradient, so its change can't be divided among the logits. Compute it with "
                    "tensor operations, without argmax or .item(), or use patch, which needs no gradient."
                )
            (gradient,) = torch.autograd.grad(value.sum(), point)
        total.add_(gradient, alpha=float(weight))
        del gradient  # It is as large as the logits.
    return total


def _metric_rule(measure: UsersMetric, scaled: Pair, rows: slice) -> tuple[Pair, Stream]:
    """`g` is the metric's mean gradient, corrected so that `g · Δlogits` is exactly the metric's difference."""
    unembedding = measure.view.unembedding

    def metric(logits: Logits) -> Float[Tensor, " batch"]:
        return measure.of_logits(measure.filled(logits, rows).clone(), rows)

    uncapped = unembedding.uncapped(scaled)
    logits = soft_capped(uncapped, unembedding.soft_cap)
    values = torch.stack([metric(run) for run in logits])
    g = _mean_gradient(metric, logits)

    # The smallest correction that makes up what is missing lies along the logits' difference.
    step = delta(logits).mul_(measure.batch.real[rows, :, None])
    missing = delta(values) - (g * step).sum((1, 2))
    squared_length = step.square().sum((1, 2))
    if not measure.has_errors:  # One number for all the rows has one correction for them all.
        missing = missing.sum(0, keepdim=True)
        squared_length = squared_length.sum(0, keepdim=True)
    correction = (missing / squared_length).where(squared_length > 0, 0)
    g.addcmul_(step, correction[:, None, None])

    slope = cap_slope(uncapped, unembedding.soft_cap)
    return values, unembedding.carried_back(g if slope is None else g * slope)
