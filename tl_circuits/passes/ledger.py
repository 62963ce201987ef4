"""The ledger adds up the changes that each reader sees. It does not know how the pass is run.

The residual stream is a sum, so one reader can be shown another source without touching the stream itself:

    what the reader sees = stream + shift,    shift = sum over its cut sources of (replacement - what was written)
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.graph import KINDS, Reader
from tl_circuits.core.heads import Head
from tl_circuits.model.parts.attention import Attention, PerHead
from tl_circuits.model.parts.norms import Norm, Stream
from tl_circuits.passes.changes import Change
from tl_circuits.passes.replacements import Site


class Ledger:
    """One pass's changes to edges. Whoever runs the pass notes what each source really wrote, in `written`."""

    def __init__(self, attention: Callable[[int], Attention], changes: Iterable[Change] = ()) -> None:
        self.attention = attention
        self.written: dict[Site, Tensor] = {}
        self._changes: dict[Reader, list[Change]] = defaultdict(list)  # Oldest first.
        self._whole_site_shifts: dict[object, Stream] = {}
        self.add(changes)

    def add(self, changes: Iterable[Change]) -> None:
        for change in changes:
            for reader in change.readers or ():
                if change not in self._changes[reader]:
                    self._changes[reader].append(change)
                    self._changes[reader].sort(key=lambda other: other.serial)

    def reaches(self, reader: Reader) -> bool:
        return bool(self._changes.get(reader))

    def heads_reached(self, layer: int, kind: str) -> list[int]:
        n_heads = self.attention(layer).Q.n_heads
        return [head for head in range(n_heads) if self.reaches(Reader(Head(layer, head), kind))]

    # What readers see.

    def scaled(self, reader: Reader, norm: Norm, stream: Stream) -> Stream:
        """The stream as this reader sees it, divided by its norm's scale."""
        changes = self._changes[reader]
        seen = stream + self._shift(changes, stream)
        felt_by_scale = [change for change in changes if not change.freeze_scale]
        if len(felt_by_scale) == len(changes):
            return seen / norm.scale(seen)
        return seen / norm.scale(stream + self._shift(felt_by_scale, stream))

    def normed_shift(self, reader: Reader, norm: Norm, stream: Stream) -> Stream:
        """What to add to this reader's input, after its norm."""
        unchanged = stream / norm.scale(stream)
        return norm.linear(self.scaled(reader, norm, stream) - unchanged)

    def head_shifts(self, layer: int, stream: Stream) -> dict[str, PerHead]:
        """What to add to the heads' queries, keys and values, for each kind that some change reaches."""
        attention = self.attention(layer)
        n_rows, length = stream.shape[:2]
        shifts: dict[str, PerHead] = {}
        for alike in self._alike_inputs(layer):
            kind, head = alike[0]
            normed = self.normed_shift(Reader(Head(layer, head), kind), attention.norm, stream)
            for kind, head in alike:
                W = attention.projection(kind).of(head)  # [d_model, d_head]
                if kind not in shifts:
                    shifts[kind] = stream.new_zeros(n_rows, attention.Q.n_heads, length, W.shape[1])
                shifts[kind][:, head] = normed @ W
        return shifts

    def _alike_inputs(self, layer: int) -> list[list[tuple[str, int]]]:
        """The (kind, head) inputs that some change reaches, in groups that see the same changes."""
        groups: dict[tuple[Change, ...], list[tuple[str, int]]] = defaultdict(list)
        for kind in KINDS:
            for head in self.heads_reached(layer, kind):
                changes = self._changes[Reader(Head(layer, head), kind)]
                groups[tuple(changes)].append((kind, head))
        return list(groups.values())

    # What sources add.

    def _shift(self, changes: list[Change], stream: Stream) -> Stream:
        total, length = torch.zeros_like(stream), stream.shape[1]
        for site in dict.fromkeys(site for change in changes for site in change.sites):
            here = [change for change in changes if site in change.sites]
            total += self._site_shift(site, here)[:, -length:]
        return total

    def _site_shift(self, site: Site, changes: list[Change]) -> Stream:
        """How much more the writers at one site add to the stream, as these changes have it."""
        if not site.holds_heads:
            return self._whole_site_shift(site, changes[0]) if len(changes) == 1 else self._difference(site, changes)
        shift = self._heads_shift(site, changes)
        attention = self.attention(site.layer)
        if not attention.output_norm.rescales:
            return attention.output_norm.linear(shift)
        # A norm on the layer's output is not linear, so it is applied both with and without the change.
        summed = attention.summed(self.written[site].transpose(1, 2))
        return attention.output_norm(summed + shift) - attention.output_norm(summed)

    def _heads_shift(self, site: Site, changes: list[Change]) -> Stream:
        """The same for a layer's heads, before any norm on its output."""
        real = self.written[site]
        n_heads = real.shape[2]
        cut = {head for change in changes for head in change.sites[site]}
        if len(changes) > 1 or 2 * len(cut) <= n_heads:
            return self._through_W_O(site, self._difference(site, changes), sorted(cut))
        # Most heads are cut, as in a circuit. It is quicker to cut them all, and give back those that are spared.
        shift = self._whole_site_shift(site, changes[0])
        spared = [head for head in range(n_heads) if head not in cut]
        if spared:
            shift = shift - self._through_W_O(site, changes[0].applied(site, real, spared) - real, spared)
        return shift

    def _whole_site_shift(self, site: Site, change: Change) -> Stream:
        """The shift when all that writes at this site is replaced. Many readers share it, so it is kept."""
        key = site, id(change.replacement), id(change.positions)
        if key not in self._whole_site_shifts:
            real = self.written[site]
            if site.holds_heads:
                every_head = range(real.shape[2])
                shift = self._through_W_O(site, change.applied(site, real, every_head) - real, every_head)
            else:
                shift = change.applied(site, real) - real
            self._whole_site_shifts[key] = shift
        return self._whole_site_shifts[key]

    def _difference(self, site: Site, changes: list[Change]) -> Tensor:
        """The site's activation with these changes, less what it really is."""
        seen = real = self.written[site]
        for change in changes:
            seen = change.applied(site, seen)
        return seen - real

    def _through_W_O(self, site: Site, z: Float[Tensor, "batch seq head d_head"], heads: Sequence[int]) -> Stream:
        """What these heads write of `z`."""
        W_O = self.attention(site.layer).raw_W_O
        if len(heads) == len(W_O):
            return z.flatten(2) @ W_O.flatten(0, 1)
        return sum((z[:, :, head] @ W_O[head] for head in heads), start=W_O.new_zeros(()))
