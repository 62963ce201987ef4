"""What stands in for a node's activation: zero, its mean, or what it was on another input."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from jaxtyping import Bool
from torch import Tensor

from tl_circuits.core.errors import CircuitsError, check_choice
from tl_circuits.core.graph import Mlp, Node
from tl_circuits.core.heads import Head
from tl_circuits.inputs.batch import Batch
from tl_circuits.inputs.reading import Input
from tl_circuits.model.hooks import hook_name, suspended
from tl_circuits.model.library import ActivationCache
from tl_circuits.model.view import View
from tl_circuits.passes.probes import run_or_probe
from tl_circuits.passes.runs import Run

Mode = Literal["mean", "zero", "resample"]


class Site(NamedTuple):
    """The activation that holds what a node writes. All the heads of a layer share one, [batch, seq, head, d_head]."""

    activation: Literal["resid_pre", "z", "mlp_out"]
    layer: int

    @classmethod
    def of(cls, node: Node) -> "Site":
        if isinstance(node, Head):
            return cls("z", node.layer)
        if isinstance(node, Mlp):
            return cls("mlp_out", node.layer)
        return cls("resid_pre", 0)  # The embedding.

    @property
    def hook(self) -> str:
        return hook_name(self.activation, self.layer)

    @property
    def holds_heads(self) -> bool:
        return self.activation == "z"


EMBEDDING = Site("resid_pre", 0)


def sites_of(nodes: Iterable[Node]) -> list[Site]:
    return list(dict.fromkeys(map(Site.of, nodes)))


def check_mode(mode: Mode, reference: Input | None) -> None:
    check_choice("mode", mode, ("mean", "zero", "resample"))
    if mode == "resample" and reference is None:
        raise CircuitsError("mode='resample' needs reference=, an input of the same shape to take activations from.")


def _sum_over_tokens(real: Bool[Tensor, "batch seq"], activation: Tensor) -> Tensor:
    without_padding = activation.flatten(2).where(real[..., None], 0)
    return without_padding.sum((0, 1)).view(activation.shape[2:])


@dataclass(frozen=True, eq=False)
class Replacement:
    """A value for each site. With a `reference` they are [batch, seq, ...], and otherwise one fits every position."""

    values: dict[Site, Tensor] = field(default_factory=dict)
    reference: Batch | None = None

    @classmethod
    def zero(cls, view: View, sites: list[Site]) -> "Replacement":
        return cls(dict.fromkeys(sites, view.raw_W_E.new_zeros(())))

    @classmethod
    def mean(cls, run: Run, sites: list[Site]) -> "Replacement":
        totals: list[Any] = [0] * len(sites)
        with suspended(run.view.model):
            for piece in run.pieces("Means"):
                sums = piece.get([site.hook for site in sites], partial(_sum_over_tokens, piece.batch.real))
                totals = [total + part for total, part in zip(totals, sums, strict=True)]
        count = run.batch.real.sum()
        return cls({site: total / count for site, total in zip(sites, totals, strict=True)})

    @classmethod
    def resampled(cls, run: Run, sites: list[Site]) -> "Replacement":
        """The caller decides whether the user's hooks are felt."""
        activations = run.get(site.hook for site in sites)
        return cls(dict(zip(sites, activations, strict=True)), run.batch)

    @classmethod
    def of(
        cls,
        view: View,
        sites: list[Site],
        mode: Mode,
        reference: Input | None,
        cache: ActivationCache | None,
        seed: int,
    ) -> "Replacement":
        """For the user's own passes, whose rows will be padded as the reference's were given."""
        check_mode(mode, reference)
        if mode == "zero" or not sites:
            return cls.zero(view, sites)
        run = run_or_probe(view, reference, cache, seed=seed)
        if mode == "mean":
            return cls.mean(run, sites)
        with suspended(view.model):
            values = cls.resampled(run, sites).values
        as_given = run.batch.as_given
        rows = Batch(as_given(run.batch.tokens), as_given(run.batch.real))
        return cls({site: as_given(value).clone() for site, value in values.items()}, rows)

    def check_fits(self, batch: int, length: int) -> None:
        reference = self.reference
        if reference is not None and (reference.length != length or len(reference) not in (1, batch)):
            raise CircuitsError(
                f"The reference is shaped {list(reference.tokens.shape)} and this input {[batch, length]}. "
                "Resampling needs the same length, and one row or as many. mode='mean' fits any input. "
                "When generating, pass use_past_kv_cache=False."
            )
