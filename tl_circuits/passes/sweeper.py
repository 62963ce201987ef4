"""A sweep: many cases, each a set of changes, measured one at a time on a few rows at a time."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.progress import progress
from tl_circuits.core.statistics import TokenMean
from tl_circuits.inputs.measures import Logits
from tl_circuits.inputs.task import Piece, Task
from tl_circuits.model.anatomy import Site
from tl_circuits.model.checks import Mismatch
from tl_circuits.model.hooks import suspended
from tl_circuits.passes.changes import Change, EdgeChange, sites_of
from tl_circuits.passes.cut_pass import refuse_bad_cuts
from tl_circuits.passes.engine import hooks_for_our_pass
from tl_circuits.passes.layout import Layout
from tl_circuits.passes.replacements import Fixed, Source
from tl_circuits.passes.runner import Runner


@dataclass(frozen=True)
class Case:
    """Changes that are made together, at one group of positions or at all that the task covers."""

    changes: Sequence[Change]
    group: int | None = None


@dataclass(frozen=True)
class Swept:
    """Means and standard errors, in float64 on the CPU. A `change` is a case's value less the `baseline`."""

    baseline: float
    corrupt: float  # The measure on the task's corrupt prompts, if the sweep resampled from them.
    changes: Float[Tensor, " case"]
    errors: Float[Tensor, " case"]


class EditedPasses:
    """The passes over one piece. With no `source`, the replacements are resampled from the corrupt prompts.

    The user's hooks act on the corrupt pass only if `corrupt_feels_hooks`. `mismatches` has the checks of cuts.
    """

    def __init__(
        self,
        runner: Runner,
        piece: Piece,
        sites: list[Site],
        source: Source | None = None,
        *,
        cuts_edges: bool,
        corrupt_feels_hooks: bool = True,
        every_token: bool = False,
    ) -> None:
        self.runner, self.piece, self._every_token = runner, piece, every_token
        self.mismatches: list[Mismatch] = []
        keeps = sites if cuts_edges and "layers" in runner.skips else ()
        self.clean = self.corrupt = runner.record(piece, piece.clean, keeps, for_later=True, every_token=every_token)
        # A hook may make two equal openings differ.
        self.n_alike = piece.opening if source is None and not runner.is_hooked else 0
        if source is None:
            start = runner.first_run(self.n_alike)
            with nullcontext() if corrupt_feels_hooks else suspended(runner.view.model):
                self.corrupt = runner.record(
                    piece, piece.corrupt, sites, earlier=self.clean, start=start, every_token=every_token
                )
            self._values = self.corrupt.sites
        else:
            layout = Layout.of(piece.task.clean, piece.rows, piece.width)
            self._values = {site: source.placed(site, layout) for site in sites}

    def start(self, first: int = 0) -> int:
        """Where a pass begins, if nothing is changed before position `first`."""
        return self.runner.first_run(min(max(first, self.n_alike), self.piece.first_scored))

    def logits(
        self, changes: Sequence[Change], covered: Bool[Tensor, "batch seq"] | None = None, first: int = 0
    ) -> Logits:
        """With these changes made where `covered`, which is nowhere before position `first`."""
        runner, piece, view = self.runner, self.piece, self.runner.view
        if not changes:
            return self.clean.logits
        start = self.start(first)
        layer = runner.first_layer(min(view.heads.n_layers - 1, *(change.first_layer(view) for change in changes)))
        written = {site: x[:, start:] for site, x in self.clean.sites.items() if site.layer < layer}
        check = self.mismatches.extend if runner.is_hooked else None  # With no hooks, reading the model has checked it.
        hooks = hooks_for_our_pass(view, changes, Fixed(self._values, covered), written, check)
        return runner.logits(
            piece,
            piece.clean,
            hooks,
            earlier=self.clean,
            layer=layer,
            start=start,
            every_token=self._every_token,
            trims_last_mlp=all(map(self._is_before_last_mlp, changes)),
        )

    def _is_before_last_mlp(self, change: Change) -> bool:
        if isinstance(change, EdgeChange):
            return False
        return change.site.units == "heads" or change.site.layer < self.runner.view.heads.n_layers - 1


def runner_for(task: Task, sites: list[Site]) -> Runner:
    """Outside the layers, a hook point's activation may be cut short by skipping."""
    return Runner(task.view, () if any(site.layer < 0 for site in sites) else None)


def pieces_for(runner: Runner, task: Task, *, cuts_edges: bool, rows: list[int] | None = None) -> list[Piece]:
    view, measure = task.view, task.measure
    activations = 7 * view.heads.n_layers * view.d_model  # Of the unchanged pass and of the source.
    one_layers_patterns = 4 * view.heads.n_heads * task.width
    edges = 3 * len(view.wiring.writers) * view.d_model if cuts_edges else 0
    n_places = measure.places.shape[2] if "positions" in runner.skips else task.width
    logits = 4 * view.n_outputs * n_places // task.width
    numbers = activations + one_layers_patterns + edges + logits
    return task.pieces(numbers, skips="opening" in runner.skips, whole=measure.needs_every_row, rows=rows)


class Sweeper:
    def __init__(self, task: Task, source: Source | None = None, *, corrupt_feels_hooks: bool = True) -> None:
        self.task, self._source, self._corrupt_feels_hooks = task, source, corrupt_feels_hooks
        self._covered = task.covered.to(task.view.device)

    @cached_property
    def _groups(self) -> Tensor:
        return self.task.groups.of_token.to(self.task.view.device)

    def sweep(self, cases: Sequence[Case], description: str) -> Swept:
        changes = [change for case in cases for change in case.changes]
        task, sites = self.task, sites_of(changes)
        runner, means, mismatches = runner_for(task, sites), TokenMean(), []
        cuts_edges = any(isinstance(change, EdgeChange) for change in changes)
        pieces = pieces_for(runner, task, cuts_edges=cuts_edges)
        options = {"cuts_edges": cuts_edges, "corrupt_feels_hooks": self._corrupt_feels_hooks}
        with progress(None, description, total=len(pieces) * len(cases)) as bar:
            for piece in pieces:
                passes = EditedPasses(runner, piece, sites, self._source, **options)
                clean_logits = passes.clean.logits
                baseline = piece.measured(clean_logits, clean_logits)
                values = [baseline, piece.measured(passes.corrupt.logits, clean_logits)]
                for case in cases:
                    values.append(piece.measured(self._logits(passes, case), clean_logits) - baseline)
                    if piece is pieces[0] and case is cases[0]:
                        refuse_bad_cuts(passes.mismatches)  # So that a refusal need not wait for the whole sweep.
                    bar.update()
                means.add(torch.stack(values), task.measure.counted(piece.rows))
                mismatches += passes.mismatches
        refuse_bad_cuts(mismatches)

        mean, errors = means.result()
        check_finite(task, mean)
        if not task.measure.has_errors:
            errors = torch.full_like(errors, torch.nan)
        return Swept(float(mean[0]), float(mean[1]), mean[2:], errors[2:])

    def _logits(self, passes: EditedPasses, case: Case) -> Logits:
        piece = passes.piece
        on_cpu, covered = self.task.covered[piece.indices], piece.of(self._covered)
        if case.group is not None:
            on_cpu = on_cpu & (self.task.groups.of_token[piece.indices] == case.group)
            covered = covered & (piece.of(self._groups) == case.group)
        places = on_cpu.any(0).nonzero()[:, 0].tolist()
        if not places or places[-1] < passes.n_alike:
            return passes.clean.logits
        return passes.logits(case.changes, covered, places[0])


def check_finite(task: Task, values: Tensor) -> None:
    if not values.isfinite().all():
        raise CircuitsError(
            f"The {task.measure.name} is NaN or infinite on these prompts. "
            "Check the metric and your hooks, and if the model is in float16, load it in bfloat16."
        )
