"""Every intervention is a mask: over the nodes at one site, or over edges.

True or 1 means replaced. A mask of fractions replaces in part, and a gradient flows to it. One that depends on
the pass that is under way is given as a function.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from tl_circuits.core.graph import Neuron, Node, Reader
from tl_circuits.core.heads import Head
from tl_circuits.inputs.positions import Mask
from tl_circuits.model.anatomy import Site
from tl_circuits.model.view import View

Kind = Literal["Q", "K", "V"]

_SERIALS = count()


@dataclass(frozen=True, eq=False)
class NodeChange:
    """Every reader sees these units write their replacement. A site that is replaced whole has one unit."""

    site: Site
    mask: Shaped[Tensor, "#batch #seq unit"] | Callable[[], Tensor]

    @property
    def sites(self) -> list[Site]:
        return [self.site]

    def first_layer(self, view: View) -> int:
        return max(self.site.layer, 0)

    def applied(self, activation: Tensor, value: Tensor, covered: Mask | None) -> Tensor:
        mask = mask_of(self, activation.shape[1]).to(activation.device)
        if covered is not None:
            mask = mask * covered[..., None].to(activation.device)
        mask = mask.view(*mask.shape, *[1] * (activation.ndim - mask.ndim))
        if mask.dtype == torch.bool:
            return torch.where(mask, value.to(activation), activation)
        return activation + (mask * (value - activation)).to(activation)


@dataclass(frozen=True, eq=False)
class EdgeChange:
    """Each reader sees these of its sources write their replacement.

    `sites` and `readers` hold all that the mask touches, so that the rest can be passed over without reading it.
    """

    mask: Float[Tensor, "#batch #seq writer reader"] | Callable[[], Tensor]
    sites: list[Site]
    readers: frozenset[Reader]
    freeze_scale: bool = False  # Whether the readers' norms keep the scale that they had without it.
    serial: int = field(default_factory=lambda: next(_SERIALS))  # Where two changes claim one edge, the newer wins.

    @classmethod
    def between(cls, view: View, sources: list[Node], readers: Iterable[Reader], *, freeze_scale: bool) -> "EdgeChange":
        wiring, readers = view.wiring, frozenset(readers)
        is_source = _flags(view, len(wiring.writers), (wiring.writer_index[node] for node in sources))
        is_reader = _flags(view, len(wiring.readers), (wiring.reader_index[reader] for reader in readers))
        mask = (is_source[:, None] & is_reader).to(view.dtype)
        return cls(mask[None, None], view.sites(sources), readers, freeze_scale)

    def first_layer(self, view: View) -> int:
        """Where it is first felt."""
        return min(view.wiring.layer(reader.node) for reader in self.readers)


Change = NodeChange | EdgeChange


def mask_of(change: Change, length: int) -> Tensor:
    """At the last `length` positions."""
    return (change.mask() if callable(change.mask) else change.mask)[:, -length:]


def unit_of(node: Node) -> int:
    """Its place at its site."""
    return node.head if isinstance(node, Head) else node.number if isinstance(node, Neuron) else 0


def _flags(view: View, size: int, chosen: Iterable[int]) -> Tensor:
    """Filled in place, since a list would have to be copied to the device."""
    flags = torch.zeros(size, dtype=torch.bool, device=view.device)
    for index in chosen:
        flags[index].fill_(True)
    return flags


def node_changes(view: View, nodes: Iterable[Node]) -> list[Change]:
    units: dict[Site, list[int]] = {}
    for node in nodes:
        units.setdefault(view.site(node), []).append(unit_of(node))
    return [NodeChange(site, _flags(view, view.n_units(site), units[site])[None, None]) for site in units]


def changes_to(view: View, nodes: list[Node], readers: Iterable[Reader], *, freeze_scale: bool) -> list[Change]:
    """These nodes as these readers see them, or with none as all do."""
    if readers := tuple(readers):
        return [EdgeChange.between(view, nodes, readers, freeze_scale=freeze_scale)]
    return node_changes(view, nodes)


def sites_of(changes: Iterable[Change]) -> list[Site]:
    return list(dict.fromkeys(site for change in changes for site in change.sites))
