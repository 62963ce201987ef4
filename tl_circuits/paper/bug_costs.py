"""What a boosted triple costs.

Its cost is the fall in loss when the head's direct contribution from that source to that out's logit is removed at that
destination, with all else unchanged.
"""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from tl_circuits.core.devices import CPU, vocabulary_tiles
from tl_circuits.core.heads import parse_head
from tl_circuits.core.statistics import TokenMean
from tl_circuits.model.checks import output_gap, refuse_unless_close
from tl_circuits.model.hooks import hook_name
from tl_circuits.model.parts.norms import soft_capped
from tl_circuits.model.view import View
from tl_circuits.passes.runs import Run
from tl_circuits.weights.skip_trigrams import ROLES


class Costs(NamedTuple):
    """In nats a token."""

    together: float
    standard_error: float
    each: Float[Tensor, " triple"]


class _Layer(NamedTuple):
    """What a layer's heads read on one run. Both already hold the scales of the layer's norms."""

    pattern: Float[Tensor, "batch head destination source"]
    stream: Float[Tensor, "batch source d_model"]


class _Repair:
    """Takes triples, sorted by head, out of the logits."""

    def __init__(self, view: View, triples: pd.DataFrame) -> None:
        ids = torch.tensor(triples[[f"{role}_id" for role in ROLES]].to_numpy(int), device=CPU).to(view.device)
        self.sources, self.destinations, self.outs = ids.T
        self.soft_cap = view.unembedding.soft_cap
        directions = view.unembedding.directions(self.outs) - view.unembedding.mean_direction
        self.heads = []
        for name, rows in triples.groupby("head").indices.items():
            layer, head = parse_head(name)
            own = slice(rows[0], rows[-1] + 1)
            attention = view.attention(layer)
            stream_to_outs = attention.V.W[head] @ (attention.W_O[head] @ directions[own].T)  # [d_model, triple]
            self.heads.append((layer, head, own, stream_to_outs))

    def boosts(self, tokens: Int[Tensor, "batch seq"], layers: dict[int, _Layer]) -> Float[Tensor, "n triple"]:
        """What each triple adds to its out's logit at each position, before the final norm's scale."""
        boosts = []
        for layer, head, own, stream_to_outs in self.heads:
            is_source = tokens[..., None] == self.sources[own]  # [batch, seq, triple]
            is_destination = tokens[..., None] == self.destinations[own]
            offered = layers[layer].stream @ stream_to_outs * is_source
            to_earlier = layers[layer].pattern[:, head].tril(-1)
            boosts.append(to_earlier @ offered * is_destination)
        return torch.cat(boosts, -1)[:, :-1].flatten(0, 1)

    def savings(
        self,
        uncapped: Float[Tensor, "n vocab"],
        log_p: Float[Tensor, "n vocab"],
        targets: Int[Tensor, " n"],
        boosts: Float[Tensor, "n triple"],
    ) -> tuple[Float[Tensor, " n"], Float[Tensor, " triple"]]:
        """The fall in loss at each position with all triples repaired, and in total for each alone."""
        repaired = soft_capped(uncapped.index_add(1, self.outs, -boosts), self.soft_cap)
        loss = -log_p.gather(1, targets[:, None])[:, 0]
        together = loss - cross_entropy(repaired, targets, reduction="none")

        if self.soft_cap is not None:
            own = uncapped[:, self.outs]
            boosts = soft_capped(own, self.soft_cap) - soft_capped(own - boosts, self.soft_cap)
        # Lowering one logit by b multiplies the softmax's denominator by 1 + p (exp(-b) - 1).
        denominator_change = log_p[:, self.outs].exp() * (-boosts).expm1()
        rise = denominator_change.clamp(min=-1 + 1e-7).log1p()
        rise += boosts * (targets[:, None] == self.outs)
        return together, -rise.sum(0)


def costs(run: Run, sets: Sequence[pd.DataFrame]) -> list[Costs]:
    """The costs of each set of triples, which is sorted by head, on this run's text."""
    view, gaps = run.view, []
    repairs = [_Repair(view, triples) for triples in sets]
    attentions = {layer: view.attention(layer) for repair in repairs for layer, *_ in repair.heads}
    kinds, last = ("pattern", "resid_pre", "attn_out"), hook_name("resid_post", view.heads.n_layers - 1)
    names = [last, *(hook_name(kind, layer) for layer in attentions for kind in kinds)]
    together, each = TokenMean(), [view.unembedding.b.new_zeros(len(triples)) for triples in sets]

    for piece in run.pieces("Costing bugs", numbers_per_token=sum(map(len, sets))):
        seen, layers = piece.named(names), {}
        for layer, attention in attentions.items():
            pattern, stream, output = (seen[hook_name(kind, layer)] for kind in kinds)
            z = pattern @ attention.project("V", attention.norm(stream))
            gaps.append(output_gap(layer, attention, z, output, run.rounding))
            output_scale = attention.output_norm.scale(attention.summed(z))
            layers[layer] = _Layer(pattern / output_scale[:, None], stream / attention.norm.scale(stream))
        gaps += piece.output_gaps(seen[last])

        final, targets = seen[last][:, :-1].flatten(0, 1), piece.batch.targets.flatten()
        scale = view.final_norm.scale(final)
        boosts = [repair.boosts(piece.batch.tokens, layers) / scale for repair in repairs]
        saved = final.new_empty(len(sets), len(final))
        for part in vocabulary_tiles(len(final), view.vocabulary.size, view.device):
            uncapped = view.unembedding.uncapped(final[part] / scale[part])
            log_p = soft_capped(uncapped, view.unembedding.soft_cap).log_softmax(1)
            for index, repair in enumerate(repairs):
                saved[index, part], alone = repair.savings(uncapped, log_p, targets[part], boosts[index][part])
                each[index] += alone
        together.add(saved.view(len(sets), *piece.batch.targets.shape), piece.batch.predicts)

    refuse_unless_close(gaps, "the costs would be wrong")
    means, errors = together.result()
    n_tokens = run.batch.predicts.sum()
    return [
        Costs(float(mean), float(error), own / n_tokens) for mean, error, own in zip(means, errors, each, strict=True)
    ]
