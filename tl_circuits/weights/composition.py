"""How much one head reads what another wrote.

    score = norm(OV_a M) / (norm(OV_a) norm(M)),   M = QK_b, QK_b^T or OV_b,   in the Frobenius norm

Each head is reduced to one thin matrix with the same norms, so a pair of layers is one matrix product.
"""

from collections.abc import Iterator
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.devices import check_fits, gaussian, generator
from tl_circuits.core.errors import check_choice
from tl_circuits.core.folded import Attention
from tl_circuits.core.lowrank import reduce_outer, unit
from tl_circuits.core.progress import progress
from tl_circuits.host.support import read
from tl_circuits.host.view import View
from tl_circuits.results.scores import Composition, head_axis
from tl_circuits.weights.circuits import offset_convention

Thin = Float[Tensor, "head rank d_model"]

_HELD_BYTES = 2**28


def _thin(inner: Float[Tensor, "head d_model d_head"], outer: Float[Tensor, "head d_model d_head"]) -> Thin:
    return unit(reduce_outer(inner, outer))


def writer(attention: Attention) -> Thin:
    return _thin(attention.W_O.mT, attention.V.W)


def reader(attention: Attention, kind: str, offset: int = 0) -> Thin:
    if kind == "V":
        return _thin(attention.V.W, attention.W_O.mT)
    W_Q, W_K = attention.turn(attention.Q.W, offset), attention.K.W
    return _thin(W_Q, W_K) if kind == "Q" else _thin(W_K, W_Q)


def pair_products(writers: Thin, readers: Thin) -> Float[Tensor, "a rank b rank"]:
    return (writers.flatten(0, 1) @ readers.flatten(0, 1).T).view(*writers.shape[:2], *readers.shape[:2])


def pair_norms(writers: Thin, readers: Thin) -> Float[Tensor, "a b"]:
    return pair_products(writers, readers).square_().sum(1).sum(-1).sqrt()


def later_layers(view: View, description: str) -> Iterator[tuple[int, Attention, dict[int, Thin]]]:
    """Each layer with the writers of earlier layers, by layer, as many at a time as a fixed memory holds."""
    n_layers, width = view.heads.n_layers, view.heads.n_heads * view.cfg.d_head
    layer_bytes = width * view.d_model * view.dtype.itemsize
    check_fits(description, _HELD_BYTES + 16 * layer_bytes, view.device, "Move the model to a larger device.")
    step = max(1, _HELD_BYTES // layer_bytes)
    visits = [(first, layer) for first in range(0, n_layers - 1, step) for layer in range(first, n_layers)]
    held: dict[int, Thin] = {}
    for first, layer in progress(visits, description):
        attention = view.attention(layer)
        if layer == first:
            held = {}
        else:
            yield layer, attention, held
        if layer < min(first + step, n_layers - 1):
            held[layer] = writer(attention)


def random_score(view: View, seed: int) -> float:
    """The mean score of Gaussian heads of the model's shape. Larger heads vary less, and need fewer."""
    d_head = view.cfg.d_head
    factors = view.take(gaussian((4, min(128, max(4, 512 // d_head)), view.d_model, d_head), generator(seed)))
    return float(pair_norms(_thin(*factors[:2]), _thin(*factors[2:])).mean())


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
    raw = torch.full((n_layers, n_layers, n_heads, n_heads), torch.nan, dtype=view.dtype, device=view.device)
    for target, attention, writers in later_layers(view, f"{kind}-composition"):
        readers = reader(attention, kind, offset)
        for source, written in writers.items():
            raw[source, target] = pair_norms(written, readers)
    raw = rearrange(raw, "source target a b -> source a target b").contiguous()
    chance = random_score(view, seed) if baseline else 0.0
    return Composition(
        title=f"{kind}-composition" + " over the random baseline" * baseline,
        tensor=raw - chance,
        baseline=chance,
        conventions={"kind": kind, "baseline": baseline, **({"seed": seed} if baseline else {}), **conventions},
        _axes=(head_axis(view.heads, "source"), head_axis(view.heads, "target")),
        _extras={"raw": raw},
    )
