"""What each head moves from where to where. Its effect at a destination is divided among the sources:

    through its values    mean pattern[d, s] * (Δv[s] · g_z[d])
    through its keys      g_score[d, s] * (what Δk[s] does to that score)

The rest is its query's share, which stays at the destination, on the diagonal.
"""

from functools import partial

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from tl_circuits.circuits.tracing.boundaries import by_sequence, is_unequal, size_of
from tl_circuits.circuits.tracing.paired_run import PairedRun
from tl_circuits.model.hooks import hook_name
from tl_circuits.model.parts.attention import for_every_head
from tl_circuits.passes.rules import carried_forwards


def flows(run: PairedRun, layer: int) -> Float[Tensor, "sequence head destination source"]:
    """NaN if these heads do more than take a weighted sum of their values."""
    z, keys, values = (run.at.get(hook_name(kind, layer)) for kind in "zkv")
    assert z is not None
    n_sequences, length, n_heads, _ = z.value.shape
    found = z.delta.new_zeros(n_sequences, n_heads, length, length)
    if z.g is None:
        return found
    if layer not in run.gathered or keys not in z.pulled or values not in z.pulled or keys is None or values is None:
        return found + torch.nan
    gathered, scores, mean_pattern = run.gathered[layer]
    is_by_position = values.value.shape[1] == length  # Latent attention shows its values by head.
    if gathered.g is None or scores.shape[:3] != found.shape[:3] or not is_by_position:
        return found + torch.nan
    were_run = slice(run.start, run.start + length)  # Earlier sources are alike in both runs.

    moved = for_every_head(values.delta, n_heads, dim=2)
    by_values = mean_pattern[..., were_run] * einsum(gathered.g, moved, "b d head e, b s head e -> b head d s")
    expected, size = by_sequence(values.delta * z.pulled[values]), size_of(values, z.pulled[values])
    is_unusual = is_unequal(by_sequence(by_values), expected, size)

    (g_scores,) = torch.autograd.grad(gathered.value, scores, gathered.g, retain_graph=True)
    back = partial(torch.autograd.grad, scores, keys.value, create_graph=True)
    shift_of_scores = carried_forwards(lambda g: back(g)[0] * keys.delta, g_scores)
    found = by_values + (g_scores * shift_of_scores)[..., were_run]

    at_each_destination = (z.delta * z.g).sum(-1).transpose(1, 2)
    return (found + torch.diag_embed(at_each_destination - found.sum(-1))).masked_fill(is_unusual, torch.nan)
