"""Two things that a table of weights can't show, taken from one short run on random tokens.

One is whether a head attends by position rather than by token. The other is how much the norms shrink what it writes.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.heads import Head
from tl_circuits.model.embedding import Embedding
from tl_circuits.model.frequencies import ordinary_tokens
from tl_circuits.model.hooks import hook_name, suspended

_ROWS, _LENGTH = 8, 24
_TOKENS_A_ROW = 6  # With tokens that recur, a head that looks for its own token does not seem to look at itself.
_MOSTLY = 0.5  # Above this share, a head is said to attend by position.
_FAINT = 0.01  # A head that departs by less, at an average destination, attends evenly or rests on the start token.
_MOST_NAMED = 8


def _share_by_position(patterns: Float[Tensor, "row head destination source"]) -> Float[Tensor, " head"]:
    """How much of a head's departure from even attention is the same in every row, whatever its tokens.

    The start token is set aside, since a table is taken against it.
    """
    rest = patterns[..., 1:, 1:]
    n_rows, n_destinations = len(rest), rest.shape[-2]
    is_visible = (rest > 0).any(0).any(0).to(rest.dtype)  # [destination, source]
    even = is_visible / is_visible.sum(-1, keepdim=True).clamp(min=1)
    departure = rest - even * rest.sum(-1, keepdim=True)
    total = departure.square().sum((0, 2, 3))
    # A row's product with itself would count as agreement, so only pairs of different rows are compared.
    every_pair = departure.sum(0).square().sum((1, 2))
    shared = (every_pair - total) / (n_rows - 1)
    return (shared / total).where(total > _FAINT * n_rows * n_destinations, 0)


def _random_rows(pool: Int[Tensor, " n"], start: int, length: int) -> Int[Tensor, "row seq"]:
    """On the CPU. Each row is the start token, and then draws from a few tokens of its own."""
    random = generator(0)
    own_tokens = pool[torch.randint(len(pool), (_ROWS, _TOKENS_A_ROW), generator=random, device=CPU)]
    tokens = own_tokens.gather(1, torch.randint(_TOKENS_A_ROW, (_ROWS, length), generator=random, device=CPU))
    tokens[:, 0] = start
    return tokens


def _logit_factors(
    X: Embedding, layers: list[int], tokens: Int[Tensor, "row seq"], seen: dict[str, Tensor]
) -> dict[int, list[float]]:
    """For each head of these layers, the number that turns its OV table into logits.

    A table supposes that a token fills the stream. Really it is only a part of the stream, and a layer's norm
    divides by the size of the whole. So what each head's table says that it writes is fitted, by least squares, to
    what it really writes. That slope is then divided by the final norm's scale.
    """
    view = X.view
    if not view.final_norm.rescales:
        return {layer: [1.0] * view.heads.n_heads for layer in layers}
    final_stream = seen[hook_name("resid_post", view.heads.n_layers - 1)][:, 1:]
    final_scale = view.final_norm.scale(final_stream).median()
    factors = {}
    for layer, rows in X.by_layer(layers, tokens[:, 1:].flatten()):
        attention = view.attention(layer)
        stream = view.first_norm.bare(seen[hook_name("resid_pre", layer)][:, 1:]).flatten(0, 1)
        real_values = attention.V.linear(stream)  # [head, token, d_head]
        table_values = attention.V.linear(rows - rows.mean(0))
        # A product with this is the product of the two vectors once `W_O` has written them to the stream.
        as_written = table_values @ (attention.W_O @ attention.W_O.mT)
        agreement = (real_values * as_written).sum((1, 2))
        table_size = (table_values * as_written).sum((1, 2)).clamp(min=1e-30)
        factors[layer] = (agreement / table_size / final_scale).tolist()
    return factors


@dataclass(frozen=True)
class Typical:
    """`by_position` is the share of each head's preferences that don't depend on the tokens.

    `logit_factors[layer][head]` turns that head's OV table into logits, for the layers that were asked about.
    """

    by_position: Float[Tensor, "layer head"]  # On the CPU.
    logit_factors: dict[int, list[float]] | None

    @classmethod
    def of(cls, X: Embedding, scaled_layers: Iterable[int] = ()) -> "Typical":
        view, layers = X.view, range(X.view.heads.n_layers)
        pool = ordinary_tokens(view, may_be_empty=True)
        length = min(_LENGTH, view.n_ctx)
        if len(pool) < 2 or length < 3 or "heads" not in view.verified:
            return cls(torch.zeros(len(layers), view.heads.n_heads, device=CPU), None)
        tokens = _random_rows(pool, view.vocabulary.start, length).to(view.device)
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
