"""What a table of weights can't know of itself, taken from one short run on random tokens."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.heads import Head
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.frequencies import ordinary_tokens
from tl_circuits.host.hooks import hook_name, suspended

_ROWS, _LENGTH = 8, 24
_TOKENS_A_ROW = 6  # With tokens that recur, a head that looks for its own token does not seem to look at itself.
_MOSTLY = 0.5
_FAINT = 0.01  # A head that departs by less, at an average destination, attends evenly or rests on the start token.
_MOST_NAMED = 8


def _share_by_position(patterns: Float[Tensor, "row head destination source"]) -> Float[Tensor, " head"]:
    """How much of a head's departure from even attention is the same in every row, whatever its tokens.

    The start token is set aside, since a table is taken against it.
    """
    rest = patterns[..., 1:, 1:]
    seen = (rest > 0).any(0).any(0).to(rest.dtype)
    even = seen / seen.sum(-1, keepdim=True).clamp(min=1)
    departure = rest - even * rest.sum(-1, keepdim=True)
    own = departure.square().sum((0, 2, 3))
    # A row's product with itself would count as agreement, so only pairs of different rows are compared.
    shared = (departure.sum(0).square().sum((1, 2)) - own) / (len(rest) - 1)
    return (shared / own).where(own > _FAINT * len(rest) * rest.shape[-1], 0)


def _logit_factors(
    X: Embedding, layers: list[int], tokens: Int[Tensor, "row seq"], seen: dict[str, Tensor]
) -> dict[int, list[float]]:
    """A table lets a token fill the stream. Really it is only a part of what a layer's norm divides by its size.

    So what each head's table says that it writes is fitted, by least squares, to what it would really write. That is
    then divided by the final norm's scale.
    """
    view = X.view
    if not view.final_norm.rescales:
        return {layer: [1.0] * view.heads.n_heads for layer in layers}
    final_scale = view.final_norm.scale(seen[hook_name("resid_post", view.heads.n_layers - 1)][:, 1:]).median()
    factors = {}
    for layer, rows in X.by_layer(layers, tokens[:, 1:].flatten()):
        attention = view.attention(layer)
        stream = view.first_norm.bare(seen[hook_name("resid_pre", layer)][:, 1:]).flatten(0, 1)
        real, tabled = attention.V.linear(stream), attention.V.linear(rows - rows.mean(0))  # [head, token, d_head]
        written = tabled @ (attention.W_O @ attention.W_O.mT)  # So that a product with it is taken in the stream.
        slopes = (real * written).sum((1, 2)) / (tabled * written).sum((1, 2)).clamp(min=1e-30)
        factors[layer] = (slopes / final_scale).tolist()
    return factors


@dataclass(frozen=True)
class Typical:
    """`logit_factors[layer][head]` turns that head's OV table into logits, for the layers that were asked about."""

    by_position: Float[Tensor, "layer head"]  # On the CPU.
    logit_factors: dict[int, list[float]] | None

    @classmethod
    def of(cls, X: Embedding, scaled_layers: Iterable[int] = ()) -> "Typical":
        view, layers = X.view, range(X.view.heads.n_layers)
        pool, random, length = ordinary_tokens(view, may_be_empty=True), generator(0), min(_LENGTH, view.n_ctx)
        if len(pool) < 2 or length < 3 or "heads" not in view.verified:
            return cls(torch.zeros(len(layers), view.heads.n_heads, device=CPU), None)
        few = pool[torch.randint(len(pool), (_ROWS, _TOKENS_A_ROW), generator=random, device=CPU)]
        tokens = few.gather(1, torch.randint(_TOKENS_A_ROW, (_ROWS, length), generator=random, device=CPU))
        tokens[:, 0] = view.vocabulary.start
        tokens = tokens.to(view.device)
        names = [hook_name(kind, layer) for kind in ("pattern", "resid_pre") for layer in layers]
        with suspended(view.model), view.in_float32():
            seen = view.record(tokens, [*names, hook_name("resid_post", layers[-1])])
        shares = torch.stack([_share_by_position(seen[hook_name("pattern", layer)]) for layer in layers])
        if "output norm" in view.adapter.features():  # Its scale is a further factor, which depends on every head.
            return cls(shares.to(CPU), None)
        return cls(shares.to(CPU), _logit_factors(X, list(scaled_layers), tokens, seen))

    def position_notes(self, heads: list[Head]) -> tuple[str, ...]:
        """A warning for a table of these heads' attention by token."""
        positional = [str(head) for head in heads if self.by_position[head] > _MOSTLY]
        if not positional:
            return ()
        names = ", ".join(positional[:_MOST_NAMED])
        if len(positional) > _MOST_NAMED:
            names += f" and {len(positional) - _MOST_NAMED} more"
        return (
            f"Attention goes mostly by position, not by token, in {names}. There, qk says little of where the head "
            "looks: see position_preferences.",
        )
