"""Where heads look when the tokens give them no reason.

Tokens are drawn at their frequencies, and each head's attention on them is averaged by offset. Either each layer
reads the embedding itself, so that composition plays no part, or the model runs as it really does. A deep model
needs that, since its early layers rewrite the positions that its later heads read.
"""

from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.errors import check_choice, check_count
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.frequencies import frequencies
from tl_circuits.host.hooks import hook_name, suspended
from tl_circuits.host.support import read
from tl_circuits.host.view import View
from tl_circuits.results.scores import PositionPreferences, counting_axis, head_axis

_TOKENS, _FEWEST_ROWS = 2048, 16
_MOSTLY = 0.5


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


Profile = tuple[Float[Tensor, "head offset"], Float[Tensor, " head"]]


def _on_the_embedding(X: Embedding, tokens: Int[Tensor, "sample length"]) -> list[Profile]:
    view, stream, profiles = X.view, X.view.embed(tokens), []
    layer_of_kind = {X.kind(layer): layer for layer in range(view.heads.n_layers)}
    inputs = {kind: X.seen(stream, layer) for kind, layer in layer_of_kind.items()}
    for layer in range(view.heads.n_layers):
        heads = view.attention(layer)
        normed = heads.norm.affine(inputs[X.kind(layer)])
        profiles.append(by_offset(heads.pattern_of(normed, normed), heads.window))
    return profiles


def _on_the_real_stream(view: View, tokens: Int[Tensor, "sample length"]) -> list[Profile]:
    profiles: list[Profile] = []

    def summarise(patterns: Tensor) -> Tensor:
        """Layers fire in order, and none of their patterns is kept."""
        profiles.append(by_offset(patterns, view.adapter.window(len(profiles))))
        return profiles[-1][1]

    with suspended(view.model), view.in_float32():
        view.record(tokens, [hook_name("pattern", layer) for layer in range(view.heads.n_layers)], summarise)
    return profiles


def _missed_notes(view: View, tokens: Int[Tensor, "sample length"], positional: Tensor) -> tuple[str, ...]:
    really = torch.stack([share for _, share in _on_the_real_stream(view, tokens)])
    is_missed = ((really > _MOSTLY) & (positional <= _MOSTLY)).cpu()
    missed = ", ".join(str(head) for head in view.heads.all() if is_missed[head])
    return (f"Through earlier layers, attention also goes by position in {missed}: see stream='real'.",) * bool(missed)


@analysis
def position_preferences(
    model: Any, *, length: int | None = None, stream: Literal["auto", "embedding", "real"] = "auto", seed: int = 0
) -> PositionPreferences:
    """Each head's attention by relative offset on random tokens, and how positional the head is.

    Offsets reach half of `length`, which is by default 64 or the context. With `stream="embedding"` every layer
    reads the embedding, so only the head's own weights count. With `"real"`, the earlier layers run too. By
    default they do in a model with MLPs or more than two layers. `seed` chooses the tokens.
    """
    check_choice("stream", stream, ("auto", "embedding", "real"))
    length = 64 if length is None else length
    check_count("length", length, minimum=2)
    view = read(model, "heads", "qk", "embed", length=length)
    view.heads.need_layers(1, "position_preferences")
    length = min(view.n_ctx, length)
    check_count("length", length, minimum=2)
    known, X, layers = frequencies(view), Embedding(view), range(view.heads.n_layers)
    rows = max(_FEWEST_ROWS, _TOKENS // length)
    tokens = torch.multinomial(known.p.to(CPU), rows * length, replacement=True, generator=generator(seed))
    tokens = tokens.view(rows, length).to(view.device)
    is_real = stream == "real" or (stream == "auto" and (view.has_mlps or len(layers) > 2))
    profiles = _on_the_real_stream(view, tokens) if is_real else _on_the_embedding(X, tokens)
    attention, positional = (torch.stack(parts) for parts in zip(*profiles, strict=True))
    notes = () if is_real else X.notes
    if stream == "auto" and not is_real and len(layers) > 1:
        notes += _missed_notes(view, tokens, positional)
    embedding = "the real stream" if is_real else X.label(*layers)
    return PositionPreferences(
        title="Attention by offset, on random tokens" if is_real else "Attention by offset, from weights",
        tensor=attention,
        positional=positional,
        conventions={"embedding": embedding, "frequencies": known.origin, "length": length, "seed": seed},
        notes=notes,
        _axes=(head_axis(view.heads), counting_axis("offset", attention.shape[-1])),
        _value="attention",
        _unit="attention",
        _extras={"positional": positional[..., None], "mostly_positional": positional[..., None] > _MOSTLY},
    )
