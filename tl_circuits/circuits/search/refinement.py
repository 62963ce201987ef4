"""One ranking of a circuit's parts that is good at every size, learnt through a soft mask.

Each part's score starts from its traced effect. A step draws a size, keeps that many parts softly, and moves the
scores so that the model's prediction is better kept. The idea of drawing the size is from Arora et al.'s MAttr.
"""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.circuits.search.judge import Judge, measured, next_token_kl
from tl_circuits.circuits.search.masks import Mask
from tl_circuits.core.progress import progress
from tl_circuits.passes.sweeper import EditedPasses

Scores = Float[Tensor, "label part"]

SHARPNESS = 3  # A score starts at this times the logarithm of its effect's size.
_STEPS, _FEWEST_STEPS, _PARTS_A_STEP = 200, 20, 8
_PAIRS_A_STEP, _MOST_PAIRS = 8, 128
_LEARNING_RATE = 0.3
_LARGEST_SIZE, _RANGE_OF_SIZES = 1000, 40
_WEIGHT_OF_MEASURE = 1.0


def soft_top(scores: Scores, size: float) -> Scores:
    """`sigmoid(scores - threshold)`, with the threshold that makes it sum to `size`."""
    with torch.no_grad():
        low, high = scores.min() - 20, scores.max() + 20
        for _ in range(24):
            threshold = (low + high) / 2
            is_too_low = (scores - threshold).sigmoid().sum() > size
            low, high = threshold.where(is_too_low, low), high.where(is_too_low, threshold)
    # One step of Newton's method barely moves it, and gives it its gradient: a part can rise only if others fall.
    shares = (scores - threshold).sigmoid()
    slope = (shares * (1 - shares)).sum().detach().clamp(min=1e-6)
    return (scores - threshold - (shares.sum() - shares.sum().detach()) / slope).sigmoid()


def _minibatches(judge: Judge) -> list[EditedPasses]:
    task, rows = judge.task, judge.rows[:_MOST_PAIRS]
    alike = task.by_opening(rows)  # Rows with like openings can skip the most.
    count = math.ceil(len(rows) / _PAIRS_A_STEP)
    groups = [alike[len(rows) * number // count : len(rows) * (number + 1) // count] for number in range(count)]
    return [judge.new_passes(piece) for piece in task.pieces_of(groups, crops="opening" in judge.runner.skips)]


def _loss(judge: Judge, passes: EditedPasses, mask: Mask) -> Tensor:
    """The root of the share of the KL divergence that is left, and the share of the measure that is missed."""
    logits = judge.logits(passes, mask)
    loss = (next_token_kl(passes, logits).mean() / float(judge.corrupt.kl.mean())).clamp(min=1e-8).sqrt()
    if not judge.task.measure.needs_every_row:  # A metric can't be given a few rows.
        missed = measured(passes, logits) - measured(passes, passes.clean.logits)
        loss = loss + _WEIGHT_OF_MEASURE * missed.abs().mean() / float(judge.difference.abs().mean())
    return loss


def refined(judge: Judge, effects: Scores, labels: Sequence[Any], size: int | None, seed: int) -> Scores:
    sizes = effects.abs()
    scores = (SHARPNESS * sizes.clamp(min=sizes.max() * 1e-12 + 1e-30).log()).requires_grad_()
    largest = min(max(_LARGEST_SIZE, judge.parts.size // 32, 2 * (size or 0)), scores.numel() / 2)
    smallest = min(largest / _RANGE_OF_SIZES, size or largest)
    n_steps = min(_STEPS, max(_FEWEST_STEPS, scores.numel() // _PARTS_A_STEP))

    draw, minibatches = random.Random(seed), _minibatches(judge)
    optimiser = torch.optim.Adam([scores], betas=(0.8, 0.99), eps=1e-5, foreach=False)
    for step in progress(range(n_steps), "Refining the circuit"):
        if step % len(minibatches) == 0:
            draw.shuffle(minibatches)
        drawn_size = max(1, smallest * (largest / smallest) ** draw.random())
        with torch.enable_grad():
            mask = Mask(judge.parts, soft_top(scores, drawn_size), labels)
            (scores.grad,) = torch.autograd.grad(_loss(judge, minibatches[step % len(minibatches)], mask), scores)
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 * (1 - step / n_steps))
        optimiser.step()
    return scores.detach()
