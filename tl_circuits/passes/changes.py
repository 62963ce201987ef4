"""Every intervention is a change to what some readers see.

A source is a node that writes to the residual stream. A reader is one input of a later node: a head's queries, keys
or values, an MLP's input, or the logits'. `ledger.py` adds up the changes for each reader.

A tensor may hold only the last positions of the input, so all are lined up at their ends.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count
from typing import Literal

import torch
from jaxtyping import Bool
from torch import Tensor

from tl_circuits.core.graph import LOGITS, Node, Reader
from tl_circuits.core.heads import Head, by_layer
from tl_circuits.inputs.positions import Mask, check_mask, check_within, mask_for_length
from tl_circuits.passes.replacements import Replacement, Site

Kind = Literal["Q", "K", "V"]

_SERIALS = count()


@lru_cache(maxsize=1024)  # A sweep over circuits meets the same long lists of sources again and again.
def _by_site(sources: tuple[Node, ...]) -> dict[Site, tuple[int, ...]]:
    sites: dict[Site, tuple[int, ...]] = {Site.of(source): () for source in sources if not isinstance(source, Head)}
    for layer, heads in by_layer(source for source in sources if isinstance(source, Head)).items():
        sites[Site("z", layer)] = tuple(heads)
    return sites


def _head_mask(heads: Iterable[int], n_heads: int, device: torch.device) -> Bool[Tensor, " head"]:
    """Filled in place, since a list would have to be copied to the device."""
    mask = torch.zeros(n_heads, dtype=torch.bool, device=device)
    for head in heads:
        mask[head].fill_(True)
    return mask


@dataclass(frozen=True, eq=False)
class Change:
    """These readers see these sources write the replacement, at these positions. With no `readers`, all do."""

    sources: tuple[Node, ...]
    readers: tuple[Reader, ...] | None = None
    replacement: Replacement = Replacement()
    positions: slice | list[int] | Mask | None = None
    freeze_scale: bool = False  # Whether the readers' norms keep the scale that they had without it.
    serial: int = field(default_factory=lambda: next(_SERIALS))  # Where two changes claim one edge, the newer wins.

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
        """Refuses a pass whose shape does not suit the replacement or the positions."""
        self.replacement.check_fits(batch, length)
        if isinstance(self.positions, Tensor):
            check_mask(self.positions, batch, length)
        elif self.positions is not None:
            check_within(self.positions, length)

    def _position_mask(self, length: int, device: torch.device) -> Bool[Tensor, "#batch #seq"]:
        if self.positions is None:
            return torch.ones(1, 1, dtype=torch.bool, device=device)
        if isinstance(self.positions, Tensor):
            return self.positions[:, -length:].to(device)
        return mask_for_length(self.positions, length)[None].to(device)

    def applied(self, site: Site, activation: Tensor, heads: Iterable[int] | None = None) -> Tensor:
        """The activation with the replacement in place, for this change's heads unless `heads` names others."""
        length, device = activation.shape[1], activation.device
        value = self.replacement.values[site]
        if self.replacement.reference is not None:
            value = value[:, -length:]
        is_replaced = self._position_mask(length, device)
        if site.holds_heads:
            is_chosen_head = _head_mask(self.sites[site] if heads is None else heads, activation.shape[2], device)
            is_replaced = is_replaced[..., None] & is_chosen_head
        return torch.where(is_replaced[..., None], value.to(activation), activation)
