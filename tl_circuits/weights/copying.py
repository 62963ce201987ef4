"""Ways to say that an OV circuit copies.

Positive eigenvalues are evidence, not proof: a matrix can have them and still lower a token's own logit.
The other measures look at each token's own entry in its row.
"""

from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_circuits.core import lowrank
from tl_circuits.core.devices import CPU, gaussian, generator, vocabulary_tiles
from tl_circuits.core.errors import check_count
from tl_circuits.core.heads import HeadsLike, by_layer
from tl_circuits.core.progress import progress
from tl_circuits.host.borrowing import analysis
from tl_circuits.host.embedding import Embedding
from tl_circuits.host.frequencies import trained_tokens
from tl_circuits.host.support import read
from tl_circuits.results.tables import CopyingScores
from tl_circuits.weights.eigenvalues import once_per_kind, round_trip
from tl_circuits.weights.omissions import OF_LOGITS, OF_OV, left_out

COPYING_POSITIVITY = 0.7  # Above this, summaries count a head as copying.

_MEASURES = ("positivity", "diagonal", "top_1", "top_k", "suppression")
_RANDOM_HEADS = 16


def own_entry_measures(
    values: Float[Tensor, "row rank"], outs: Float[Tensor, "rank out"], own: Int[Tensor, " row"], k: int
) -> Float[Tensor, " 4"]:
    """The shares of rows whose own entry is positive, first, in the top k, and in the bottom k.

    Ties count against, so a dead head scores 0 throughout.
    """
    hits = []
    for part in vocabulary_tiles(len(values), outs.shape[1], values.device):
        entries = values[part] @ outs
        mine = entries.gather(1, own[part, None])
        signs = entries.sub_(mine).sign_()
        balance, unequal = signs.sum(1), signs.abs_().sum(1)
        at_or_above, at_or_below = (outs.shape[1] - (unequal + sign * balance) / 2 for sign in (-1, 1))
        hits.append(torch.stack([mine[:, 0] > 0, at_or_above <= 1, at_or_above <= k, at_or_below <= k], 1))
    return torch.cat(hits).to(values.dtype).mean(0)


@analysis
def copying_scores(
    model: Any,
    heads: HeadsLike | None = None,
    *,
    k: int = 5,
    summed: bool = False,
    max_sources: int | None = None,
    embedding: str = "auto",
    seed: int = 0,
) -> CopyingScores:
    """Each head's OV positivity, beside four shares of the trained tokens.

    `diagonal`: attending to the token raises its own logit. `top_1` and `top_k`: more than any other
    token's, or than all but k - 1. `suppression`: its own logit is among the k lowest. `summed` scores the
    sum of the heads' circuits instead. Above 4,096 tokens the shares come from a seeded sample of
    `max_sources` rows, by default 512.
    """
    view = read(model, "ov", "embed", "unembed")
    view.heads.need_layers(1, "copying_scores")
    view.need_square("copying_scores")
    chosen, X, random = sorted(view.heads.many(heads)), Embedding(view, embedding), generator(seed)
    trained = trained_tokens(view).nonzero()[:, 0]
    max_sources = (4096 if len(trained) <= 4096 else 512) if max_sources is None else max_sources
    for name, value in (("k", k), ("max_sources", max_sources), ("The number of heads", len(chosen))):
        check_count(name, value)
    own = torch.randperm(len(trained), generator=random, device=CPU)[:max_sources].to(view.device)
    trained, trip, layers = trained.to(view.device), once_per_kind(X, round_trip), by_layer(chosen)

    def measure(readers: list[Tensor], values: list[Tensor], writers: list[Tensor]) -> tuple[Tensor, Tensor]:
        """A sum of heads is one wide head. Past the stream's width, it is thinner multiplied out."""
        back, rows, W_O = torch.cat(readers, 1), torch.cat(values, 1), torch.cat(writers)
        if len(W_O) > view.d_model:
            back, rows = back @ W_O, rows @ W_O
            W_O = torch.eye(view.d_model, dtype=view.dtype, device=view.device)
        return W_O @ back, own_entry_measures(rows, view.unembedding.table(W_O)[:, trained], own, k)

    def scored(measured: list[tuple[Tensor, Tensor]]) -> Float[Tensor, "n 5"]:
        small, shares = (torch.stack(parts) for parts in zip(*measured, strict=True))
        return torch.cat([lowrank.positivity(lowrank.eigenvalues(small))[:, None], shares], 1)

    measured, parts = [], []
    for layer, rows in progress(X.by_layer(layers, trained[own]), "Copying", total=len(layers)):
        attention = view.attention(layer)
        for head in layers[layer]:
            part = trip(layer) @ attention.V.W[head], rows @ attention.V.W[head], attention.W_O[head]
            if summed:
                parts.append(part)
            else:
                measured.append(measure(*([factor] for factor in part)))
    scores = scored([measure(*map(list, zip(*parts, strict=True)))] if summed else measured)

    rank = min(view.d_model, view.cfg.d_head * (len(chosen) if summed else 1))
    noise = (view.take(gaussian((2, view.d_model, rank), random)) for _ in range(_RANDOM_HEADS))
    chance = scored([measure([trip(layer) @ W_V], [rows @ W_V], [W_O.T]) for W_V, W_O in noise])

    frame = pd.DataFrame(scores.cpu().numpy(), columns=_MEASURES)
    frame.insert(0, "head", ["+".join(map(str, chosen))] if summed else list(map(str, chosen)))
    sampled = f"The shares are over a sample of {len(own):,} of the {len(trained):,} trained tokens."
    return CopyingScores(
        title="Copying",
        tensor=scores,
        random=pd.DataFrame({"mean": chance.mean(0).tolist(), "std": chance.std(0).tolist()}, index=_MEASURES),
        conventions={"embedding": X.label(*layers), "k": k, "seed": seed},
        notes=X.notes + left_out(view, *OF_OV, *OF_LOGITS) + (sampled,) * (len(own) < len(trained)),
        _frame=frame,
        _value="positivity",
        _signed=True,
        _unit="positivity",
        _label="{head}",
        _of="head",
    )
