"""Two inputs whose rows pair up, such as clean and corrupt prompts."""

from typing import Any

import torch

from tl_circuits.core.batch import Batch
from tl_circuits.core.errors import CircuitsError
from tl_circuits.host.runs import Run
from tl_circuits.host.view import View


def paired_with(batch: Batch, other: Batch, names: tuple[str, str], *, may_be_longer: bool = False) -> Batch:
    """`other` with the shape of `batch`. One row may stand for all. If it `may_be_longer`, it may fill the padding."""
    if len(other) not in (1, len(batch)):
        raise CircuitsError(
            f"{names[0]} has {len(batch)} rows and {names[1]} has {len(other)}. Give as many, or one for all."
        )
    ours, theirs = batch.lengths, other.lengths.expand(len(batch))
    unequal = theirs < ours if may_be_longer and other.length == batch.length else theirs != ours
    if unequal.any():
        row = int(unequal.long().argmax())
        raise CircuitsError(
            f"Row {row} has {int(ours[row])} tokens in {names[0]} and {int(theirs[row])} in {names[1]}. "
            "The two rows of a pair must have the same length, so that their positions line up."
        )
    width = min(batch.length, other.length)
    tokens = batch.tokens.clone()
    tokens[:, :width] = other.tokens[:, :width]
    return Batch(tokens, batch.real, notes=other.notes)


def read_pairs(view: View, clean: Any, corrupt: Any) -> tuple[Batch, Batch]:
    first, second = Run.of(view, clean).batch, Run.of(view, corrupt).batch
    return first, paired_with(first, second, ("clean", "corrupt"))


def shared_prefix(first: Batch, second: Batch) -> int:
    """How many positions are alike in every pair. Up to there the two passes are too."""
    alike = (first.tokens == second.tokens).all(0)
    return int(alike.to(torch.long).cumprod(0).sum())
