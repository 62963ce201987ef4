"""A task's pairs, a piece at a time, each as a `Difference` that starts from what is measured."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.circuits.tracing.difference import Difference
from tl_circuits.circuits.tracing.paired_run import PairedRun
from tl_circuits.circuits.tracing.plan import Check, Plan
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.progress import progress
from tl_circuits.inputs.measures import Logits
from tl_circuits.inputs.task import Piece, Task
from tl_circuits.model.hooks import LOGITS
from tl_circuits.passes.paired import Diverged, Paired
from tl_circuits.passes.rules import made_exact
from tl_circuits.passes.runner import Runner

_Answer = TypeVar("_Answer")
Values = Float[Tensor, "2 row"]  # What is measured, on clean and on corrupt.
Pieces = Iterator[tuple[Values, Difference]]


class _StartAgain(Exception):
    pass


def _measured(piece: Piece, clean: Logits, corrupt: Logits) -> tuple[Values, Logits]:
    """The measure runs in the paired mode too. It gives its values, and `g` at the logits."""
    paired, values = Paired(), []
    try:
        for logits in (corrupt.detach().requires_grad_(), clean.detach().requires_grad_()):
            with paired.run():
                values.append(piece.measured(logits, clean.detach())[:, 0])
    except Diverged as error:
        raise CircuitsError(
            f"This metric does other operations on clean than on corrupt, at {error.operation.name!r}, so its change "
            "can't be divided among the logits. Use patch, which needs only its values."
        ) from None
    if not values[1].requires_grad:
        raise CircuitsError(
            "This metric has no gradient, so its change can't be divided among the logits. Compute it with "
            "tensor operations, without argmax or .item(), or use patch, which needs no gradient."
        )
    (g,) = torch.autograd.grad(values[1], logits, torch.ones_like(values[1]))
    both = torch.stack(values[::-1]).detach()
    if paired.suspects:  # Some step has no rule, so the metric is taken as a whole: row by row, if it has rows.
        n_wholes = len(g) if piece.task.measure.has_errors else 1
        step, wanted = (clean - corrupt).detach().view(n_wholes, -1), (both[0] - both[1]).view(n_wholes, -1)
        g = made_exact(g.reshape(n_wholes, -1), step, wanted.sum(1, keepdim=True)).view_as(g)
    return both, g


def _measured_at_once(runner: Runner, task: Task, pieces: list[Piece]) -> tuple[Values, Logits]:
    """For a metric, which must see every row. The passes that make its logits are still taken in pieces."""
    (whole,) = task.pieces(8 * task.view.n_outputs, skips=False, whole=True)
    both = task.view.raw_W_E.new_empty(2, *task.measure.places.shape, task.view.n_outputs, dtype=task.view.dtype)
    for piece in pieces:
        both[0, piece.rows], both[1, piece.rows] = (
            runner.logits(piece, piece.clean),
            runner.logits(piece, piece.corrupt),
        )
    whole.measured(both[0], both[0])  # It learns how to treat padding, outside the paired mode.
    return _measured(whole, *both)


def _numbers_per_token(task: Task, by_position: bool) -> int:
    """About how much memory a token of one pair takes."""
    view = task.view
    written = len(view.wiring.writers) * view.d_model
    saved = sum(5 * (layer.n_neurons or 8 * view.d_model) + 32 * view.d_model for layer in view.reading.layers)
    patterns = 3 * len(view.heads.all()) * task.width
    logits = 4 * view.n_outputs * task.measure.places.shape[2] // task.width
    edges = 4 * sum(view.wiring.source_counts) if by_position else 0
    return written + saved + patterns + logits + edges


def _differences(plan: Plan, task: Task, rows: list[int] | None, by_position: bool, watched: Iterable[str]) -> Pieces:
    runner, checks = Runner(task.view), list[Check]()
    numbers, skips = _numbers_per_token(task, by_position), "opening" in runner.skips
    pieces = task.pieces(numbers, skips=skips, rows=rows)
    at_once = None
    if task.measure.needs_every_row:
        at_once = _measured_at_once(runner, task, pieces if rows is None else task.pieces(numbers, skips=skips))

    for piece in progress(pieces, "Tracing"):
        run = PairedRun(plan, runner, piece, watched, for_flows=by_position)
        if run.is_complete:
            logits = run.at[LOGITS]
            if at_once is None:
                values, g = _measured(piece, piece.by_row(logits.value), piece.by_row(logits.twin))
            else:
                values, g = at_once[0][:, piece.rows], at_once[1][piece.rows]
            run.go_back(g.flatten(0, 1))
            difference = Difference(run)
        if not run.is_complete or piece is pieces[0]:  # Most that there is to learn shows at once.
            _learn(plan, run.checks)
        yield values, difference
        checks += run.checks
        for finished in (difference, run):  # The caller's loop still names them, and the next needs the room.
            vars(finished).clear()
    _learn(plan, checks)


def _learn(plan: Plan, checks: list[Check]) -> None:
    if plan.learns_from(checks):
        raise _StartAgain


def on_differences(
    task: Task,
    compute: Callable[[Pieces], _Answer],
    *,
    rows: list[int] | None = None,
    by_position: bool = False,
    watched: Iterable[str] = (),
) -> _Answer:
    """What `compute` makes of the pieces. It is called again whenever a check changes how they must be traced."""
    plan = Plan(task.view)
    while True:
        try:
            return compute(_differences(plan, task, rows, by_position, watched))
        except _StartAgain:
            continue
