"""What each reader sees when edges are cut. Nothing here knows how the pass is run.

The residual stream is a sum, so one reader can be shown another source without touching the stream itself:

    what the reader sees = stream + shift,    shift = sum over sources of  mask * (replacement - what was written)

For all the readers at one depth, that is one product.
"""

from dataclasses import dataclass, field

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from tl_circuits.inputs.positions import Mask
from tl_circuits.model.anatomy import Site
from tl_circuits.model.parts.norms import Norm, Stream
from tl_circuits.model.view import View
from tl_circuits.passes.changes import EdgeChange, mask_of
from tl_circuits.passes.replacements import Replacement
from tl_circuits.passes.stacking import Stack

ByReader = Float[Tensor, "reader batch seq d_model"]
ByWriter = Float[Tensor, "writer batch seq d_model"]
Weights = Float[Tensor, "#batch #seq writer reader"]


@dataclass
class _Moves:
    """Each writer's replacement, less what it wrote."""

    stack: Stack
    sites: list[Site] = field(default_factory=list)  # Those in the stack, earliest first.
    before_norms: dict[Site, ByWriter] = field(default_factory=dict)  # Of heads that a norm follows.


class ReaderInputs:
    """One pass's changes to edges. Whoever runs the pass must `note` what each source really writes."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.replacements: dict[EdgeChange, Replacement] = {}
        self._moves: dict[EdgeChange, _Moves] = {}
        self._covered: dict[EdgeChange, Mask | None] = {}
        self._normed_outputs: dict[Site, tuple[Norm, Stream]] = {}  # Of layers that have a norm after their heads.

    def note(self, site: Site, activation: Tensor) -> None:
        for change, replacement in self.replacements.items():
            if site in change.sites:
                value, covered = replacement.at(site, activation)
                move = value.to(activation) - activation
                if covered is not None:
                    move = move.flatten(2).where(covered[..., None], 0).view_as(move)
                self._covered[change] = covered
                if change not in self._moves:
                    self._moves[change] = _Moves(Stack(sum(map(self._view.n_units, change.sites))))
                moves, move = self._moves[change], self._in_the_stream(site, activation, move)
                if site in self._normed_outputs:
                    moves.before_norms[site] = move
                else:
                    moves.sites.append(site)
                    moves.stack.append(move)

    def _in_the_stream(self, site: Site, activation: Tensor, move: Tensor) -> ByWriter:
        if site.units != "heads":
            return move[None]
        output = self._view.adapter.heads_output(site.layer)
        if not output.output_norm.rescales:
            return output.output_norm.linear(output.of_each_head(move))
        self._normed_outputs[site] = output.output_norm, output.summed(activation.transpose(1, 2))
        return output.of_each_head(move)

    def normed_shifts(self, readers: slice, norm: Norm, stream: Stream) -> ByReader:
        """What to add to each of these readers' inputs, after their norm. They are all at one depth."""
        changes, length = list(self._moves), stream.shape[1]
        seen = stream + self._shifts(self._weights(changes, readers, length), readers)
        unfrozen = [change for change in changes if not change.freeze_scale]
        if unfrozen == changes:
            return norm(seen) - norm(stream)
        scale = norm.scale(stream + self._shifts(self._weights(unfrozen, readers, length), readers))
        return norm.linear(seen / scale - stream / norm.scale(stream))

    def _weights(self, changes: list[EdgeChange], readers: slice, length: int) -> dict[EdgeChange, Weights]:
        """Each change's mask, less what newer changes have claimed."""
        weights: dict[EdgeChange, Weights] = {}
        unclaimed: Tensor | float = 1.0
        for change in sorted(changes, key=lambda change: -change.serial):
            mask, covered = mask_of(change, length)[..., readers], self._covered[change]
            weights[change] = mask * unclaimed
            if len(weights) < len(changes):
                unclaimed = unclaimed * (1 - (mask if covered is None else mask * covered[..., None, None]))
        return weights

    def _shifts(self, weights: dict[EdgeChange, Weights], readers: slice) -> ByReader | float:
        writers_at, n_sources = self._view.writers_at, self._view.wiring.source_counts[readers.start]
        total: Tensor | float = 0.0
        before_norms: dict[Site, ByReader] = {}

        def product(change: EdgeChange, sites: list[Site], moves: ByWriter) -> ByReader:
            mask = torch.cat([weights[change][:, :, writers_at[site]] for site in sites], 2)
            return einsum(mask, moves, "batch seq writer reader, writer batch seq d -> reader batch seq d")

        for change in weights:
            moves = self._moves[change]
            if earlier := [site for site in moves.sites if writers_at[site].start < n_sources]:
                shifts = product(change, earlier, moves.stack.first(len(earlier)))
                total = shifts if isinstance(total, float) else total + shifts
            for site, move in moves.before_norms.items():
                if writers_at[site].start < n_sources:
                    before_norms[site] = before_norms.get(site, 0) + product(change, [site], move)
        for site, shifts in before_norms.items():  # Such a norm is not linear, so it is applied with and without them.
            norm, summed = self._normed_outputs[site]
            total = total + norm(summed + shifts) - norm(summed)
        return total
