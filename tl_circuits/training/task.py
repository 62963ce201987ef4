"""A task as the trainer sees it: whole rows of ids, of which only some predictions count."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError
from tl_circuits.inputs.positions import as_positions, mask_for_length
from tl_circuits.model.library import Model
from tl_circuits.model.view import View
from tl_circuits.training.division import Counted, DividedDraws, DividedRows
from tl_circuits.training.measures import task_figures
from tl_circuits.training.recipe import Recipe
from tl_circuits.training.rows import Rows, Sampled, Stored

_HELD_OUT_TOKENS, _FEWEST_HELD_OUT = 2**15, 64


def _counted(loss_positions: Any, width: int, n_rows: int) -> Counted:
    """One row that holds for all, or one for each. Position `i` predicts token `i + 1`."""
    chosen = as_positions(loss_positions, "loss_positions")
    if isinstance(chosen, tuple):
        raise CircuitsError("In training, loss_positions are indices, a slice or a mask. Text can't name them.")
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


class TrainingTask:
    """A step's rows depend on the seed and the step alone, so resuming needs no other state."""

    def __init__(self, source: Stored | Sampled, loss_positions: Any, view: View, recipe: Recipe) -> None:
        self.n_outputs = view.n_outputs
        self.length, self.tokenizer = source.width - 1, view.vocabulary.tokenizer
        n_rows = len(source.rows) if isinstance(source, Stored) else 1
        counted = _counted(loss_positions, source.width, n_rows)
        most_held_out = max(_FEWEST_HELD_OUT, _HELD_OUT_TOKENS // source.width)

        self._rows: DividedRows | DividedDraws
        if isinstance(source, Stored):
            self._check_targets(source.rows, counted)
            self._rows = DividedRows(source, counted.expand(n_rows, -1), most_held_out, recipe)
        else:
            self._rows = DividedDraws(source, counted, most_held_out, recipe)
        self.held_out, self._held_out_counted = self._rows.held_out
        self._check_targets(self.held_out, self._held_out_counted)
        self.notes, seen, signature = self._rows.notes, self._rows.seen, self._rows.signature

        self.counts = torch.bincount(seen.flatten(), minlength=view.vocabulary.size)[: view.vocabulary.size]
        self.identity = {"corpus": _digest(signature), "counted": _digest(counted)}
        positions = counted.any(0).nonzero()[:, 0].tolist()
        varies = bool((counted != counted[0]).any())
        self.record = {"task": {"row_length": source.width, "loss_positions": positions, "varies_by_row": varies}}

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
        rows, counted = self._rows.batch(step + earlier_steps)
        self._check_targets(rows, counted)
        return rows, counted

    def measure(self, model: Model, of_heads: dict[str, float]) -> dict[str, float]:
        """The history's figures, in the order of its columns."""
        return task_figures(model, self.held_out, self._held_out_counted) | of_heads
