"""Every intervention is a change to what some readers see. The ledger adds the changes up for each reader.

Nothing here knows how the pass is run. A tensor may hold only the last positions of the input, so all are lined up
at their ends.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.attention import Attention, PerHead
from tl_circuits.core.graph import LOGITS, Node, Reader
from tl_circuits.core.heads import Head, by_layer
from tl_circuits.core.norms import Norm, Stream
from tl_circuits.core.positions import Mask, check_mask, check_within, mask_for_length
from tl_circuits.interventions.replacements import Replacement, Site, head_mask


@lru_cache(maxsize=1024)  # A sweep over circuits meets the same long lists of sources again and again.
def _by_site(sources: tuple[Node, ...]) -> dict[Site, tuple[int, ...]]:
    heads = by_layer(source for source in sources if isinstance(source, Head))
    others = {Site.of(source): () for source in sources if not isinstance(source, Head)}
    return others | {Site("z", layer): tuple(indices) for layer, indices in heads.items()}


@dataclass(frozen=True, eq=False)
class Change:
    """These readers see these sources write the replacement, at these positions. With no `readers`, all do."""

    sources: tuple[Node, ...]
    readers: tuple[Reader, ...] | None = None
    replacement: Replacement = Replacement()
    positions: slice | list[int] | Mask | None = None
    freeze_scale: bool = False  # Whether the readers' norms keep the scale that they had without it.
    serial: int = field(default_factory=count().__next__)  # Where two changes claim one edge, the newer wins.

    @cached_property
    def sites(self) -> dict[Site, tuple[int, ...]]:
        """Each site that it replaces, and which of the heads there."""
        return _by_site(self.sources)

    @property
    def depends_on_position(self) -> bool:
        return self.positions is not None or self.replacement.reference is not None

    @property
    def reaches_logits(self) -> bool:
        return Reader(LOGITS) in (self.readers or ())

    def check_fits(self, batch: int, length: int) -> None:
        self.replacement.check_fits(batch, length)
        if isinstance(self.positions, Tensor):
            check_mask(self.positions, batch, length)
        elif self.positions is not None:
            check_within(self.positions, length)

    def applied(self, site: Site, activation: Tensor, heads: Iterable[int] | None = None) -> Tensor:
        """The activation with the replacement in place, for this change's heads unless `heads` names others."""
        length, device = activation.shape[1], activation.device
        value = self.replacement.values[site]
        value = value if self.replacement.reference is None else value[:, -length:]
        if self.positions is None:
            chosen = torch.ones(1, 1, 1, dtype=torch.bool, device=device)
        elif isinstance(self.positions, Tensor):
            chosen = self.positions[:, -length:, None].to(device)
        else:
            chosen = mask_for_length(self.positions, length)[None, :, None].to(device)
        if site.activation == "z":
            indices = self.sites[site] if heads is None else heads
            chosen = (chosen & head_mask(indices, activation.shape[2], device))[..., None]
        return torch.where(chosen, value.to(activation), activation)


def _through_heads(difference: Float[Tensor, "batch seq head d_head"], W_O: Tensor, heads: Iterable[int]) -> Stream:
    heads = list(heads)
    if len(heads) == len(W_O):
        return difference.flatten(2) @ W_O.flatten(0, 1)
    return sum((difference[:, :, head] @ W_O[head] for head in heads), start=W_O.new_zeros(()))


class Ledger:
    """One pass's changes to edges. Whoever runs the pass notes what each source really wrote, in `written`."""

    def __init__(self, attention: Callable[[int], Attention], changes: Iterable[Change] = ()) -> None:
        self.attention = attention
        self.written: dict[Site, Tensor] = {}
        self._changes: dict[Reader, list[Change]] = defaultdict(list)
        self._whole_sites: dict[object, Stream] = {}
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

    def _whole_site(self, site: Site, change: Change) -> Stream:
        """The shift when all that writes at this site is replaced, which many readers share."""
        key = site, id(change.replacement), id(change.positions)
        if key not in self._whole_sites:
            real = self.written[site]
            if site.activation == "z":
                every_head, W_O = range(real.shape[2]), self.attention(site.layer).raw_W_O
                shift = _through_heads(change.applied(site, real, every_head) - real, W_O, every_head)
            else:
                shift = change.applied(site, real) - real
            self._whole_sites[key] = shift
        return self._whole_sites[key]

    def _shift_before_norm(self, site: Site, changes: list[Change]) -> Stream:
        real, is_heads = self.written[site], site.activation == "z"
        heads = {head for change in changes for head in change.sites[site]}
        if len(changes) == 1 and (not is_heads or 2 * len(heads) > real.shape[2]):
            whole = self._whole_site(site, changes[0])
            spared = [head for head in range(real.shape[2]) if head not in heads] if is_heads else []
            if not spared:
                return whole
            difference = changes[0].applied(site, real, spared) - real
            return whole - _through_heads(difference, self.attention(site.layer).raw_W_O, spared)
        seen = real
        for change in changes:
            seen = change.applied(site, seen)
        return (
            _through_heads(seen - real, self.attention(site.layer).raw_W_O, sorted(heads)) if is_heads else seen - real
        )

    def _site_shift(self, site: Site, changes: list[Change]) -> Stream:
        """How much more the writers at one site add to the stream, as these changes have it."""
        shift = self._shift_before_norm(site, changes)
        if site.activation != "z":
            return shift
        attention = self.attention(site.layer)
        if not attention.output_norm.rescales:
            return attention.output_norm.linear(shift)
        summed = attention.summed(self.written[site].transpose(1, 2))
        return attention.output_norm(summed + shift) - attention.output_norm(summed)

    def _shift(self, changes: list[Change], stream: Stream) -> Stream:
        total = torch.zeros_like(stream)
        for site in dict.fromkeys(site for change in changes for site in change.sites):
            shift = self._site_shift(site, [change for change in changes if site in change.sites])
            total += shift[:, -stream.shape[1] :]
        return total

    def scaled(self, reader: Reader, norm: Norm, stream: Stream) -> Stream:
        """The stream as this reader sees it, divided by its norm's scale."""
        changes = self._changes[reader]
        live = [change for change in changes if not change.freeze_scale]
        seen = stream + self._shift(changes, stream)
        scaling = seen if len(live) == len(changes) else stream + self._shift(live, stream)
        return seen / norm.scale(scaling)

    def normed_shift(self, reader: Reader, norm: Norm, stream: Stream) -> Stream:
        """What to add to this reader's input, after its norm."""
        return norm.linear(self.scaled(reader, norm, stream) - stream / norm.scale(stream))

    def head_shifts(self, layer: int, stream: Stream) -> dict[str, PerHead]:
        """What to add to the heads' queries, keys and values, for each kind that some change reaches."""
        attention, n_heads = self.attention(layer), self.attention(layer).Q.n_heads
        alike: dict[tuple[Change, ...], list[tuple[str, int]]] = defaultdict(list)
        for kind in "QKV":
            for head in self.heads_reached(layer, kind):
                alike[tuple(self._changes[Reader(Head(layer, head), kind)])].append((kind, head))
        shifts: dict[str, PerHead] = {}
        for readers in alike.values():
            kind, head = readers[0]
            normed = self.normed_shift(Reader(Head(layer, head), kind), attention.norm, stream)
            for kind, head in readers:
                W = attention.projection(kind).of(head)
                if kind not in shifts:
                    shifts[kind] = stream.new_zeros(len(stream), n_heads, stream.shape[1], W.shape[1])
                shifts[kind][:, head] = normed @ W
        return shifts
