"""The ways to name positions of an input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError, is_integer
from tl_circuits.inputs.batch import Batch

Positions = int | slice | Sequence[int] | Tensor
Mask = Bool[Tensor, "#batch seq"]


def as_positions(positions: Any) -> slice | list[int] | Mask | None:
    """A slice, a list of indices or a mask, or None for every position."""
    if positions is None or isinstance(positions, slice):
        return None if positions == slice(None) else positions
    try:
        given = positions if isinstance(positions, Tensor) else torch.as_tensor(np.array(positions), device=CPU)
    except (TypeError, ValueError):
        given = torch.zeros(0, device=CPU)
    if given.dtype == torch.bool and given.ndim in (1, 2):
        return torch.atleast_2d(given).clone()
    indices = given.flatten().tolist()
    if not indices or not all(map(is_integer, indices)):
        raise CircuitsError(f"positions are indices, a slice or a mask of True and False; got {positions!r}.")
    return indices


def check_mask(mask: Mask, batch: int, length: int) -> None:
    if mask.shape not in ((1, length), (batch, length)):
        raise CircuitsError(f"The positions mask is shaped {list(mask.shape)}, and the input {[batch, length]}.")


def check_within(positions: slice | list[int], length: int) -> None:
    places = range(length)[positions] if isinstance(positions, slice) else positions
    if not places or not all(-length <= place < length for place in places):
        raise CircuitsError(
            f"positions={positions!r} are not within this pass of {length} tokens. "
            "When generating, pass use_past_kv_cache=False."
        )


def mask_for_length(positions: slice | list[int], length: int) -> Bool[Tensor, " seq"]:
    """On the CPU. An index that this length does not have is left out."""
    mask = torch.zeros(length, dtype=torch.bool, device=CPU)
    places = range(length)[positions] if isinstance(positions, slice) else positions
    mask[[place for place in places if -length <= place < length]] = True
    return mask


def mask_for_batch(positions: Any, batch: Batch) -> Bool[Tensor, "batch seq"]:
    """Each row counts from its own first token, or back from its own last."""
    chosen = as_positions(positions)
    if chosen is None:
        return batch.real
    if isinstance(chosen, Tensor):
        check_mask(chosen, len(batch), batch.length)
        return batch.aligned(chosen.to(batch.real.device).expand_as(batch.real)) & batch.real
    lengths = batch.lengths.tolist()
    check_within(chosen, max(lengths))
    mask = torch.zeros_like(batch.real, device=CPU)
    by_length = {length: mask_for_length(chosen, length) for length in set(lengths)}
    for row, length in enumerate(lengths):
        mask[row, :length] = by_length[length]
    return mask.to(batch.real.device)


def one_for_each_row(name: str, position: Any, lengths: Int[Tensor, " batch"]) -> Int[Tensor, " batch"]:
    """One position, or one for each row. A negative one counts back from the row's own length."""
    given = position.tolist() if hasattr(position, "tolist") else position
    places = list(given) if isinstance(given, list | tuple) else [given] * len(lengths)
    if len(places) != len(lengths) or not all(map(is_integer, places)):
        raise CircuitsError(
            f"{name} is one whole number, or one for each of the {len(lengths)} rows; got {position!r}."
        )
    for row, (place, length) in enumerate(zip(places, lengths.tolist(), strict=True)):
        if not -length <= place < length:
            raise CircuitsError(
                f"{name}={place} is outside row {row}, whose positions here run from 0 to {length - 1}."
            )
    return lengths.new_tensor(places) % lengths
