"""An estimate of what each skip-trigram adds to its out's logit, in a typical context.

A table of weights leaves out two things. The source must win its attention from all the other tokens of a context. And
a table supposes that a token fills the stream, when really it is only a part, which the norms then shrink. So each
head's tables are fitted to one real run. A typical context is the start token, then tokens drawn by their frequency.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import softplus

from tl_circuits.core.devices import CPU, generator
from tl_circuits.core.heads import Head, by_layer
from tl_circuits.core.memory import tiles
from tl_circuits.model.embedding import Embedding
from tl_circuits.model.hooks import hook_name, suspended
from tl_circuits.model.parts.attention import Attention
from tl_circuits.weights.triples import ROW_LENGTH, Triples, queries_keys_values

_CONTEXTS = 9
_FLAT = 1e-6  # Scores that vary by less show no slope.
_ALONG = 2 / 3  # How far along a row a destination is, on average, given that some source has come before it.


def _typical_contexts(X: Embedding, p: Float[Tensor, " vocab"]) -> Int[Tensor, "context seq"]:
    view = X.view
    weights = p.to(CPU).expand(_CONTEXTS, -1)
    length = round(_ALONG * min(ROW_LENGTH, view.n_ctx))
    tokens = torch.multinomial(weights, length, replacement=True, generator=generator(0))
    tokens[:, 0] = view.vocabulary.start
    return tokens.to(view.device)


def _value_slopes(
    attention: Attention, rows: Float[Tensor, "seq d_model"], stream: Float[Tensor, "seq d_model"]
) -> Float[Tensor, " head"]:
    """How much of what its OV table says each head really writes, by least squares."""
    real_values = attention.V.linear(stream)  # [head, seq, d_head]
    table_values = attention.V.linear(rows - rows.mean(0))
    # A product with this is the product of the two vectors once `W_O` has written them to the stream.
    as_written = table_values @ (attention.W_O @ attention.W_O.mT)
    return (real_values * as_written).sum((1, 2)) / (table_values * as_written).sum((1, 2)).clamp(min=1e-30)


def _fitted_scores(
    table: Float[Tensor, "destination source"], pattern: Float[Tensor, "destination source"]
) -> Callable[[Tensor], Tensor]:
    """The straight line that best turns a head's `qk` into its real scores, which are also less the start token's."""
    log_pattern = pattern.clamp(min=torch.finfo(pattern.dtype).tiny).log()
    real = (log_pattern - log_pattern[:, :1])[:, 1:]
    is_seen = pattern.tril(-1)[:, 1:] > 0
    weights = is_seen / is_seen.sum().clamp(min=1).to(table.dtype)
    table_mean, real_mean = (weights * table[:, 1:]).sum(), (weights * real).sum()
    deviations = table[:, 1:] - table_mean
    slope = (weights * deviations * real).sum() / ((weights * deviations.square()).sum() + _FLAT)
    return lambda qk: real_mean + slope * (qk - table_mean)


def _shares(
    qk: Float[Tensor, " n"],
    queries: Float[Tensor, "n d_head"],
    keys: Float[Tensor, "context seq d_head"],
    fitted: Callable[[Tensor], Tensor],
) -> Float[Tensor, " n"]:
    """The attention that each source wins from the median context."""
    parts = tiles(len(queries), keys[..., 0].numel(), keys.device)
    rivals = torch.cat([fitted(keys[:, 1:] @ queries[part].T).logsumexp(1).median(0).values for part in parts])
    return (fitted(qk) - softplus(rivals)).sigmoid()  # The softplus adds the start token, whose score is 0.


def logit_effects(
    X: Embedding, heads: list[Head], triples: Triples, p: Float[Tensor, " vocab"], offset: int
) -> Float[Tensor, " triple"] | None:
    """Each head has as many triples, in turn. None where the scale of a norm on the heads' output is a factor too."""
    view = X.view
    if view.n_ctx < 4 or "output norm" in view.adapter.features():
        return None
    contexts, layers = _typical_contexts(X, p), by_layer(heads)
    last = hook_name("resid_post", view.heads.n_layers - 1)
    names = [hook_name(kind, layer) for layer in layers for kind in ("resid_pre", "pattern")]
    with suspended(view.model):
        seen = view.record(contexts[:1], [*names, last], lambda activation: activation[0])
    final_scale = view.final_norm.scale(seen[last][1:]).median()
    ids, places = torch.cat([contexts.flatten(), triples.ids[:, 1]]).unique(return_inverse=True)
    context_rows, destination_rows = places[: contexts.numel()], places[contexts.numel() :].view(len(heads), -1)

    qk, ov = triples.values.view(len(heads), -1, 2).unbind(2)
    effects, length = torch.empty_like(qk), contexts.shape[1]
    for layer, rows in X.by_layer(layers, ids):
        attention = view.attention(layer)
        stream = view.first_norm.bare(seen[hook_name("resid_pre", layer)])
        factors = _value_slopes(attention, rows[context_rows[1:length]], stream[1:]) / final_scale
        for index in layers[layer]:
            own = heads.index(Head(layer, index))
            queries, keys, _ = queries_keys_values(attention, index, [rows[context_rows], rows[destination_rows[own]]])
            queries = attention.at_offset(queries, offset) / attention.divisor
            keys = (keys[: contexts.numel()] - keys[0]).view(*contexts.shape, -1)
            fitted = _fitted_scores(queries[:length] @ keys[0].T, seen[hook_name("pattern", layer)][index])
            effects[own] = _shares(qk[own], queries[contexts.numel() :], keys, fitted) * ov[own] * factors[index]
    return effects.flatten()
