"""Edges into keys and values that several heads share, as they do with grouped queries."""

import torch
from jaxtyping import Bool
from torch import Tensor

from tl_circuits.core.attention import Attention, PerHead
from tl_circuits.host.checks import refuse_unless_close, vector_gap

Visible = Bool[Tensor, "#batch 1 destination source"]

_CAUSE = (
    "With grouped queries, K and V edges need whole passes, with no hook that edits that layer's scores or pattern. "
    "When generating, pass use_past_kv_cache=False."
)


def visible_sources(mask: Tensor | None, queries: PerHead) -> Visible:
    """From the mask that the model gave its attention: ones for real tokens, or a term to add to the scores."""
    length = queries.shape[2]
    if mask is None:
        return torch.ones(1, 1, length, length, dtype=torch.bool, device=queries.device)
    mask = mask[..., -length:].to(queries.device)
    if mask.ndim == 2:
        return (mask != 0)[:, None, None].expand(-1, -1, length, -1)
    return (mask if mask.dtype == torch.bool else mask > -1).expand(-1, -1, length, -1)


def corrected_z(
    layer: int,
    attention: Attention,
    real: tuple[PerHead, PerHead, PerHead, PerHead],
    changed: tuple[PerHead, PerHead],
    visible: Visible,
    rounding: float,
) -> PerHead:
    """The model's `z`, plus what the `changed` keys and values do to it. `real` has its own q, k, v and z."""
    queries, keys, values, z = real
    queries = attention.placed("Q", queries)
    is_real = visible[:, 0].diagonal(dim1=1, dim2=2).expand(len(z), -1)  # Padding can't see even itself.
    is_hidden = ~visible & is_real[:, None, :, None]

    def gathered(keys: PerHead, values: PerHead) -> PerHead:
        scores = attention.softmax_input(attention.scores(queries, attention.placed("K", keys)))
        return scores.masked_fill(is_hidden, -torch.inf).softmax(-1) @ values

    before = gathered(keys, values)
    # Large scores carry large rounding errors, which move attention between values.
    largest_score = queries.norm(dim=-1).amax() * attention.placed("K", keys).norm(dim=-1).amax() / attention.divisor
    slack = values.norm(dim=-1).amax() * (1 + largest_score * min(1.0, rounding / 1e-4))
    gap = vector_gap(f"what layer {layer} gathers", before.transpose(1, 2), z.transpose(1, 2), rounding, is_real, slack)
    refuse_unless_close([gap], "the edges can't be cut exactly", _CAUSE)
    return z + (gathered(*changed) - before) * is_real[:, None, :, None]
