"""Which positions of a run an average is taken over."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Bool
from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.batch import Batch
from tl_circuits.inputs.positions import as_positions, position_mask
from tl_circuits.model.provenance import provenance
from tl_circuits.model.view import View

_MOST_LISTED = 12


@dataclass(frozen=True)
class Scored:
    """The predictions that count, and what a result should say of that choice."""

    mask: Bool[Tensor, "batch seq-1"]
    notes: tuple[str, ...]
    conventions: dict[str, Any]


def in_words(mask: Bool[Tensor, "batch seq"]) -> str:
    """The positions that any row has, such as "6 to 10"."""
    places = mask.any(0).nonzero()[:, 0].tolist()
    if len(places) > 2 and places[-1] - places[0] + 1 == len(places):
        words = f"{places[0]} to {places[-1]}"
    elif len(places) > _MOST_LISTED:
        words = f"{len(places)} between {places[0]} and {places[-1]}"
    else:
        words = ", ".join(map(str, places))
    return f"{words}, varying by row" if (mask != mask[0]).any() else words


def chosen_mask(view: View, batch: Batch, positions: Any, option: str = "positions") -> Bool[Tensor, "batch seq"]:
    mask = position_mask(positions, batch, view.vocabulary, option)
    if not mask.any():
        raise CircuitsError("The chosen positions hold no token of this input. Name at least one that it has.")
    return mask


def position_conventions(positions: Any, mask: Bool[Tensor, "batch seq"]) -> dict[str, str]:
    """A result's record of the positions, unless all of them count."""
    if as_positions(positions) is None:
        return {}
    return {"positions": in_words(mask)}


def _trained_positions(view: View, batch: Batch, option: str) -> tuple[list[int] | None, list[str]]:
    """For a model that `train` taught a task: those of its `loss_positions` that this input has, and notes."""
    task = provenance(view.model).training.get("task")
    if task is None:
        return None, []
    places, length = task["loss_positions"], task["row_length"]
    notes = []
    if task["varies_by_row"]:
        notes.append(f"In training, the positions that count differed from row to row. Pass their mask as {option}=.")
    if len(places) == length - 1:
        return None, notes
    if batch.length != length:
        notes.append(f"The model was trained on rows of {length} tokens, and these have {batch.length}.")
    places = [place for place in places if place < batch.length - 1]
    if not places:
        return None, [*notes, "It was not trained to predict at any of these positions."]
    return places, [f"Only the positions that the model was trained on count. {option}=slice(None) counts all.", *notes]


def scored_predictions(view: View, batch: Batch, positions: Any, option: str = "positions") -> Scored:
    """The next-token predictions that count: at `positions`, else where the model was trained, else everywhere.

    `option` is the name of the user's argument, for messages.
    """
    notes: list[str] = []
    if positions is None:
        positions, notes = _trained_positions(view, batch, option)
    mask = chosen_mask(view, batch, positions, option)[:, :-1] & batch.predicts
    if not mask.any():
        raise CircuitsError(
            f"{option} holds no position that has a next token. Name the position before each answer: "
            "the last token is predicted at -2."
        )
    lacks_logit = mask & (batch.targets >= view.n_outputs)
    if lacks_logit.any():
        mask = mask & ~lacks_logit
        outputs = f"this model's logits run from 0 to {view.n_outputs - 1}"
        if not mask.any():
            raise CircuitsError(f"No next token here has a logit: {outputs}. Choose other {option}.")
        notes.append(f"{int(lacks_logit.sum()):,} predictions are left out, as their token has no logit: {outputs}.")
    conventions = {option: in_words(mask)} if position_conventions(positions, mask) else {}
    return Scored(mask, tuple(notes), conventions)
