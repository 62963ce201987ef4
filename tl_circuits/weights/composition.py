"""How much one head reads what another wrote.

    score = norm(OV_a M) / (norm(OV_a) norm(M)),   M = QK_b, QK_b^T or OV_b,   in the Frobenius norm

Each head is reduced to one thin matrix with the same norms, and many layers are compared at once.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.attention import Attention, future
from tl_circuits.core.devices import check_fits, gaussian, generator
from tl_circuits.core.errors import check_choice
from tl_circuits.core.lowrank import Thin, pair_norms, reduce_outer, unit
from tl_circuits.core.progress import progress
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.support import read
from tl_circuits.host.view import View
from tl_circuits.results.scores import Composition, head_axis
from tl_circuits.weights.circuits import offset_convention
from tl_circuits.weights.omissions import OF_OV, OF_QK, left_out

_HELD_BYTES = 2**28


def _thin(inner: Float[Tensor, "head d_model d_head"], outer: Float[Tensor, "head d_model d_head"]) -> Thin:
    return unit(reduce_outer(inner, outer))


def writer(attention: Attention) -> Thin:
    return _thin(attention.W_O.mT, attention.V.W)


def reader(attention: Attention, kind: str, offset: int = 0) -> Thin:
    if kind == "V":
        return _thin(attention.V.W, attention.W_O.mT)
    W_Q, W_K = attention.at_offset(attention.Q.W, offset), attention.K.W
    return _thin(W_Q, W_K) if kind == "Q" else _thin(W_K, W_Q)


def _stacked(view: View, layers: range, thin: Callable[[Attention], Thin]) -> Float[Tensor, "layer head rank d_model"]:
    shape = len(layers), view.heads.n_heads, view.cfg.d_head, view.d_model
    stack = torch.empty(shape, dtype=view.dtype, device=view.device)
    for layer, out in zip(layers, stack, strict=True):
        out.copy_(thin(view.attention(layer)))
    return stack


def layer_groups(view: View, description: str) -> Iterator[tuple[range, Tensor, range]]:
    """(Source layers, their writers, target layers), covering every pair in order within a fixed memory."""
    n_layers, width = view.heads.n_layers, view.heads.n_heads * view.cfg.d_head
    layer_bytes = width * view.d_model * view.dtype.itemsize
    step = max(1, min(n_layers, _HELD_BYTES // layer_bytes))
    check_fits(description, (2 * step + 16) * layer_bytes, view.device, "Move the model to a larger device.")
    visits = [
        (source, target) for source in range(0, n_layers - 1, step) for target in range(source + 1, n_layers, step)
    ]
    for source, target in progress(visits, description):
        sources = range(source, min(source + step, n_layers - 1))
        if target == source + 1:
            writers = _stacked(view, sources, writer)
        yield sources, writers, range(target, min(target + step, n_layers))


def random_score(view: View, seed: int) -> float:
    """The mean score of Gaussian heads of the model's shape. Larger heads vary less, and need fewer."""
    d_head = view.cfg.d_head
    factors = view.take(gaussian((4, min(128, max(4, 512 // d_head)), view.d_model, d_head), generator(seed)))
    return float(pair_norms(_thin(*factors[:2]), _thin(*factors[2:])).mean())


@analysis
def composition(model: Any, kind: str, *, baseline: bool = True, offset: int = 0, seed: int = 0) -> Composition:
    """Q-, K- or V-composition [source layer, source head, target layer, target head].

    `baseline` subtracts the mean score of random matrices. Beating it is not significance: to find a
    circuit, rank each head's sources with `.sources(head)`. `offset` is as in `qk_circuit`.
    """
    check_choice("kind", kind, ("Q", "K", "V"))
    view = read(model, "ov") if kind == "V" else read(model, "ov", "qk")
    view.heads.need_layers(2, "composition")
    conventions = offset_convention(view, offset)
    n_layers, n_heads = view.heads.n_layers, view.heads.n_heads
    raw = torch.empty(n_layers, n_heads, n_layers, n_heads, dtype=view.dtype, device=view.device)
    for sources, writers, targets in layer_groups(view, f"{kind}-composition"):
        read_by = partial(reader, kind=kind, offset=offset)
        norms = pair_norms(writers.flatten(0, 1), _stacked(view, targets, read_by).flatten(0, 1))
        cells = raw[sources.start : sources.stop, :, targets.start : targets.stop]
        cells.copy_(norms.view(cells.shape))
    raw.masked_fill_(~future(n_layers, view.device)[:, None, :, None], torch.nan)
    chance = random_score(view, seed) if baseline else 0.0
    mlps = (
        "This model has MLPs. These scores leave out what one head passes to another through them.",
    ) * view.has_mlps
    return Composition(
        title=f"{kind}-composition" + " over the random baseline" * baseline,
        tensor=raw - chance,
        baseline=chance,
        notes=mlps + left_out(view, *OF_OV, *(() if kind == "V" else OF_QK)),
        conventions={"kind": kind, "baseline": baseline, **({"seed": seed} if baseline else {}), **conventions},
        _axes=(head_axis(view.heads, "source"), head_axis(view.heads, "target")),
        _extras={"raw": raw},
    )
