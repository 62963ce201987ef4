"""An estimate of what each skip-trigram adds to its out's logit, in a typical context.

A table of weights leaves out two things. The source must win its attention from all the other tokens of a context, and
the norms shrink what the head writes. A typical context is the start token, and then tokens drawn by their frequency.
"""

from collections.abc import Iterable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core.devices import CPU, generator, tiles
from tl_circuits.core.heads import Head, by_layer
from tl_circuits.model.embedding import Embedding
from tl_circuits.model.hooks import hook_name, suspended
from tl_circuits.weights.triples import ROW_LENGTH, Triples, queries_keys_values

_CONTEXTS = 9
_ALONG = 2 / 3  # How far along a row a destination is, on average, given that some source has come before it.


def _typical_contexts(X: Embedding, p: Float[Tensor, " vocab"]) -> Int[Tensor, "context seq"]:
    view = X.view
    weights = p.to(CPU).expand(_CONTEXTS, -1)
    length = round(_ALONG * min(ROW_LENGTH, view.n_ctx))
    tokens = torch.multinomial(weights, length, replacement=True, generator=generator(0))
    tokens[:, 0] = view.vocabulary.start
    return tokens.to(view.device)


def _norm_factors(
    X: Embedding, layers: Iterable[int], context: Int[Tensor, " seq"]
) -> dict[int, Float[Tensor, " head"]]:
    """For each head of these layers, the number that turns its OV table into logits.

    A table supposes that a token fills the stream. Really it is only a part of the stream, and a layer's norm
    divides by the size of the whole. So what each head's table says that it writes is fitted, by least squares, to
    what it really writes. That slope is then divided by the final norm's scale.
    """
    view = X.view
    if not view.final_norm.rescales:
        return dict.fromkeys(layers, view.raw_W_E.new_ones(view.heads.n_heads, dtype=view.dtype))
    last = hook_name("resid_post", view.heads.n_layers - 1)
    with suspended(view.model), view.in_float32():
        seen = view.record(context[None], [last, *(hook_name("resid_pre", layer) for layer in layers)])
    final_scale = view.final_norm.scale(seen[last][0, 1:]).median()
    factors = {}
    for layer, rows in X.by_layer(layers, context[1:]):
        attention = view.attention(layer)
        stream = view.first_norm.bare(seen[hook_name("resid_pre", layer)][0, 1:])
        real_values = attention.V.linear(stream)  # [head, token, d_head]
        table_values = attention.V.linear(rows - rows.mean(0))
        # A product with this is the product of the two vectors once `W_O` has written them to the stream.
        as_written = table_values @ (attention.W_O @ attention.W_O.mT)
        agreement = (real_values * as_written).sum((1, 2))
        table_size = (table_values * as_written).sum((1, 2)).clamp(min=1e-30)
        factors[layer] = agreement / table_size / final_scale
    return factors


def _rivals(queries: Float[Tensor, "n d_head"], keys: Float[Tensor, "context seq d_head"]) -> Float[Tensor, " n"]:
    """The score that would win half of each query's attention from the median context, less the start token's."""
    keys = keys - keys[:, :1]
    parts = tiles(len(queries), keys[..., 0].numel(), keys.device)
    return torch.cat([(keys @ queries[part].T).logsumexp(1).median(0).values for part in parts])


def logit_effects(
    X: Embedding, heads: list[Head], triples: Triples, p: Float[Tensor, " vocab"], offset: int
) -> Float[Tensor, " triple"] | None:
    """Each head has as many triples, in turn. None where the scale of a norm on the heads' output is a factor too."""
    view = X.view
    if view.n_ctx < 3 or "output norm" in view.adapter.features():
        return None
    contexts, layers = _typical_contexts(X, p), by_layer(heads)
    factors = _norm_factors(X, layers, contexts[0])
    ids, places = torch.cat([contexts.flatten(), triples.ids[:, 1]]).unique(return_inverse=True)
    context_rows, destination_rows = places[: contexts.numel()], places[contexts.numel() :].view(len(heads), -1)

    qk, ov = triples.values.view(len(heads), -1, 2).unbind(2)
    effects = torch.empty_like(qk)
    for layer, rows in X.by_layer(layers, ids):
        attention = view.attention(layer)
        for index in layers[layer]:
            own = heads.index(Head(layer, index))
            queries, _, _ = queries_keys_values(attention, index, [rows[destination_rows[own]]])
            _, keys, _ = queries_keys_values(attention, index, [rows[context_rows]])
            queries = attention.at_offset(queries, offset) / attention.divisor
            share = (qk[own] - _rivals(queries, keys.view(*contexts.shape, -1))).sigmoid()
            effects[own] = share * ov[own] * factors[layer][index]
    return effects.flatten()
