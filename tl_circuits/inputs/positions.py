"""The ways to name positions. They count within each row's real tokens, and negative ones from its end."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError, is_integer
from tl_circuits.core.vocabulary import Vocabulary
from tl_circuits.inputs.batch import Batch
from tl_circuits.inputs.spelling import SpelledRow

Positions = int | slice | Sequence[int] | Tensor | str | Sequence[str]
OnePosition = int | str | Sequence[int] | Sequence[str]
Mask = Bool[Tensor, "#batch seq"]

_FOR_EACH_ROW = "To give each row its own, pass a mask shaped like the input, or the text at those positions."


def _texts(positions: Any) -> tuple[str, ...] | None:
    items = positions.tolist() if hasattr(positions, "tolist") and not isinstance(positions, Tensor) else positions
    items = [items] if isinstance(items, str) else items
    is_text = isinstance(items, list | tuple) and len(items) > 0 and all(isinstance(item, str) for item in items)
    return tuple(items) if is_text else None


def as_positions(positions: Any, name: str = "positions") -> slice | list[int] | tuple[str, ...] | Mask | None:
    """A slice, a list of indices, a tuple of texts or a mask, or None for every position."""
    if positions is None or isinstance(positions, slice):
        return None if positions == slice(None) else positions
    if texts := _texts(positions):
        return texts
    try:
        given = positions if isinstance(positions, Tensor) else torch.as_tensor(np.array(positions), device=CPU)
    except (TypeError, ValueError):
        given = torch.zeros(0, device=CPU)
    if given.dtype == torch.bool and given.ndim in (1, 2):
        return torch.atleast_2d(given).clone()
    values = given.flatten().tolist()
    if given.ndim in (1, 2) and given.shape[-1] > 1 and set(values) <= {0, 1} and len(values) > len(set(values)):
        return torch.atleast_2d(given != 0)  # No list of indices repeats itself, so this is a mask of ones and zeros.
    if not values or not all(map(is_integer, values)):
        raise CircuitsError(f"{name} are indices, a slice or a mask of True and False, or text; got {positions!r}.")
    if len(values) > len(set(values)) or (given.ndim > 1 and len(given) > 1):
        raise CircuitsError(f"{name}={given.tolist()} would be one set of indices for every row. {_FOR_EACH_ROW}")
    return values


def mask_for_length(positions: slice | list[int], length: int) -> Bool[Tensor, " seq"]:
    """On the CPU. An index that this length does not have is left out."""
    mask = torch.zeros(length, dtype=torch.bool, device=CPU)
    places = range(length)[positions] if isinstance(positions, slice) else positions
    mask[[place for place in places if -length <= place < length]] = True
    return mask


def _check_indices(name: str, positions: slice | list[int], batch: Batch, longest: int) -> None:
    places = list(range(longest)[positions]) if isinstance(positions, slice) else positions
    if not places or not all(-longest <= place < longest for place in places):
        raise CircuitsError(
            f"{name}={positions!r} are not within this pass of {longest} tokens. "
            "When generating, pass use_past_kv_cache=False."
        )
    from_end = min(places) < 0
    if isinstance(positions, list) and len(places) == len(batch) and places != sorted(places) and not from_end:
        raise CircuitsError(f"{name}={positions} would be one set of indices for all these rows. {_FOR_EACH_ROW}")
    if from_end or (isinstance(positions, slice) and min(positions.start or 0, positions.stop or 0) < 0):
        batch.check_ends_are_known()


def _spelled(name: str, texts: tuple[str, ...], batch: Batch, vocabulary: Vocabulary) -> list[list[int]]:
    """For each row, the tokens that spell its text."""
    if len(texts) not in (1, len(batch)):
        raise CircuitsError(f"{name} is one text, or one for each of the {len(batch)} rows; got {len(texts)}.")
    rows = [SpelledRow(vocabulary, ids, row) for row, ids in enumerate(batch.rows())]
    return [row.tokens_of(texts[row.row % len(texts)], name) for row in rows]


def position_mask(
    positions: Any, batch: Batch, vocabulary: Vocabulary, name: str = "positions"
) -> Bool[Tensor, "batch seq"]:
    """A mask of the user's is laid out as their input was. It may be one short, as a tensor of losses is."""
    chosen = as_positions(positions, name)
    if chosen is None:
        return batch.real
    if isinstance(chosen, Tensor):
        if len(chosen) not in (1, len(batch)) or chosen.shape[1] not in (batch.length - 1, batch.length):
            shapes = f"{list(chosen.shape)}, and the input {list(batch.tokens.shape)}"
            raise CircuitsError(f"The {name} mask is shaped {shapes}.")
        chosen = torch.nn.functional.pad(chosen, (0, batch.length - chosen.shape[1]))
        return batch.aligned(chosen.to(batch.real.device).expand_as(batch.real)) & batch.real

    mask = torch.zeros_like(batch.real, device=CPU)
    if isinstance(chosen, tuple):
        for row, places in enumerate(_spelled(name, chosen, batch, vocabulary)):
            mask[row, places] = True
    else:
        lengths = batch.lengths.tolist()
        _check_indices(name, chosen, batch, max(lengths))
        by_length = {length: mask_for_length(chosen, length) for length in set(lengths)}
        for row, length in enumerate(lengths):
            mask[row, :length] = by_length[length]
    return mask.to(batch.real.device)


def one_for_each_row(
    name: str, position: Any, batch: Batch, vocabulary: Vocabulary, lengths: Int[Tensor, " batch"] | None = None
) -> Int[Tensor, " batch"]:
    """One position, or one for each row. Text means its last token. `lengths` are by default the rows' own."""
    lengths = batch.lengths if lengths is None else lengths
    if texts := _texts(position):
        position = [places[-1] for places in _spelled(name, texts, batch, vocabulary)]
    given = position.tolist() if hasattr(position, "tolist") else position
    places = list(given) if isinstance(given, list | tuple) else [given] * len(lengths)
    if len(places) != len(lengths) or not all(map(is_integer, places)):
        raise CircuitsError(
            f"{name} is one whole number or text, or one for each of the {len(lengths)} rows; got {position!r}."
        )
    if min(places) < 0:
        batch.check_ends_are_known()
    for row, (place, length) in enumerate(zip(places, lengths.tolist(), strict=True)):
        if not -length <= place < length:
            raise CircuitsError(
                f"{name}={place} is outside row {row}, whose positions here run from 0 to {length - 1}."
            )
    return lengths.new_tensor(places) % lengths
