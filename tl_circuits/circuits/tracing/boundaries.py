"""The places at which a paired pass is divided: the stream between layers, what each node writes, and each head's
queries, keys, values and `z`.

Autograd goes back from one boundary only as far as the next ones. That gives `g` at every boundary, and shows by which
way it came. Across each such stretch, what goes in must come out.
"""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.passes.paired import Operation

STREAMS = ("resid_pre", "resid_mid", "resid_post")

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
class Copies:
    """Keys or values, repeated for the heads that share them. Here, each of those heads still has its own `g`."""

    original: Tensor
    value: Tensor
    g: Tensor | None = None

    def add(self, g: Tensor) -> None:
        self.g = g

    @property
    def count(self) -> int:
        return self.value.numel() // self.original.numel()

    def of_one(self, g: Tensor, number: int) -> Tensor:
        """The part of `g` that is at one copy, in the shape of the original."""
        axis = next(axis for axis, size in enumerate(self.original.shape) if size != g.shape[axis])
        return g.unflatten(axis, (-1, self.count)).select(axis + 1, number)


@dataclass(eq=False)
class Boundary(Point):
    """What comes later was computed from `value`, which is a fresh start for autograd, and equals `computed`."""

    role: str = ""
    layer: int = -1
    computed: Tensor | None = None
    unfollowed: list[Operation] = field(default_factory=list)  # What lost the link to the input on the way here.
    earlier: list["Boundary"] = field(default_factory=list)
    pulled: "Pulled" = field(default_factory=dict)  # Its own `g`, carried back.
    copies: list[Copies] = field(default_factory=list)  # That were made on the way here.
    writers: slice | None = None  # Those whose sum it holds, if it is a stream or is added to one.
    summands: list["Boundary"] = field(default_factory=list)  # What a stream is the sum of, if nothing is added.

    def pull(self, g: Tensor, *, create_graph: bool = False) -> "Pulled":
        """Any `g`, carried back from here to the boundaries that this one was computed from."""
        if self.computed is None or not self.computed.requires_grad:
            return {}
        sources = list(self.pulled) or self.earlier
        options = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
        found = torch.autograd.grad(self.computed, [source.value for source in sources], g, **options)
        return {source: g_there for source, g_there in zip(sources, found, strict=True) if g_there is not None}

    def release(self) -> None:
        """Frees its tensors. A `g` that has arrived here may still be followed into the layers below."""
        kept = {name: getattr(self, name) for name in ("role", "layer", "writers")}
        vars(self).clear()
        vars(self).update(kept)


Pulled = dict[Boundary, Tensor]
AtReaders = dict[Boundary, Float[Tensor, "reader sequence seq ..."]]


def by_sequence(product: Tensor) -> Float[Tensor, " sequence"]:
    return product.flatten(1).sum(1)


def is_unequal(first: Tensor, second: Tensor, size: Tensor) -> Tensor:
    return ~((first - second).abs() <= _TOLERANCE * size).all()


def allowing_for_scores(size: Tensor, largest_score: Tensor | None) -> Tensor:
    """A score's rounding becomes a relative error in the attention. Pythia's pass 100,000, and round by a hundredth."""
    if largest_score is None:
        return size
    return size * (1 + largest_score.to(size) * torch.finfo(size.dtype).eps / (10 * _TOLERANCE))


def size_of(point: Point, g: Tensor) -> Float[Tensor, " sequence"]:
    """Of the terms that make up an effect here, before any cancel."""
    return point.value.detach().abs().add_(point.twin.abs()).mul_(g).flatten(1).norm(dim=1)
