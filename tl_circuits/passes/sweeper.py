"""A sweep: many cases, each a set of changes, measured one at a time on a few rows at a time.

There are three ways to run its passes, and it takes the quickest that gives the model's own answer. The first piece of
rows chooses the way. The checks of the other pieces are read together at the end, so that a GPU is not kept waiting,
and if one has failed the sweep is made again the next way.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import TypeVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_circuits.core.devices import CPU
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.progress import progress
from tl_circuits.core.statistics import TokenMean
from tl_circuits.inputs.batch import Batch
from tl_circuits.model.hooks import suspended
from tl_circuits.passes.changes import Change
from tl_circuits.passes.measures import Measure
from tl_circuits.passes.pairs import shared_prefix
from tl_circuits.passes.pass_checks import checks_put_off, read_checks
from tl_circuits.passes.replacements import Replacement
from tl_circuits.passes.replay import Replay
from tl_circuits.passes.runs import Run
from tl_circuits.passes.shortcut import Shortcut, can_take_shortcut

_Answer = TypeVar("_Answer")
PieceValues = Float[Tensor, "1+case row n"]  # The unchanged pass is first.
Pieces = Iterator[tuple[slice, PieceValues]]


@dataclass(frozen=True)
class Case:
    """Changes that are made together, at one position or at all that the sweep covers."""

    changes: Sequence[Change]
    position: int | None = None


@dataclass(frozen=True)
class Swept:
    """Means and standard errors, in float64 on the CPU. A `change` is a case's value less the `baseline`."""

    baseline: float
    values: Float[Tensor, " case"]
    value_errors: Float[Tensor, " case"]
    changes: Float[Tensor, " case"]
    change_errors: Float[Tensor, " case"]


class _Way(IntEnum):
    """Quickest first. Whole passes are the model's own, so they are always right."""

    SHORTCUT = 0
    REPLAY = 1
    WHOLE_PASSES = 2


@dataclass(frozen=True)
class _Piece:
    """What every case on some rows shares. No case changes anything before position `first_changed`."""

    rows: slice
    replacement: Replacement
    first_changed: int
    runner: Shortcut | Replay


class Sweeper:
    """Measures cases on the rows of `measure`.

    Args:
        measure: What is measured, and on which rows.
        source: One replacement for every row, or the rows to resample from.
        positions: Where the changes are made, if not at every real position.
        source_feels_hooks: Whether the user's hooks act when `source` is run.
        inputs: The rows to run, if not those that the measure was made for.
        whole_passes: Whether to run the model itself from end to end, as a user would.
    """

    def __init__(
        self,
        measure: Measure,
        source: Replacement | Batch,
        positions: Bool[Tensor, "batch seq"] | None = None,
        source_feels_hooks: bool = False,
        inputs: Batch | None = None,
        *,
        whole_passes: bool = False,
    ) -> None:
        self.measure, self.view = measure, measure.view
        self.source, self.source_feels_hooks = source, source_feels_hooks
        self.positions = measure.batch.real if positions is None else positions
        self.inputs = measure.batch if inputs is None else inputs
        if whole_passes:
            self._way = _Way.WHOLE_PASSES
        else:
            self._way = _Way.SHORTCUT if can_take_shortcut(self.view) else _Way.REPLAY
        self._has_tried_way = False
        self._verdicts: list[Bool[Tensor, ""]] = []  # Whether that way was right, for each piece.
        self._last: _Piece | None = None  # A search sweeps the same rows many times.

    def sweep(self, cases: Sequence[Case], description: str) -> Swept:
        def averaged(pieces: Pieces) -> TokenMean:
            means = TokenMean()
            for rows, values in pieces:
                means.add(torch.stack([values, values - values[0]]), self.measure.counted(rows))
            return means

        (values, changes), errors = self._checked(cases, description, averaged).result()
        if not values.isfinite().all():
            raise CircuitsError(
                f"The {self.measure.unit} is NaN or infinite in this sweep. "
                "Check the metric and your hooks, and if the model is in float16, load it in bfloat16."
            )
        value_errors, change_errors = errors if self.measure.has_errors else torch.full_like(errors, torch.nan)
        return Swept(float(values[0]), values[1:], value_errors[1:], changes[1:], change_errors[1:])

    def by_row(self, cases: Sequence[Case]) -> Float[Tensor, "1+case row"]:
        """In float64 on the CPU, for a measure that has one number for each row. The unchanged pass is first."""

        def joined(pieces: Pieces) -> Tensor:
            table = torch.empty(1 + len(cases), len(self.inputs), dtype=self.view.dtype, device=self.view.device)
            for rows, values in pieces:
                table[:, rows] = values[..., 0]
            return table

        return self._checked(cases, "Patching", joined).cpu().double()

    def _checked(self, cases: Sequence[Case], description: str, combine: Callable[[Pieces], _Answer]) -> _Answer:
        """What `combine` makes of the pieces, run in a way that proves right for all of them."""
        while True:
            self._verdicts = []
            with checks_put_off():
                answer = combine(self._pieces(cases, description))
            if torch.stack(self._verdicts).all():
                return answer
            self._way, self._last = _Way(self._way + 1), None

    def _pieces(self, cases: Sequence[Case], description: str) -> Pieces:
        all_rows = self.measure.pieces(self._numbers_per_token())
        with progress(None, description, total=len(all_rows) * len(cases)) as bar:
            for rows in all_rows:
                yield rows, self._values(cases, self._piece(cases, rows), bar.update)

    def _numbers_per_token(self) -> int:
        """About how much memory a token takes."""
        view = self.view
        width = max(view.d_model, view.heads.n_heads * view.cfg.d_head)
        activations = 7 * view.heads.n_layers * width  # Of the unchanged pass and of the source.
        one_layers_patterns = 4 * view.heads.n_heads * self.inputs.length
        logits = 0 if self._way == _Way.SHORTCUT else view.n_outputs
        return activations + one_layers_patterns + logits

    def _values(self, cases: Sequence[Case], piece: _Piece, on_case: Callable[[], object]) -> PieceValues:
        self._verdicts.append(piece.runner.is_faithful)
        is_first_piece = len(self._verdicts) == 1
        values = self._measured(piece, [], 0).repeat(1 + len(cases), 1, 1)
        covered = self.positions[piece.rows]
        places = torch.arange(self.inputs.length, device=covered.device)
        for index, case in enumerate(cases):
            if case.position is None:
                start, mask = piece.first_changed, covered
            else:
                start, mask = case.position, covered & (places == case.position)
            # A hook may make two equal prefixes differ, so only the shortcut, which has none, can skip a case.
            if isinstance(piece.runner, Replay) or piece.first_changed <= start < self.inputs.length:
                changes = [replace(change, replacement=piece.replacement, positions=mask) for change in case.changes]
                values[1 + index] = self._measured(piece, changes, start)
            if is_first_piece and index == 0:
                read_checks()  # So that a refusal need not wait for the whole sweep.
            on_case()
        return values

    def _measured(self, piece: _Piece, changes: list[Change], first_changed: int) -> Float[Tensor, "row n"]:
        end, unembed = piece.runner.run(changes, first_changed, self.measure.first_scored(piece.rows))
        return self.measure(end, unembed, piece.rows)

    def _piece(self, cases: Sequence[Case], rows: slice) -> _Piece:
        sites = list(dict.fromkeys(site for case in cases for change in case.changes for site in change.sites))
        if self._last is not None and self._last.rows == rows and self._last.replacement.values.keys() >= set(sites):
            return self._last
        self._last = None  # Its memory is freed before the next takes as much.
        replacement = self.source
        if isinstance(replacement, Batch):
            with nullcontext() if self.source_feels_hooks else suspended(self.view.model):
                replacement = Replacement.resampled(Run(self.view, replacement, rows=rows), sites)
        self._last = _Piece(rows, replacement, self._first_changed(rows), self._runner(rows))
        return self._last

    def _runner(self, rows: slice) -> Shortcut | Replay:
        run = Run(self.view, self.inputs, rows=rows)
        while True:
            runner: Shortcut | Replay
            if self._way == _Way.SHORTCUT:
                runner = Shortcut(run)
            else:
                runner = Replay(self.view, run.batch, may_skip_layers=self._way == _Way.REPLAY)
            if self._has_tried_way or runner.is_faithful:
                self._has_tried_way = True
                return runner
            self._way = _Way(self._way + 1)

    @cached_property
    def _on_cpu(self) -> tuple[Bool[Tensor, "batch seq"], Batch, Batch | None]:
        """The positions, the rows and any source rows, copied once so that no piece waits to learn where it starts."""
        source = self.source.to(CPU) if isinstance(self.source, Batch) else None
        return self.positions.to(CPU), self.measure.batch.to(CPU), source

    def _first_changed(self, rows: slice) -> int:
        positions, batch, source = self._on_cpu
        first_covered = int(positions[rows].any(0).long().argmax())
        if source is None:
            return first_covered
        return max(first_covered, shared_prefix(batch[rows], source[rows]))
