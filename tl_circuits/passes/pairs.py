"""Two inputs whose rows pair up, such as clean and corrupt prompts."""

import torch

from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.batch import Batch
from tl_circuits.inputs.reading import Input
from tl_circuits.model.view import View
from tl_circuits.passes.runs import Run


def paired_with(batch: Batch, other: Batch, names: tuple[str, str], *, may_be_longer: bool = False) -> Batch:
    """`other` with the shape of `batch`, or a refusal that calls the two by their `names`.

    One row of `other` may stand for all. With `may_be_longer`, its rows may have tokens where `batch` has padding.
    """
    if len(other) not in (1, len(batch)):
        raise CircuitsError(
            f"{names[0]} has {len(batch)} rows and {names[1]} has {len(other)}. Give as many, or one for all."
        )
    lengths, other_lengths = batch.lengths, other.lengths.expand(len(batch))
    only_shorter_is_wrong = may_be_longer and other.length == batch.length
    is_misfit = other_lengths < lengths if only_shorter_is_wrong else other_lengths != lengths
    if is_misfit.any():
        row = int(is_misfit.long().argmax())
        raise CircuitsError(
            f"Row {row} has {int(lengths[row])} tokens in {names[0]} and {int(other_lengths[row])} in {names[1]}. "
            "The two rows of a pair must have the same length, so that their positions line up."
        )
    width = min(batch.length, other.length)
    tokens = batch.tokens.clone()
    tokens[:, :width] = other.tokens[:, :width]
    return Batch(tokens, batch.real, notes=other.notes)


def read_pairs(view: View, clean: Input, corrupt: Input) -> tuple[Batch, Batch]:
    first, second = Run.of(view, clean).batch, Run.of(view, corrupt).batch
    return first, paired_with(first, second, ("clean", "corrupt"))


def shared_prefix(first: Batch, second: Batch) -> int:
    """How many of the first positions are alike in every pair. Up to there, the two forward passes are alike too."""
    alike = (first.tokens == second.tokens).all(0)
    return int(alike.to(torch.long).cumprod(0).sum())
