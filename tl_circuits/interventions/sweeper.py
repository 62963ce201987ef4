"""Many cases, each a set of changes, measured one at a time on a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_circuits.activations.measures import Measure
from tl_circuits.activations.pairs import shared_prefix
from tl_circuits.core.batch import Batch
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.progress import progress
from tl_circuits.core.statistics import TokenMean
from tl_circuits.host.hooks import suspended
from tl_circuits.host.runs import Run
from tl_circuits.host.view import View
from tl_circuits.interventions.changes import Change
from tl_circuits.interventions.replacements import Replacement
from tl_circuits.interventions.replay import Replay
from tl_circuits.interventions.shortcut import Shortcut, can_take_shortcut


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


def _runner(run: Run) -> Shortcut | Replay:
    if can_take_shortcut(run.view) and (shortcut := Shortcut(run)).is_faithful:
        return shortcut
    return Replay(run.view, run.batch)


def _numbers_per_token(view: View, length: int) -> int:
    """What is held of the unchanged pass and of the reference, and one layer's patterns."""
    width = max(view.d_model, view.heads.n_heads * view.cfg.d_head)
    logits = 0 if can_take_shortcut(view) else view.n_outputs
    return 7 * view.heads.n_layers * width + 4 * view.heads.n_heads * length + logits


@dataclass(frozen=True)
class _Prepared:
    """What every case on one piece shares."""

    rows: slice
    replacement: Replacement
    first_changed: int
    runner: Shortcut | Replay


@dataclass
class Sweeper:
    """`source` is one replacement for every row, or the rows to resample from."""

    measure: Measure
    source: Replacement | Batch
    positions: Bool[Tensor, "batch seq"] | None = None
    source_feels_hooks: bool = False
    inputs: Batch | None = None  # The rows to run, if not those that the measure was made for.
    _last: _Prepared | None = None  # A search sweeps the same rows many times.

    def _prepare(self, cases: Sequence[Case], rows: slice) -> _Prepared:
        sites = list(dict.fromkeys(site for case in cases for change in case.changes for site in change.sites))
        if self._last and self._last.rows == rows and self._last.replacement.values.keys() >= set(sites):
            return self._last
        self._last = None
        view, source = self.measure.view, self.source
        first = 0 if self.positions is None else int(self.positions[rows].any(0).long().argmax())
        if isinstance(source, Batch):
            first = max(first, shared_prefix(self.measure.batch[rows], source[rows]))
            with nullcontext() if self.source_feels_hooks else suspended(view.model):
                source = Replacement.resampled(Run(view, source, rows=rows), sites)
        self._last = _Prepared(rows, source, first, _runner(Run(view, self.inputs or self.measure.batch, rows=rows)))
        return self._last

    def _piece(self, cases: Sequence[Case], rows: slice, on_case: Callable[[], object]) -> Tensor:
        """Values [1 + case, row, n], the unchanged pass's first."""
        measure, batch, prepared = self.measure, self.measure.batch[rows], self._prepare(cases, rows)
        replacement, first_changed, runner = prepared.replacement, prepared.first_changed, prepared.runner
        first_scored = measure.first_scored(rows)
        covered = batch.real if self.positions is None else self.positions[rows]
        places = torch.arange(batch.length, device=covered.device)
        baseline = measure(*runner.run([], 0, first_scored), rows)
        values = baseline.repeat(1 + len(cases), 1, 1)
        for case, value in zip(cases, values[1:], strict=True):
            start = first_changed if case.position is None else case.position
            # A hook may make two equal prefixes differ, so only the shortcut, which has none, can rely on them.
            if isinstance(runner, Replay) or first_changed <= start < batch.length:
                mask = covered if case.position is None else covered & (places == case.position)
                changes = [replace(change, replacement=replacement, positions=mask) for change in case.changes]
                value.copy_(measure(*runner.run(changes, start, first_scored), rows))
            on_case()
        return values

    def _pieces(self, cases: Sequence[Case], description: str) -> Iterator[tuple[slice, Tensor]]:
        pieces = self.measure.pieces(_numbers_per_token(self.measure.view, self.measure.batch.length))
        with progress(None, description, total=len(pieces) * len(cases)) as bar:
            for rows in pieces:
                yield rows, self._piece(cases, rows, bar.update)

    def by_row(self, cases: Sequence[Case]) -> Float[Tensor, "1+case row"]:
        """In float64 on the CPU, for a measure that has one number for each row. The unchanged pass is first."""
        view = self.measure.view
        values = torch.empty(1 + len(cases), len(self.measure.batch), dtype=view.dtype, device=view.device)
        for rows, piece in self._pieces(cases, "Patching"):
            values[:, rows] = piece[..., 0]
        return values.cpu().double()

    def sweep(self, cases: Sequence[Case], description: str) -> Swept:
        measure, means = self.measure, TokenMean()
        for rows, values in self._pieces(cases, description):
            means.add(torch.stack([values, values - values[0]]), measure.counted(rows))
        (values, changes), errors = means.result()
        if not values.isfinite().all():
            raise CircuitsError(
                f"The {measure.unit} is NaN or infinite in this sweep. "
                "Check the metric and your hooks, and if the model is in float16, load it in bfloat16."
            )
        errors = errors if measure.has_errors else torch.full_like(errors, torch.nan)
        return Swept(float(values[0]), values[1:], errors[0, 1:], changes[1:], errors[1, 1:])
