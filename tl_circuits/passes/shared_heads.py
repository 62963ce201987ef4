"""Edges into keys and values that several heads share, as they do with grouped queries.

The model holds one key for the whole group, so it can't be edited for one head. Each head's attention is worked out
here instead, with and without the change, and the difference is added to the model's `z`.
"""

from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from tl_circuits.model.checks import vector_gap
from tl_circuits.model.parts.attention import Attention, PerHead
from tl_circuits.passes.pass_checks import check_in_pass

Visible = Bool[Tensor, "#batch 1 destination source"]

_CAUSE = (
    "With grouped queries, K and V edges need whole passes, with no hook that edits that layer's scores or pattern. "
    "When generating, pass use_past_kv_cache=False."
)


class HeadActivations(NamedTuple):
    """The model's own, with a copy of the shared keys and values for each head."""

    queries: PerHead
    keys: PerHead
    values: PerHead
    z: PerHead


def visible_sources(mask: Tensor | None, queries: PerHead) -> Visible:
    """From the mask that the model gave its attention: ones for real tokens, or a term to add to the scores."""
    length = queries.shape[2]
    if mask is None:
        return torch.ones(1, 1, length, length, dtype=torch.bool, device=queries.device)
    mask = mask[..., -length:].to(queries.device)
    if mask.ndim == 2:
        visible = (mask != 0)[:, None, None]
    elif mask.dtype == torch.bool:
        visible = mask
    else:
        visible = mask > -1  # The term is 0, or hugely negative.
    return visible.expand(-1, -1, length, -1)


def corrected_z(
    layer: int,
    attention: Attention,
    real: HeadActivations,
    new_keys: PerHead,
    new_values: PerHead,
    visible: Visible,
    rounding: float,
) -> PerHead:
    """The model's `z`, plus what the new keys and values do to it."""
    queries, keys = attention.placed("Q", real.queries), attention.placed("K", real.keys)
    is_real = visible[:, 0].diagonal(dim1=1, dim2=2).expand(len(real.z), -1)  # Padding can't see even itself.
    is_real_destination = is_real[:, None, :, None]
    is_hidden = ~visible & is_real_destination

    def gathered(keys: PerHead, values: PerHead) -> PerHead:
        scores = attention.softmax_input(attention.scores(queries, keys))
        return scores.masked_fill(is_hidden, -torch.inf).softmax(-1) @ values

    before = gathered(keys, real.values)
    # Large scores carry large rounding errors, which move attention between values.
    largest_score = queries.norm(dim=-1).amax() * keys.norm(dim=-1).amax() / attention.divisor
    slack = real.values.norm(dim=-1).amax() * (1 + largest_score * min(1.0, rounding / 1e-4))
    ours, theirs = before.transpose(1, 2), real.z.transpose(1, 2)
    check_in_pass(vector_gap(f"what layer {layer} gathers", ours, theirs, rounding, is_real, slack), _CAUSE)

    after = gathered(attention.placed("K", new_keys), new_values)
    return real.z + (after - before) * is_real_destination
