"""A task as the trainer sees it: whole rows of ids, of which only some predictions count."""

import hashlib
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.positions import as_positions, mask_for_length
from tl_circuits.model.library import Model
from tl_circuits.model.view import View
from tl_circuits.training.measures import task_figures
from tl_circuits.training.recipe import Recipe
from tl_circuits.training.rows import Rows, Sampled, Stored

Counted = Bool[Tensor, "#rows seq-1"]

_HELD_OUT_SHARE = 0.05
_HELD_OUT_TOKENS, _FEWEST_HELD_OUT = 2**15, 64
_COUNTED_TOKENS = 2**18  # How many of a sampling function's are drawn to find each token's frequency.
_TRAINING, _HELD_OUT, _COUNTING = range(3)  # Separate streams of random numbers.


def _counted(loss_positions: Any, width: int, n_rows: int) -> Counted:
    """One row that holds for all, or one for each. Position `i` predicts token `i + 1`."""
    chosen = as_positions(loss_positions)
    if isinstance(chosen, Tensor):
        if len(chosen) not in (1, n_rows) or chosen.shape[1] not in (width - 1, width):
            shapes = f"[{width}]" if n_rows == 1 else f"[{width}] or [{n_rows}, {width}]"
            raise CircuitsError(f"The loss_positions mask is shaped {list(chosen.shape)}. Give one shaped {shapes}.")
        mask = chosen.to(CPU)
    else:
        if isinstance(chosen, list) and not all(-width <= place < width - 1 and place != -1 for place in chosen):
            raise CircuitsError(
                f"loss_positions={chosen} must each have a next token, which in rows of {width} tokens means 0 to "
                f"{width - 2}. Name the position before each answer: the last token is predicted at -2."
            )
        mask = mask_for_length(slice(None) if chosen is None else chosen, width)[None]
    mask = mask[:, : width - 1]
    if not mask.any():
        raise CircuitsError(
            f"loss_positions holds no position that has a next token. In rows of {width} tokens, those are 0 to "
            f"{width - 2}."
        )
    return mask


def _digest(values: Tensor) -> str:
    digest = hashlib.sha256(str(list(values.shape)).encode())
    digest.update(values.contiguous().numpy().data)
    return digest.hexdigest()


def _share_also_in(rows: Rows, others: Rows) -> float:
    wanted = [row.tobytes() for row in rows.numpy()]
    found = set(wanted).intersection(row.tobytes() for row in others.numpy())
    return sum(row in found for row in wanted) / len(wanted)


class Task:
    """A step's rows depend on the seed and the step alone, so resuming needs no other state."""

    def __init__(self, source: Stored | Sampled, loss_positions: Any, view: View, recipe: Recipe) -> None:
        self.source, self.recipe, self.n_outputs = source, recipe, view.n_outputs
        self.length, self.tokenizer = source.width - 1, view.vocabulary.tokenizer
        n_rows = len(source.rows) if isinstance(source, Stored) else 1
        counted = _counted(loss_positions, source.width, n_rows)
        self._counted = counted.expand(n_rows, -1)
        most_held_out = max(_FEWEST_HELD_OUT, _HELD_OUT_TOKENS // source.width)

        if isinstance(source, Stored):
            self._check_targets(source.rows, self._counted)
            held, self._training = self._divide(most_held_out)
            self.held_out, self._held_out_counted = source.rows[held], self._counted[held]
            seen, signature = source.rows[self._training], source.rows
            self.notes = self._overlap_notes(seen)
        else:
            self.held_out = signature = self._many(source, most_held_out, _HELD_OUT)
            self._held_out_counted = counted.expand(len(self.held_out), -1)
            self._check_targets(self.held_out, self._held_out_counted)
            seen = self._many(source, max(1, _COUNTED_TOKENS // source.width), _COUNTING)
            self.notes = ("Held-out rows are drawn afresh, so in a small task some of them are also trained on.",)

        self.counts = torch.bincount(seen.flatten(), minlength=view.vocabulary.size)[: view.vocabulary.size]
        self.identity = {"corpus": _digest(signature), "counted": _digest(counted)}
        positions = counted.any(0).nonzero()[:, 0].tolist()
        varies = bool((counted != counted[0]).any())
        self.record = {"task": {"row_length": source.width, "loss_positions": positions, "varies_by_row": varies}}

    def _divide(self, most_held_out: int) -> tuple[Tensor, Tensor]:
        """The numbers of the rows to hold out, and of those to train on. The seed plays no part."""
        usable = self._counted.any(1).nonzero()[:, 0]
        if len(usable) < 2:
            raise CircuitsError("A task needs two rows or more, as some are held out. For text, pass flat ids.")
        shuffled = usable[torch.from_numpy(np.random.default_rng(0).permutation(len(usable)))]
        n_held_out = max(1, min(most_held_out, int(len(usable) * _HELD_OUT_SHARE)))
        return shuffled[:n_held_out], shuffled[n_held_out:]

    def _overlap_notes(self, training: Rows) -> tuple[str, ...]:
        note = f"{len(self.held_out):,} rows are held out."
        if share := _share_also_in(self.held_out, training):
            note += f" {share:.1%} of them have a copy among the training rows."
        return (note,)

    def _many(self, source: Sampled, count: int, stream: int) -> Rows:
        """Drawn in several calls, since a function may make one random choice for a whole batch."""
        size = min(count, 256)
        return torch.cat([source.draw(size, self.recipe.seed, stream, call) for call in range(count // size)])

    def _check_targets(self, rows: Rows, counted: Counted) -> None:
        lacks_logit = (rows[:, 1:] >= self.n_outputs) & counted
        if lacks_logit.any():
            row, position = lacks_logit.nonzero()[0].tolist()
            raise CircuitsError(
                f"Position {position} must predict id {int(rows[row, position + 1])}, and this model's logits run from "
                f"0 to {self.n_outputs - 1}. Leave that position out of loss_positions, or raise d_vocab_out."
            )

    def batch(self, step: int, earlier_steps: int) -> tuple[Rows, Counted]:
        """A step's rows, and which of their predictions count."""
        size, seed = self.recipe.batch_size, self.recipe.seed
        if isinstance(self.source, Sampled):
            rows = self.source.draw(size, seed, _TRAINING, step + earlier_steps)
            self._check_targets(rows, self._counted)
            return rows, self._counted.expand(size, -1)
        places = np.random.default_rng([seed, step + earlier_steps]).integers(len(self._training), size=size)
        chosen = self._training[torch.from_numpy(places)]
        return self.source.rows[chosen], self._counted[chosen]

    def measure(self, model: Model, of_heads: dict[str, float]) -> dict[str, float]:
        """The history's figures, in the order of its columns."""
        return task_figures(model, self.held_out, self._held_out_counted) | of_heads
