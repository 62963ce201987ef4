"""The model's own pass over some pairs, in the paired mode, and the way back through it.

The pass is divided at boundaries: the stream between layers, what each node writes, and each head's queries, keys,
values and `z`. Autograd goes back from one boundary only as far as the next ones. That gives `g` at every boundary,
and shows by which way it came. Across each such stretch, what goes in must come out.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.circuits.tracing.plan import Check, Plan, no_rule
from tl_circuits.inputs.task import Piece
from tl_circuits.model.forwards import replacing
from tl_circuits.model.hooks import LOGITS, attached
from tl_circuits.model.splices import splices
from tl_circuits.passes.paired import Diverged, Operation, Paired
from tl_circuits.passes.rules import Pair
from tl_circuits.passes.runner import Runner
from tl_circuits.passes.wholes import taken_whole

_TOLERANCE = 1e-4  # Of the size of the terms that are added up, in which float32 rounds by about a thousandth of this.


@dataclass(eq=False)
class Point:
    """An activation of the clean run, [sequence, seq, ...], with its twin."""

    value: Tensor
    twin: Tensor
    g: Tensor | None = None  # None if nothing that is measured depends on it.

    @cached_property
    def delta(self) -> Tensor:
        return self.value.detach() - self.twin

    def add(self, g: Tensor) -> None:
        self.g = g if self.g is None else self.g + g


@dataclass(eq=False)
class Boundary(Point):
    """What comes later was computed from `value`, which is a fresh start for autograd, and equals `computed`."""

    role: str = ""
    layer: int = -1
    computed: Tensor | None = None
    unfollowed: list[Operation] = field(default_factory=list)  # What lost the link to the input on the way here.
    pulled: "Pulled" = field(default_factory=dict)  # Its own `g`, carried back.

    def pull(self, g: Tensor, *, create_graph: bool = False) -> "Pulled":
        """Any `g`, carried back from here to the boundaries that this one was computed from."""
        if not self.pulled or self.computed is None:
            return {}
        inputs = [boundary.value for boundary in self.pulled]
        found = torch.autograd.grad(self.computed, inputs, g, retain_graph=True, create_graph=create_graph)
        return dict(zip(self.pulled, found, strict=True))


Pulled = dict[Boundary, Tensor]


def by_sequence(product: Tensor) -> Float[Tensor, " sequence"]:
    return product.flatten(1).sum(1)


def is_unequal(first: Tensor, second: Tensor, size: Tensor) -> Tensor:
    return ~((first - second).abs() <= _TOLERANCE * size).all()


def allowing_for_scores(size: Tensor, largest_score: Tensor | float) -> Tensor:
    """A score's rounding becomes a relative error in the attention. Pythia's pass 100,000, and round by a hundredth."""
    return size * (1 + largest_score * torch.finfo(size.dtype).eps / (10 * _TOLERANCE))


def size_of(point: Point, g: Tensor) -> Float[Tensor, " sequence"]:
    """Of the terms that make up an effect here, before any cancel."""
    return ((point.value.detach().abs() + point.twin.abs()) * g).flatten(1).norm(dim=1)


class PairedRun:
    """Making one runs the model on both inputs. Only positions from `start` on are run, since the rest are alike.

    `watched` has the further hook points that were asked for. One that lies inside a whole has no `g`, and is left out.
    """

    def __init__(self, plan: Plan, runner: Runner, piece: Piece, watched: Iterable[str], *, for_flows: bool) -> None:
        self.plan, self.piece, self.start = plan, piece, runner.first_run(piece.opening)
        self.boundaries: list[Boundary] = []
        self.at: dict[str, Boundary] = {}
        self.watched: dict[str, Point] = {}
        self.gathered: dict[int, tuple[Point, Tensor, Pair]] = {}  # Each layer's `z` before any hook, and its softmax.
        self.checks: list[Check] = []
        self.paired = Paired(on_lookup=self._on_lookup)
        self._n_suspects_placed = 0

        hooks = [(hook, partial(self._divide, hook, *role)) for hook, role in plan.boundaries.items()]
        hooks += [(name, partial(self._watch, name)) for name in watched]
        at_z = [(hook, layer) for hook, (role, layer) in plan.boundaries.items() if role == "z" and for_flows]
        earliest = [(hook, partial(self._watch_gathering, layer)) for hook, layer in at_z]
        opening = runner.opening(piece)
        try:
            with ExitStack() as stack:
                stack.enter_context(taken_whole(self.paired, plan.wholes))
                stack.enter_context(attached(plan.view.points, earliest, first=True))
                for splice in splices(plan.view.model):  # An autoencoder's error term is computed without autograd.
                    stack.enter_context(replacing(splice, partial(self.paired.despite_no_grad, splice.forward)))
                for tokens in (piece.corrupt, piece.clean):
                    with self.paired.run():
                        logits = runner.logits(piece, tokens, hooks, earlier=opening, start=self.start)
                        self._divide(LOGITS, LOGITS, plan.view.heads.n_layers, logits.flatten(0, 1))
        except Diverged as error:
            self._blame(error.operation, torch.ones((), dtype=torch.bool, device=plan.view.device))
        for suspect in self.paired.suspects:
            if suspect.fails is not None:
                self._blame(suspect, suspect.fails, first=True)

    @property
    def is_complete(self) -> bool:
        return LOGITS in self.at

    def _blame(self, operation: Operation, fails: Tensor, *, first: bool = False) -> None:
        check = Check(fails, partial(self.plan.take_whole, operation), no_rule(operation.name, operation.modules))
        self.checks.insert(0 if first else len(self.checks), check)

    def _on_lookup(self, embedded: Tensor) -> Tensor:
        """Some models look each token up again, for later layers to read."""
        if embedded.shape[:2] != (len(self.piece.clean), self.piece.width - self.start):
            return embedded
        return self._divide("", "lookup", -1, embedded)

    def _divide(self, name: str, role: str, layer: int, computed: Tensor, hook: Any = None) -> Tensor:
        with self.paired.paused():
            value = computed.detach().requires_grad_()
            twin = self.paired.twin(name, value.shape, value.detach)
            if twin is not None:
                suspects = self.paired.suspects[self._n_suspects_placed :]
                self._n_suspects_placed += len(suspects)
                unfollowed = [suspect for suspect in suspects if suspect.fails is None]
                self.at[name] = Boundary(value, twin, None, role, layer, computed, unfollowed)
                self.boundaries.append(self.at[name])
            return value.clone()  # The model may change it in place.

    def _watch(self, name: str, activation: Tensor, hook: Any) -> Tensor:
        if self.paired.n_pauses:
            return activation
        with self.paired.paused():
            value = activation if activation.requires_grad else activation.detach().requires_grad_()
            twin = self.paired.twin(name, value.shape, value.detach)
            if twin is not None:
                self.watched[name] = Point(value, twin)
            return value.clone()

    def _watch_gathering(self, layer: int, z: Tensor, hook: Any) -> Tensor:
        name = f"layer {layer}, before any hook"
        z = self._watch(name, z, hook)
        if name in self.watched and self.paired.latest_softmax is not None:
            self.gathered[layer] = self.watched[name], *self.paired.latest_softmax
        self.paired.latest_softmax = None
        return z

    def go_back(self, g_logits: Tensor) -> None:
        self.at[LOGITS].add(g_logits)
        for place, boundary in reversed(list(enumerate(self.boundaries))):
            assert boundary.computed is not None
            if boundary.g is not None and boundary.computed.requires_grad:
                points: list[Point] = [*self.boundaries[:place], *self.watched.values()]
                inputs = [point.value for point in points]
                found = torch.autograd.grad(boundary.computed, inputs, boundary.g, retain_graph=True, allow_unused=True)
                for point, g in zip(points, found, strict=True):
                    if g is not None:
                        point.add(g)
                    if g is not None and isinstance(point, Boundary):
                        boundary.pulled[point] = g
        first_stream = next(place for place, known in enumerate(self.boundaries) if known.role == "resid_pre")
        for boundary in self.boundaries[first_stream + 1 :]:
            if boundary.g is not None and boundary.role != "lookup":
                self._check_stretch(boundary, boundary.g)

    def _check_stretch(self, boundary: Boundary, g: Tensor) -> None:
        came_out, size = by_sequence(boundary.delta * g), size_of(boundary, g)
        went_in = torch.zeros_like(came_out)
        for source, g_source in boundary.pulled.items():
            went_in += by_sequence(source.delta * g_source)
            size += size_of(source, g_source)
        if boundary.role == "z":
            size = allowing_for_scores(size, self.paired.largest_score)
        fails = is_unequal(went_in, came_out, size)
        for operation in boundary.unfollowed:
            self._blame(operation, fails)
        where = "the logits" if boundary.role == LOGITS else f"layer {boundary.layer}"
        refusal = (
            f"In {where}, the two runs differ in a way that does not follow from their inputs, so the effects would "
            "not add up. Something there is random, gives NaN, or uses a tensor that is cut off from autograd."
        )
        self.checks.append(Check(fails, lambda: False, refusal))
