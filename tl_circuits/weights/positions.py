"""Where heads look when the tokens give them no reason.

Each head's QK circuit, positions included, is applied to embedded tokens drawn at their frequencies, and
the attention is averaged by offset. No other layer runs, so composition plays no part.
"""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.errors import check_count
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.frequencies import frequencies
from tl_circuits.host.support import read
from tl_circuits.results.scores import PositionPreferences, counting_axis, head_axis

_TOKENS, _FEWEST_ROWS = 2048, 16


def by_offset(
    patterns: Float[Tensor, "sample head destination source"], window: int | None = None
) -> tuple[Float[Tensor, "head offset"], Float[Tensor, " head"]]:
    """Mean attention by offset, and the share of the departure from even attention that it explains.

    Only the later half of the destinations is used, so that each has every offset reported.
    """
    length = patterns.shape[-1]
    destinations = torch.arange(length // 2, length, device=patterns.device)[:, None]
    sources = destinations - torch.arange(length, device=patterns.device)
    exists = sources >= 0
    attention = patterns[..., destinations, sources.clamp(min=0)] * exists
    seen = exists & (destinations - sources < (window or length))
    departure = attention - seen.to(patterns.dtype) / seen.sum(1, keepdim=True)
    counts = exists.sum(0) * len(patterns)
    explained = (departure.sum((0, 2)).square() / counts).sum(-1)
    total = departure.square().sum((0, 2, 3))
    share = (explained / total).where(total > 1e-9 * len(patterns), 0)
    return attention.mean((0, 2))[:, : length // 2 + 1], share


@analysis
def position_preferences(model: Any, *, length: int | None = None, seed: int = 0) -> PositionPreferences:
    """Each head's attention by relative offset, from its weights, and how positional the head is.

    Offsets reach half of `length`, which is by default 64 or the context.
    """
    length = 64 if length is None else length
    check_count("length", length, minimum=2)
    view = read(model, "qk", "embed", length=length)
    view.heads.need_layers(1, "position_preferences")
    length = min(view.n_ctx, length)
    check_count("length", length, minimum=2)
    known, X = frequencies(view), Embedding(view)
    rows = max(_FEWEST_ROWS, _TOKENS // length)
    tokens = torch.multinomial(known.p.to(CPU), rows * length, replacement=True, generator=generator(seed))
    stream = view.embed(tokens.view(rows, length).to(view.device))
    seen = {X.kind(layer): layer for layer in range(view.heads.n_layers)}
    inputs = {kind: X.seen(stream, layer) for kind, layer in seen.items()}
    per_layer = []
    for layer in range(view.heads.n_layers):
        heads = view.attention(layer)
        normed = heads.norm.affine(inputs[X.kind(layer)])
        per_layer.append(by_offset(heads.pattern_of(normed, normed), heads.window))
    attention, positional = (torch.stack(parts) for parts in zip(*per_layer, strict=True))
    return PositionPreferences(
        title="Attention by offset, from weights",
        tensor=attention,
        positional=positional,
        conventions={"embedding": X.label(*seen.values()), "frequencies": known.origin, "length": length, "seed": seed},
        notes=X.notes,
        _axes=(head_axis(view.heads), counting_axis("offset", attention.shape[-1])),
        _value="attention",
        _unit="attention",
        _extras={"positional": positional[..., None], "mostly_positional": positional[..., None] > 0.5},
    )
